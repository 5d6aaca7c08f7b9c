"""Hold `lowtide.plan` to real compiles of full-size jobs, on the dry GPU.

    tools/run python -m bench.gpu.dry_runs [JOB ...] [--sm 80 90] [--budgets auto lean]

Each job trains three steps with AdamW on a device of the predicted `total_bytes` and the reserve,
and three more with room to spare. The exit status is 1 if a target is missed.
"""

import argparse
import gc
import json
import subprocess
import sys
import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial

import torch

import lowtide
from bench.harness import dry_gpu
from bench.harness.contenders import training_step
from bench.harness.published import llama_3
from bench.harness.tables import Table
from bench.harness.workloads import WORKLOADS, Workload

CARDS = {75: "t4", 80: "a100-80gb", 90: "h100"}
MAX_PLAN_ERROR, MAX_EAGER_ERROR, MAX_RESERVED = 0.02, 0.05, 1.1
SPEEDS = ["math", "efficient", "flash", "cudnn"]  # In the order in which PyTorch passes them over.
MIB = 2**20


JOBS: dict[str, Callable[[], Workload]] = {
    **{name: partial(build, True) for name, build in WORKLOADS.items()},
    "llama-3b": partial(llama_3, 3072, 8192, 28, 24),
    "llama-8b-lora": partial(llama_3, 4096, 14336, 32, 32, rank=32),
}


@dataclass
class Result:
    predicted: int  # Peaks of forward and backward, by `lowtide.plan` and by the real compile.
    planned: int
    step: int  # What was really allocated for them.
    total: int  # Of the whole job: predicted, and then as the allocator saw it.
    allocated: int
    reserved: int
    attention: list[str]
    eager_predicted: int
    eager_allocated: int
    eager_attention: list[str]

    def list_misses(self) -> list[str]:
        slowest, eagers = (
            min(map(SPEEDS.index, kernels), default=len(SPEEDS))
            for kernels in (self.attention, self.eager_attention)
        )
        checks = {
            "prediction": abs(self.predicted / self.planned - 1) <= MAX_PLAN_ERROR,
            "peak": self.step <= self.planned,
            "reserved": self.reserved <= MAX_RESERVED * self.allocated,
            "attention": slowest >= eagers,
            "eager": abs(self.eager_predicted / self.eager_allocated - 1) <= MAX_EAGER_ERROR,
        }
        return [name for name, holds in checks.items() if not holds]


def repeat(step: Callable[[], object]) -> None:
    for _ in range(3):
        step()


def run_eager(work: Workload) -> tuple[int, list[str]]:
    step = training_step(work, "eager", loss_only=True)
    try:
        return dry_gpu.measure(partial(repeat, step))[0], sorted(dry_gpu.find_attention(step))
    finally:
        work.model.zero_grad()


def run(name: str, card: str, budgets: list[str]) -> list[Result]:
    warnings.simplefilter("error", lowtide.UnplannedWarning)
    warnings.filterwarnings("error", "The GPU ran out of memory")
    with torch.device("cuda"):
        work = JOBS[name]()
    with dry_gpu.capacity(2**40):
        eager = run_eager(work)
    results = []
    for budget in budgets:
        torch.compiler.reset()
        gc.collect()
        plan = lowtide.plan(
            work.model.train(),
            kwargs=work.inputs,
            loss=work.loss if work.loss_traces else None,
            optimizer=partial(torch.optim.AdamW, fused=True),
            autocast=work.autocast,
            budget=budget,
            device=card,
        )
        step = training_step(work, f"lowtide@{budget}", work.loss_traces)
        with dry_gpu.capacity(plan.total_bytes + plan.reserve_bytes):
            repeat(step)
        real = lowtide.plans()[-1]
        allocated, reserved = dry_gpu.measure(partial(repeat, step))
        torch._C._cuda_clearCublasWorkspaces()  # They are part of the plan.
        peak = allocated - torch.cuda.memory_allocated()
        figures = plan.peak_bytes, real.peak_bytes, peak, plan.total_bytes, allocated, reserved
        attention = sorted(dry_gpu.find_attention(step))
        results.append(Result(*figures, attention, plan.eager_total_bytes, *eager))
        del step
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*")
    parser.add_argument("--sm", type=int, nargs="+", choices=CARDS, default=[80, 90])
    parser.add_argument("--budgets", nargs="+", default=["auto", "lean"])
    parser.add_argument("--worker", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        print(json.dumps([asdict(result) for result in run(*args.worker)]))
        return 0
    if unknown := set(args.jobs) - JOBS.keys():
        parser.error(f"there is no {unknown.pop()}; choose from {', '.join(JOBS)}")

    table = Table(
        "Job",
        "sm",
        "Budget",
        "Predicted, MiB",
        "Plan",
        "Step",
        "Reserved over allocated",
        "Eager, predicted over run",
        "Attention",
        "Eager's",
        "Missed",
    )
    holds = True
    for architecture in args.sm:
        for name in args.jobs or JOBS:
            question = [name, CARDS[architecture], args.budgets]
            try:
                found = dry_gpu.ask(architecture, "bench.gpu.dry_runs", question)
            except subprocess.CalledProcessError:
                table.add(name, architecture, *[""] * 8, "failed")
                holds = False
                continue
            for budget, result in zip(args.budgets, (Result(**r) for r in found), strict=True):
                cells = [
                    *(f"{n / MIB:,.0f}" for n in (result.predicted, result.planned, result.step)),
                    f"{result.reserved / result.allocated:.3f}",
                    f"{result.eager_predicted / result.eager_allocated:.3f}",
                    *map(", ".join, (result.attention, result.eager_attention)),
                    ", ".join(result.list_misses()),
                ]
                table.add(name, architecture, budget, *cells)
                holds &= not result.list_misses()
    table.print()
    return int(not holds)


if __name__ == "__main__":
    sys.exit(main())
