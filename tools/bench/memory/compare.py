"""Measure every workload beside the peers. Print the table, and whether each target holds.

It takes about 45 minutes on two cores. measure.py explains the figures.
"""

import argparse
import json
import statistics
import subprocess
import sys

from bench.harness.tables import Table
from bench.harness.workloads import WORKLOADS, check_names

CONTENDERS = ["eager", "checkpoint", "inductor", "lowtide", "lowtide@lean"]
COLUMNS = ["peak_mib", "first_mib", "working_mib", "step_mib", "predicted_mib", "step_s"]
ALLOWANCE = 1.03

Rows = dict[str, dict[str, float]]  # By contender.


def measure(workload: str, steps: int) -> Rows:
    command = [sys.executable, "-m", "bench.memory.measure", workload, *CONTENDERS]
    command.append(f"--steps={steps}")
    rows = map(json.loads, subprocess.check_output(command, text=True).splitlines())
    return {row["contender"]: row for row in rows}


def judge(rows: Rows) -> dict[str, bool]:
    eager, checkpoint, inductor, auto, lean = (rows[name] for name in CONTENDERS)
    verdicts = {
        f"{figure} is no higher than eager's or Inductor's": auto[figure]
        <= ALLOWANCE * min(eager[figure], inductor[figure])
        for figure in ("peak_mib", "first_mib")
    }
    if "step_s" in auto:
        verdicts["the step is no slower than eager's"] = auto["step_s"] <= eager["step_s"]
    verdicts["lean peaks no higher than checkpoint"] = (
        lean["peak_mib"] <= ALLOWANCE * checkpoint["peak_mib"]
    )
    verdicts["the prediction is within 3% or 16 MiB"] = all(
        abs(row["predicted_mib"] - row["step_mib"]) <= max(0.03 * row["step_mib"], 16)
        for row in (auto, lean)
    )
    return verdicts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"by default, {', '.join(WORKLOADS)}")
    parser.add_argument("--steps", type=int, default=5, help="timed steps; 0 for memory alone")
    args = parser.parse_args()
    check_names(parser, args.workloads)

    table = Table("workload", "contender", *COLUMNS)
    results = {}
    for workload in args.workloads or WORKLOADS:
        results[workload] = measure(workload, args.steps)
        for name, row in results[workload].items():
            cells = [f"{row[c]:.{2 * (c == 'step_s')}f}" if c in row else "" for c in COLUMNS]
            table.add(workload, name, *cells)
    table.print()

    missed = [
        f"{name}: {target}"
        for name, rows in results.items()
        for target, holds in judge(rows).items()
        if not holds
    ]
    # That one holds little but gradients, which working_mib leaves out.
    typical = [rows for name, rows in results.items() if name != "weight_heavy"]
    print()
    for name in CONTENDERS[1:] if typical else ():
        means = {
            figure: statistics.geometric_mean(
                rows[name][figure] / rows["eager"][figure] for rows in typical
            )
            for figure in ("working_mib", "step_s")[: 2 if args.steps else 1]
        }
        print(f"{name} over eager, geometric mean:", *(f"{k} {v:.2f}" for k, v in means.items()))
        if name == "lowtide" and means["working_mib"] > 0.7:
            missed.append("working_mib is at most 0.7 of eager's")
    print("\n".join(f"MISSED {target}" for target in missed) or "Every target holds.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
