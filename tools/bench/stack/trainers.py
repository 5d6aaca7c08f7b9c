"""Train a pretrained model with TRL's defaults, alone and with `lowtide.attach`.

    tools/run python -m bench.stack.trainers [sft dpo grpo] [--steps 50] [--budget lean]

Memory is the peak of the last step's loss and backward, less the gradients. Time is the median of
the same part of the steps. The exit status is 1 if Lowtide holds over half, is slower, or compiles
over four times.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

import lowtide
from bench.harness import allocations, trainers
from bench.harness.processes import CACHING_MALLOC
from bench.harness.tables import Table

MIB = 2**20


def measure(
    kind: str, budget: str | None, model: str, steps: int, longest: int, bf16: bool
) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        trainer = trainers.make_trainer(kind, model, folder, steps, longest, bf16=bf16)
        if budget:
            lowtide.attach(trainer, budget=budget)
        times, peaks, step = [], [], trainer.training_step

        def watched(model: Any, inputs: Any, *args: Any) -> Any:
            inputs, losses = trainer._prepare_inputs(inputs), []  # GRPO generates here.
            prepare, trainer._prepare_inputs = trainer._prepare_inputs, lambda given: given
            start = time.perf_counter()
            if trainer.state.global_step + 1 == steps:
                events = allocations.record(lambda: losses.append(step(model, inputs, *args)))
                peaks.append(allocations.peak(events))
            else:
                losses.append(step(model, inputs, *args))
                times.append(time.perf_counter() - start)
            trainer._prepare_inputs = prepare
            return losses[0]

        trainer.training_step = watched
        trainer.train()
    gradients = sum(w.nbytes for w in trainer.model.parameters() if w.requires_grad)
    return {
        "bytes": peaks[0] - gradients,
        "seconds": statistics.median(times[1:]),
        "compiles": len(lowtide.plans()),
        "losses": trainers.list_losses(trainer),
    }


def ask(*question: object) -> Any:
    words = [sys.executable, "-m", "bench.stack.trainers", "--worker", json.dumps(question)]
    printed = subprocess.check_output(["env", *map("=".join, CACHING_MALLOC.items()), *words])
    return json.loads(printed.splitlines()[-1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help=f"by default, {', '.join(trainers.KINDS)}")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--budget", default="lean")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--longest", type=int, default=600, help="the characters of a sample")
    parser.add_argument("--fp32", action="store_true", help="for a CPU that is slow in bf16")
    parser.add_argument("--worker", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        print(json.dumps(measure(*args.worker)))
        return 0
    if unknown := set(args.kinds) - set(trainers.KINDS):
        parser.error(f"there is no {unknown.pop()}; choose from {', '.join(trainers.KINDS)}")

    table = Table(
        "Trainer", "TRL, MiB", "Lowtide, MiB", "Time", "Compiles", "First loss", "Largest gap"
    )
    holds = True
    for kind in args.kinds or trainers.KINDS:
        job = args.model, args.steps, args.longest, not args.fp32
        theirs, ours = ask(kind, None, *job), ask(kind, args.budget, *job)
        gap = max(abs(a - b) for a, b in zip(ours["losses"], theirs["losses"], strict=True))
        slowdown = ours["seconds"] / theirs["seconds"]
        sizes = (f"{run['bytes'] / MIB:.0f}" for run in (theirs, ours))
        losses = f"{ours['losses'][0]:.4f}", f"{gap:.4f}"
        table.add(kind, *sizes, f"{slowdown:.2f}", ours["compiles"], *losses)
        holds &= 2 * ours["bytes"] <= theirs["bytes"] and slowdown <= 1 and ours["compiles"] <= 4
    table.print()
    return int(not holds)


if __name__ == "__main__":
    sys.exit(main())
