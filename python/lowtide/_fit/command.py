"""`lowtide fit`: will a model of the hub train on a device, and how?"""

import argparse
import contextlib
import gc
import json
import logging
import re
import sys
import time
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from lowtide._errors import BudgetError, UnplannableError, describe_bytes
from lowtide._explain.names import spell_budget
from lowtide._explain.plan import Plan
from lowtide._fit import comparison, hub, trl
from lowtide._fit.changes import find_changes
from lowtide._fit.images import Images
from lowtide._fit.recipe import DTYPES, OPTIMIZERS, Recipe
from lowtide._options import Options, check_steps
from lowtide._toolchain import targets

_FIRST_LENGTHS = {"tokens": 2048, "samples": 160_000}  # Where the search for the longest starts.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a name on the Hugging Face hub, or a folder with a config.json")
    add("--device", help="a GPU such as rtx-4090, its memory, or cpu; by default this machine's")
    add("--batch", type=_count, default=1)
    add("--length", type=_count, help="of a sample; by default, the longest that fits")
    add("--images", type=_images, metavar="NxHxW", help="in each sample, such as 2x896x896")
    add("--task", choices=trl.TASKS, default="sft", help="dpo and grpo are as TRL trains them")
    add("--precision", choices=DTYPES, default="bf16", help="of the weights; by default bf16")
    add("--autocast", choices=("bf16", "fp16"))
    add("--lora", type=_count, default=0, metavar="RANK", help="PEFT's, on all-linear")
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


def _images(text: str) -> Images:
    found = re.fullmatch(r"(?:(\d+)x)?(\d+)x(\d+)", text.lower())
    if not found or 0 in (images := Images(*map(int, found.groups("1")))):
        raise argparse.ArgumentTypeError(
            f"it takes a number of images, a height and a width, such as 2x896x896, not {text!r}"
        )
    return images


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
    gc.disable()
    gc.freeze()
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
        gc.freeze()  # These two make all objects old, or the next collection would take seconds.
        gc.unfreeze()
        gc.enable()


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
    if model.packing and args.quantize:
        raise ValueError("the checkpoint is quantized already, so leave out --quantize")
    if model.packing and not args.lora:
        raise ValueError("the checkpoint is quantized, and so its weights are frozen; give --lora")
    if args.length and not model.unit:
        raise ValueError("this model takes images of one size, and so no --length")
    if args.images and not model.reads_images:
        raise ValueError(
            f"--images is for a vision-language model, and this is a {model.kind.__name__}"
        )
    if args.task != "sft" and not model.generates_text:
        raise ValueError(
            f"--task {args.task} needs a causal language model, not a {model.kind.__name__}"
        )
    if args.length == 1 and model.generates_text:
        raise ValueError(
            "a sample of one token has nothing to predict; give a --length of at least 2"
        )
    shared = vars(args).keys() & Recipe.__dataclass_fields__.keys()
    own = {"model": model, "options": options, "offload": frozenset(args.offload)}
    fields: dict[str, Any] = {name: getattr(args, name) for name in shared} | own
    recipe = Recipe(**fields) if args.task == "sft" else Recipe(**fields).as_trl()
    first = min(
        recipe.image_tokens + _FIRST_LENGTHS.get(model.unit or "", 1), model.longest or 2**62
    )
    return replace(recipe, length=args.length or first)


