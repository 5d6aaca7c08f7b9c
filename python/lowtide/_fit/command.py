"""`lowtide fit`: will a model of the hub train on a device, and how?"""

import argparse
import contextlib
import gc
import json
import logging
import sys
import time
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from lowtide._errors import BudgetError, UnplannableError, describe_bytes
from lowtide._explain.names import spell_budget
from lowtide._explain.plan import Plan
from lowtide._fit import hub
from lowtide._fit.changes import find_changes
from lowtide._fit.recipe import DTYPES, OPTIMIZERS, Recipe
from lowtide._options import Options, check_steps
from lowtide._toolchain import targets
from lowtide._trace.fake_copy import LENGTH

_OBJECTS_PER_COLLECTION = 500_000
_FIRST_LENGTHS = {"tokens": 2048, "samples": 160_000}  # Where the search for the longest starts.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a name on the Hugging Face hub, or a folder with a config.json")
    add("--device", help="a GPU such as rtx-4090, its memory, or cpu; by default this machine's")
    add("--batch", type=_count, default=1)
    add("--length", type=_count, help="of a sample; by default, the longest that fits")
    add("--precision", choices=DTYPES, default="bf16", help="of the weights; by default bf16")
    add("--autocast", choices=("bf16", "fp16"))
    add("--lora", type=_count, default=0, metavar="RANK", help="on every linear layer")
    add("--quantize", choices=("nf4", "fp4"), help="the frozen weights, with bitsandbytes")
    add("--optimizer", choices=OPTIMIZERS, default="adamw", help="by default, a fused AdamW")
    add("--max-grad-norm", type=float, metavar="NORM")
    add("--accumulate", type=_count, default=1, metavar="CALLS")
    add("--train-step", action="store_true", help="update each weight as its gradient arrives")
    add("--ranks", type=_count, default=1)
    add("--parallel", choices=("ddp", "fsdp"))
    add("--budget", default="auto", help="auto, lean, min or a size")
    add("--host-budget", default="0", metavar="SIZE", help="the pinned memory to use, or auto")
    add("--offload", choices=("optimizer", "weights"), nargs="+", action="extend", default=[])
    add("--json", action="store_true", help="print JSON instead of a table")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"it takes a whole number of at least 1, not {text!r}")
    return int(text)


def run(args: argparse.Namespace) -> int:
    """The exit status: 0 if the job fits and 1 if not. An error is raised as a `ValueError`."""
    start = time.monotonic()

    def report(activity: str) -> None:
        print(f"[{time.monotonic() - start:3.0f} s] {activity}", file=sys.stderr, flush=True)

    try:
        with _quietly_and_quickly():
            found = _answer(_read_recipe(args, report), args.length is None, report)
    except UnplannableError as error:
        raise ValueError(f"cannot answer for this model: {error}") from None
    except BudgetError as error:
        raise ValueError(str(error).partition("\n")[0]) from None
    found = {"model": args.model} | found
    print(json.dumps(found, indent=2) if args.json else _as_text(found), flush=True)
    return 0 if found["fits"] else 1


