"""Count what the host launches for a full-size step on the dry GPU, and how long it takes over it.

    tools/run python -m bench.gpu.launches [JOB ...]

Kernels do nothing there, so a step's time is the host's alone, less the driver's share of each
launch. The exit status is 1 if the host takes longer than the GPU is predicted to.
"""

import argparse
import json
import sys

import torch

import lowtide
from bench.gpu.dry_runs import JOBS
from bench.harness import clock, dry_gpu
from bench.harness.contenders import training_step
from bench.harness.tables import Table


def measure(name: str) -> list[float]:
    """The launches and seconds of eager, those of Lowtide, and the seconds that its plan takes."""
    with torch.device("cuda"):
        work = JOBS[name]()
    figures: list[float] = []
    for contender in "eager", "lowtide@auto":
        step = training_step(work, contender, work.loss_traces)
        with dry_gpu.capacity(2**40 if contender == "eager" else torch.cuda.mem_get_info()[1]):
            seconds = clock.seconds(step, tries=5)
            figures += dry_gpu.count_launches(step), seconds
        del step
    return [*figures, sum(plan.seconds for plan in lowtide.plans())]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"by default, {', '.join(JOBS)}")
    parser.add_argument("--worker", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        print(json.dumps(measure(args.worker)))
        return 0
    if unknown := set(args.jobs) - JOBS.keys():
        parser.error(f"there is no {unknown.pop()}; choose from {', '.join(JOBS)}")

    table = Table(
        "Job", "Eager's launches", "Lowtide's", "Eager's host, ms", "Lowtide's", "The GPU, ms"
    )
    holds = True
    for name in args.jobs or JOBS:
        theirs, eager, ours, host, device = dry_gpu.ask(80, "bench.gpu.launches", name)
        times = (f"{1000 * seconds:.0f}" for seconds in (eager, host, device))
        table.add(name, f"{theirs:,}", f"{ours:,}", *times)
        holds &= host <= device
    table.print()
    return int(not holds)


if __name__ == "__main__":
    sys.exit(main())