def _answer(recipe: Recipe, finds_length: bool, report: Any) -> dict[str, Any]:
    unit, longest = recipe.model.unit, 0
    if finds_length and unit:
        longest = recipe.find_longest(
            recipe.model.longest, lambda n: report(f"trying {n:,} {unit}")
        )
        recipe = replace(recipe, length=longest or recipe.length)
    report("tracing and planning")
    plan = recipe.question.answer()
    rows, gpu = comparison.compare(recipe, plan), recipe.question.target.gpu
    notes = _list_notes(recipe, longest)
    try:
        rows += comparison.compare_under_trl(recipe, report)
    except Exception as error:  # The answer stands without these rows.
        notes.append(f"There is no prediction for TRL: {str(error).strip().partition(chr(10))[0]}")
    changes = [] if plan.fits else find_changes(recipe, report)
    return {
        "fits": plan.fits,
        "total_bytes": plan.total_bytes,
        "host_bytes": plan.host_bytes,
        "capacity_bytes": plan.capacity_bytes,
        "reserve_bytes": plan.reserve_bytes,
        "seconds": plan.seconds,
        "device": recipe.device or (gpu.stands_for or gpu.name if gpu else "cpu"),
        "batch": recipe.batch,
        "length": recipe.length if unit else None,
        "unit": unit,
        "task": recipe.task,
        "image_tokens": recipe.image_tokens,
        "notes": notes,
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
    most, gpu = recipe.model.longest, recipe.question.target.gpu
    pictures, is_blind = recipe.pictures, recipe.model.reads_images and not recipe.images
    notes = {
        "That is the longest that fits, to within 2%.": longest and longest != most,
        "That is the longest that the model's positions allow.": longest and longest == most,
        f"The config has positions for only {most} tokens.": most and recipe.length > most,
        "The batch is text alone. Give --images to add some.": is_blind,
        f"The images take {recipe.image_tokens:,} of those tokens.": pictures,
        "With no preprocessor_config.json, they are resized as the library does by default.": (
            pictures and pictures.is_guessed
        ),
        "Each sample is a chosen and a rejected text of that length.": recipe.task == "dpo",
        f"The last {recipe.completion:,} are generated, without vLLM. Generating takes "
        f"{describe_bytes(recipe.generation_bytes)} beside the weights and their state, and its "
        "time is left out.": recipe.task == "grpo",
    }
    found = [note for note, applies in notes.items() if applies]
    found += filter(None, [recipe.model.packing_note])
    if recipe.is_packed and (stacked := hub.count_stacked_bytes(recipe.module)):
        found.append(
            f"Stacked experts are no linear layers, so {describe_bytes(stacked)} of them "
            "are counted unpacked."
        )
    if gpu and gpu.stands_for:
        found.append(
            f"{gpu.stands_for} is not in Lowtide's table. It borrows the rates of the {gpu.name}, "
            "which decide the times and the plans that auto and lean pick."
        )
    return found


def _write_script(recipe: Recipe, plan: Plan) -> list[str]:
    settings = {"budget": f'"{recipe.options.budget}"'}
    if plan.host_bytes:
        settings["host_budget"] = spell_budget(recipe.options.host_budget)
    if recipe.is_trl or not recipe.question.train_step:
        options = ", ".join(f'"{name}": {value}' for name, value in settings.items())
        remarks = []
        if recipe.options.budget == "auto" and (
            slowdown := comparison.price_checkpoints(recipe, plan)
        ):
            settings["budget"] = spell_budget(plan.peak_bytes, plan._room)
            remarks = [
                '# With budget="auto", a trainer that checkpoints keeps to its own memory,',
                f"# and takes {slowdown:.0%} longer than with this size.",
            ]
        if recipe.offload:
            settings["offload"] = repr(tuple(sorted(recipe.offload))).replace("'", '"')
        loop = [
            "# Or, in a loop of your own:",
            "find_loss = lambda batch: model(**batch).loss",
            f'find_loss = torch.compile(find_loss, backend="lowtide", options={{{options}}})',
        ]
        attach = f"lowtide.attach(trainer, {', '.join(map('='.join, settings.items()))})"
        return [attach, *remarks, *([] if recipe.is_trl else loop)]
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
        f"  {'':34}{'Memory':>12}{'Step':>11}  Fits",
    ]
    for row in found["comparison"]:
        memory, verdict = describe_bytes(row["total_bytes"]), "yes" if row["fits"] else "no"
        lines.append(f"  {row['name']:34}{memory:>12}{row['seconds']:>9.3g} s  {verdict}")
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
