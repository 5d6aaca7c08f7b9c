"""Step time and compile time at the default budget, beside eager and Inductor.

    tools/run python -m bench.speed.steps [WORKLOAD ...]

Each contender takes its first step with empty caches, and then they take steps in turn. Lowtide
then starts again with its cache warm, and warm_start.py times what it adds to PyTorch's tracing.
The exit status is 1 if a target is missed.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from typing import NamedTuple

from bench.harness.processes import CACHING_MALLOC, WORKLOADS_MODULE, Worker, timings
from bench.harness.tables import Table
from bench.harness.workloads import WORKLOADS, check_names

MEAN_RATIO, COLD_RATIO, WARM_SECONDS = 0.85, 0.5, 1.0


class Times(NamedTuple):
    eager: float
    inductor: float
    lowtide: float
    cold_inductor: float
    cold_lowtide: float
    warm_extra: float

    @property
    def ratio(self) -> float:
        return self.lowtide / min(self.eager, self.inductor)


def measure(workload: str, steps: int, caches: str) -> Times:
    job = argparse.Namespace(
        workload=workload, module=WORKLOADS_MODULE, device="cpu", full=False, loss_only=False
    )
    env = CACHING_MALLOC | {
        name: f"{caches}/{name}" for name in ("TORCHINDUCTOR_CACHE_DIR", "LOWTIDE_CACHE_DIR")
    }

    workers, cold = [], []
    with ExitStack() as stack:
        for contender in ("eager", "inductor", "lowtide"):
            workers.append(stack.enter_context(Worker(job, contender, env)))
            cold.append(workers[-1].ask("time"))
        eager, inductor, lowtide = (row["step_s"] for row in timings(workers, steps).values())
    warm = [sys.executable, "-m", "bench.speed.warm_start", workload]
    extra = float(subprocess.check_output(warm, env=os.environ | env))
    return Times(eager, inductor, lowtide, cold[1], cold[2], extra)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", help=f"by default, {', '.join(WORKLOADS)}")
    parser.add_argument("--steps", type=int, default=3, help="timed steps")
    args = parser.parse_args()
    check_names(parser, args.workloads)
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    table = Table(
        "Workload", "eager", "inductor", "lowtide", "Ratio", "Cold inductor", "Cold lowtide", "Warm"
    )
    ratios, missed = [], []
    for workload in args.workloads or WORKLOADS:
        with tempfile.TemporaryDirectory() as caches:
            t = measure(workload, args.steps, caches)
        steps = (f"{x:.2f}" for x in (t.eager, t.inductor, t.lowtide, t.ratio))
        starts = f"{t.cold_inductor:.1f}", f"{t.cold_lowtide:.1f}", f"{t.warm_extra:.2f}"
        table.add(workload, *steps, *starts)
        ratios.append(t.ratio)
        verdicts = {
            "the step is no slower than a peer's": t.ratio <= 1,
            "a cold start takes half of Inductor's": t.cold_lowtide <= COLD_RATIO * t.cold_inductor,
            f"a warm start adds under {WARM_SECONDS} s": t.warm_extra < WARM_SECONDS,
        }
        missed += [f"{workload}: {target}" for target, holds in verdicts.items() if not holds]
    table.print()
    mean = statistics.geometric_mean(ratios)
    print(f"The geometric mean of the ratio is {mean:.2f}.")
    if mean > MEAN_RATIO:
        missed.append(f"the mean ratio is at most {MEAN_RATIO}")
    print("\n".join(f"MISSED {target}" for target in missed) or "Every target holds.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
