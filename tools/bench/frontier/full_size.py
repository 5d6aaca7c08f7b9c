"""Predict what less activation memory costs the full-size workloads on a GPU. It needs none.

    tools/run python -m bench.frontier.full_size [WORKLOAD ...] [--device h100]

Activation memory is the peak less the gradients. The budget allows a quarter of what the fastest
plan needs. Time and the FLOPs of library calls are given over that plan's, and the baselines' time
likewise. The exit status is 1 if the transformers miss the target.
"""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import lowtide
from bench.frontier.baselines import Point, Problem, baselines
from bench.harness.tables import Table
from bench.harness.workloads import WORKLOADS, check_names

TRANSFORMERS = ["bert_pretrain", "bert_classify", "bert_squad", "pythia", "llama"]
MEAN_TARGET, WORST_TARGET = 1.12, 1.18
GIB = 2**30


def count_flops(graph: Path, budget: int) -> int:
    plan = subprocess.check_output(
        ["lowtide-opt", graph, f"--tide-plan=budget={budget}"], text=True
    )
    return sum(map(int, re.findall(r"flops = #tide\.size<(\d+)>", plan)))


def predict(workload: str, device: str, graph: Path, table: Table) -> float:
    """Print the workload's row, and return its slowdown."""
    with torch.device("meta"):
        work = WORKLOADS[workload](True)
    plan = lowtide.plan(
        work.model.train(), kwargs=work.inputs, autocast=work.autocast, device=device
    )
    plan.save_mlir(graph)
    fastest = plan.frontier[0]
    fixed = plan.library_bytes + sum(weight.nbytes for weight in work.model.parameters())
    budget = fixed + (fastest.peak_bytes - fixed) // 4

    def slowdown(curve: list[Point]) -> float:
        within = (seconds for size, seconds in curve if size <= budget)
        return min(within, default=float("inf")) / fastest.seconds

    def percent(ratio: float) -> str:
        return f"{ratio - 1:+.1%}" if ratio < float("inf") else "not met"

    ours = slowdown(list(plan.frontier))
    flops = ours
    if budget >= plan.frontier[-1].peak_bytes:
        flops = count_flops(graph, budget) / count_flops(graph, fastest.peak_bytes)
    others = baselines(Problem.of_graph(graph, plan.library_bytes), plan.frontier[-1].peak_bytes)
    sizes = (f"{size / GIB:.2f}" for size in (fixed, fastest.peak_bytes, budget))
    ratios = map(percent, (ours, flops, *map(slowdown, others.values())))
    table.add(workload, *sizes, *ratios)
    return ours


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", default=TRANSFORMERS)
    parser.add_argument("--device", default="a100-80gb")
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the graph files")
    args = parser.parse_args()
    check_names(parser, args.workloads)
    if args.keep and not args.keep.is_dir():
        parser.error(f"{args.keep} is not a folder")

    table = Table(
        "Workload", "Gradients", "Fastest", "Budget, GiB", "Time", "FLOPs", "sqrt(n)", "Greedy"
    )
    with tempfile.TemporaryDirectory() as scratch:
        found = {
            name: predict(name, args.device, Path(args.keep or scratch, f"{name}.mlir"), table)
            for name in args.workloads
        }
    table.print()
    if not (judged := [found[name] for name in TRANSFORMERS if name in found]):
        return 0
    mean, worst = statistics.geometric_mean(judged), max(judged)
    print(f"\nTransformers: {mean - 1:+.1%} as a geometric mean, and {worst - 1:+.1%} at worst.")
    return int(mean > MEAN_TARGET or worst > WORST_TARGET)


if __name__ == "__main__":
    sys.exit(main())
