"""Count what is compiled while TRL trains on batches whose lengths and images all vary.

    tools/run python -m bench.speed.compiles [MODEL ...] [--steps 200]

Each model runs in `SFTTrainer` with its defaults, beside eager. The exit status is 1 if anything is
traced or planned after the twentieth batch, if a graph runs unplanned, or if a loss strays by 2%.
"""

import argparse
import functools
import random
import sys
import tempfile
from typing import Any, NamedTuple

import datasets
import torch
import transformers as hf
import trl

import lowtide
from bench.harness import ragged
from bench.harness.sft_jobs import make_tokenizer
from bench.harness.tables import Table
from bench.harness.trainers import list_losses, make_rows

SETTLED, MOST_ERROR = 20, 0.02
_BATCH, _LONGEST = 4, 400


class Count(NamedTuple):
    """Since the process began."""

    traces: int
    plans: int


def count() -> Count:
    return Count(torch._dynamo.utils.counters["frames"]["total"], len(lowtide.plans()))


class _Counter(hf.TrainerCallback):  # type: ignore[misc]
    def __init__(self) -> None:
        self.counts = [count()]

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.counts.append(count())


def train(name: str, steps: int, is_planned: bool) -> tuple[list[float], list[Count]]:
    """The loss of each step, and the counts around each."""
    torch.manual_seed(0)
    model, draw, counter = ragged.build(name).bfloat16(), random.Random(0), _Counter()
    rows = make_rows(_BATCH * steps, 4 * _LONGEST)
    texts = [(row["prompt"] + row["chosen"]).encode()[: draw.randint(8, _LONGEST)] for row in rows]
    settings: dict[str, Any] = {"max_steps": steps, "per_device_train_batch_size": _BATCH}
    settings |= {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "use_cpu": True}
    settings |= {"learning_rate": 1e-3, "disable_tqdm": True}
    with tempfile.TemporaryDirectory() as folder:
        trainer = trl.SFTTrainer(
            model,
            trl.SFTConfig(folder, **settings),
            functools.partial(ragged.collate, name),
            datasets.Dataset.from_dict({"input_ids": list(map(list, texts))}),
            processing_class=make_tokenizer(),
            callbacks=[counter],
        )
        trainer.remove_callback(hf.PrinterCallback)
        (lowtide.attach(trainer) if is_planned else trainer).train()
    return list_losses(trainer), counter.counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"by default, {', '.join(ragged.MODELS)}")
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    if unknown := set(args.models) - set(ragged.MODELS):
        parser.error(f"there is no {unknown.pop()}; choose from {', '.join(ragged.MODELS)}")
    torch._dynamo.config.fail_on_recompile_limit_hit = True

    table = Table("Model", "Traces", "Plans", "Last compile", "Unplanned", "Planned", "Error")
    holds = True
    for name in args.models or ragged.MODELS:
        torch.compiler.reset()
        (want, _), (got, counts) = (train(name, args.steps, each) for each in (False, True))
        plans = lowtide.plans()[counts[0].plans :]
        last, traces = counts.index(counts[-1]), counts[-1].traces - counts[0].traces
        unplanned = sum(bool(plan.unplanned_reason) for plan in plans)
        shares = [plan.planned_share for plan in plans if plan.planned_share is not None]
        error = max(abs(ours / theirs - 1) for ours, theirs in zip(got, want, strict=True))
        share = f"{min(shares, default=0):.1%}"
        table.add(name, traces, len(plans), f"Batch {last}", unplanned, share, f"{error:.2%}")
        holds &= last <= SETTLED and not unplanned and error <= MOST_ERROR
    table.print()
    return int(not holds)


if __name__ == "__main__":
    sys.exit(main())