@contextlib.contextmanager
def _quietly_and_quickly() -> Iterator[None]:
    """The libraries' notices would bury the progress, and a trace makes little garbage."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
        gc.set_threshold(*thresholds)


def _read_recipe(args: argparse.Namespace, report: Any) -> Recipe:
    options = Options.parse({"budget": args.budget, "host_budget": args.host_budget})
    target = targets.for_prediction(args.device)
    check_steps(args.accumulate, args.max_grad_norm)
    if args.quantize and not args.lora:
        raise ValueError("quantized weights are frozen, so --quantize needs --lora")
    if args.ranks > 1 and not args.parallel:
        raise ValueError("--ranks needs --parallel ddp or --parallel fsdp")
    if args.offload and (target.gpu is None or args.parallel):
        raise ValueError(
            "--offload moves tensors off one GPU; give a GPU as --device, and no ranks"
        )
    report("reading the config")
    model = hub.read(args.model)
    if args.length and not model.unit:
        raise ValueError("this model takes images of one size, and so no --length")
    length = args.length or min(_FIRST_LENGTHS.get(model.unit or "", 1), model.longest or 2**62)
    shared = vars(args).keys() & Recipe.__dataclass_fields__.keys()
    own = {"model": model, "length": length, "options": options, "offload": frozenset(args.offload)}
    fields: dict[str, Any] = {name: getattr(args, name) for name in shared} | own
    return Recipe(**fields)


def _answer(recipe: Recipe, finds_length: bool, report: Any) -> dict[str, Any]:
    unit, longest = recipe.model.unit, 0
    if finds_length and unit and recipe.question.may_fit():
        most = recipe.model.longest
        longest = recipe.question.find_largest(
            LENGTH, most, lambda n: report(f"trying {n:,} {unit}")
        )
        recipe = replace(recipe, length=longest or recipe.length)
    report("tracing and planning")
    plan = recipe.question.answer()
    rows, gpu = recipe.compare(plan), recipe.question.target.gpu
    changes = [] if plan.fits else find_changes(recipe, report)
    return {
        "fits": plan.fits,
        "total_bytes": plan.total_bytes,
        "host_bytes": plan.host_bytes,
        "capacity_bytes": plan.capacity_bytes,
        "reserve_bytes": plan.reserve_bytes,
        "seconds": plan.seconds,
        "device": recipe.device or (gpu.name if gpu else "cpu"),
        "batch": recipe.batch,
        "length": recipe.length if unit else None,
        "unit": unit,
        "notes": _list_notes(recipe, longest),
        "comparison": [row._asdict() for row in rows],
        "script": _write_script(recipe, plan) if plan.fits else [],
        "changes": [
            {
                "flags": flags,
                "total_bytes": p.total_bytes,
                "host_bytes": p.host_bytes,
                "seconds": p.seconds,
            }
            for flags, p in changes
        ],
    }


def _list_notes(recipe: Recipe, longest: int) -> list[str]:
    most = recipe.model.longest
    notes = {
        "That is the longest that fits, to within 2%.": longest and longest != most,
        "That is the longest that the model's positions allow.": longest and longest == most,
        f"The config has positions for only {most} tokens.": most and recipe.length > most,
        "The batch is text alone. Images add to this.": recipe.model.reads_images,
    }
    return [note for note, applies in notes.items() if applies]


def _write_script(recipe: Recipe, plan: Plan) -> list[str]:
    settings = {"budget": f'"{recipe.options.budget}"'}
    if plan.host_bytes:
        settings["host_budget"] = spell_budget(recipe.options.host_budget)
    if not recipe.question.train_step:
        options = ", ".join(f'"{name}": {value}' for name, value in settings.items())
        remarks = []
        if recipe.options.budget == "auto" and (slowdown := recipe.price_checkpoints(plan)):
            settings["budget"] = spell_budget(plan.peak_bytes, plan._room)
            remarks = [
                '# With budget="auto", a trainer that checkpoints keeps to its own memory,',
                f"# and takes {slowdown:.0%} longer than with this size.",
            ]
        return [
            f"lowtide.attach(trainer, {', '.join(map('='.join, settings.items()))})",
            *remarks,
            "# Or, in a loop of your own:",
            "find_loss = lambda batch: model(**batch).loss",
            f'find_loss = torch.compile(find_loss, backend="lowtide", options={{{options}}})',
        ]
    given = {
        "offload": tuple(sorted(recipe.offload)),
        "accumulate": recipe.accumulate > 1 and recipe.accumulate,
        "max_grad_norm": recipe.max_grad_norm,
        "autocast": recipe.autocast and DTYPES[recipe.autocast],
    }
    settings |= {name: repr(value).replace("'", '"') for name, value in given.items() if value}
    listed = ", ".join(map("=".join, settings.items()))
    return [f"step = lowtide.train_step(model, optimizer, {listed})", "loss = step(**batch)"]


def _as_text(found: dict[str, Any]) -> str:
    size = f" of {found['length']:,} {found['unit']}" if found["unit"] else ""
    room = describe_bytes(found["capacity_bytes"] - found["reserve_bytes"])
    host = f", and {describe_bytes(found['host_bytes'])} on the host" if found["host_bytes"] else ""
    lines = [
        f"{found['model']} {'fits' if found['fits'] else 'does not fit'} on {found['device']} "
        f"with a batch of {found['batch']}{size}.",
        *found["notes"],
        f"It takes {describe_bytes(found['total_bytes'])} of the {room} that are usable{host}.",
        "",
        f"  {'':34}{'Memory':>12}{'Step':>10}  Fits",
    ]
    for row in found["comparison"]:
        memory, verdict = describe_bytes(row["total_bytes"]), "yes" if row["fits"] else "no"
        lines.append(f"  {row['name']:34}{memory:>12}{row['seconds']:>8.3g} s  {verdict}")
    lines += ["", "These are predictions. A step is one forward and backward."]
    if found["script"]:
        lines += ["", "To train it:", *(f"  {line}" for line in found["script"])]
    if found["changes"]:
        lines += ["", "Each of these makes it fit:"]
    elif not found["fits"]:
        lines += [
            "",
            "No change that was tried makes it fit. It needs a larger GPU, or more ranks.",
        ]
    for change in found["changes"]:
        memory = describe_bytes(change["total_bytes"])
        lines.append(f"  {memory:>10}{change['seconds']:>8.3g} s  {change['flags']}")
    return "\n".join(lines)
