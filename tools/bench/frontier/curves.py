"""Measure and draw peak memory against step time, for Lowtide and every peer.

    tools/run python -m bench.frontier.curves FOLDER [WORKLOAD ...]

A step is forward and backward on one thread. Its time is processor time, scaled by the machine's
speed during the step. Its peak is the most that the heap holds beyond what it held before. FOLDER
gets frontier.svg, and frontier.jsonl with every measurement. A contender that is in that file is
not measured again. The exit status is 1 if a target is missed.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from bench.frontier.baselines import Curves
from bench.frontier.plot import Panel, draw
from bench.frontier.worker import Row, beats
from bench.harness.processes import CACHING_MALLOC, build_meter
from bench.harness.tables import Table
from bench.harness.workloads import WORKLOADS, check_names

PEERS = ["eager", "checkpoint", "inductor", "checkpoint+inductor", "inductor@0.2"]
TIME_ERROR, LEAN_SLOWDOWN = 0.15, 1.35
PEER_SECONDS = 420  # To compile and run. Inductor's budget search can take far longer.
MIB = 2**20


class Results:
    """What is known of one workload."""

    def __init__(self, log: Path, workload: str) -> None:
        rows: list[Row] = [json.loads(line) for line in log.read_text().splitlines()]
        rows = [row for row in rows if row["workload"] == workload]
        self.workload = workload
        self.contenders = {row["contender"] for row in rows}
        measured = [row for row in rows if "bytes" in row]
        self.peers = [row for name in PEERS for row in measured if row["contender"] == name]
        self.budgets = sorted((row for row in rows if "budget" in row), key=lambda r: -r["budget"])
        self.curves: Curves = next((row["curves"] for row in rows if "curves" in row), {})
        self.gradient_bytes = max((row.get("gradient_bytes", 0) for row in rows), default=0)

    def named(self) -> list[Row]:
        """Eager's row, and those of `auto`, `lean` and `min`."""
        by_name = {row["name"]: row for row in self.budgets}
        return [self.peers[0], by_name["auto"], by_name["lean"], by_name["min"]]

    def errors(self) -> list[float]:
        return [row["planned_seconds"] / row["seconds"] - 1 for row in self.budgets]

    def best_against(self, peer: Row) -> Row:
        """The fastest run that holds less than `peer`, or else the smallest."""
        smaller = [row for row in self.budgets if row["bytes"] < peer["bytes"]]
        return min(smaller, key=lambda row: row["seconds"], default=self.budgets[-1])

    def working(self, row: Row) -> float:
        return float(row["bytes"] - self.gradient_bytes)

    def halving(self) -> float:
        """The time in half the fastest peer's working memory, over that peer's."""
        fastest = min(self.peers, key=lambda peer: peer["seconds"])
        half = fastest | {"bytes": (fastest["bytes"] + self.gradient_bytes) // 2}
        return float(self.best_against(half)["seconds"] / fastest["seconds"])

    def leanness(self) -> tuple[float, float]:
        """At `lean`: working memory over the leanest peer's, and time over eager's."""
        eager, _, lean, _ = self.named()
        leanest = min(map(self.working, self.peers))
        return self.working(lean) / leanest, lean["seconds"] / eager["seconds"]

    def misses(self) -> Iterator[str]:
        for peer in self.peers:
            if not beats(self.best_against(peer), peer):
                yield f"some budget takes less memory and less time than {peer['contender']}"
        if self.halving() > 1:
            yield "half the fastest peer's working memory takes no more time than it does"
        if self.leanness()[0] > 0.5 or self.leanness()[1] > LEAN_SLOWDOWN:
            yield f"lean halves the leanest peer, within {LEAN_SLOWDOWN} times eager's time"
        if any(row["bytes"] > row["budget"] for row in self.budgets):
            yield "the peak is within the budget"
        if any(
            lower["bytes"] > higher["bytes"] and lower["planned_bytes"] != higher["planned_bytes"]
            for higher, lower in itertools.pairwise(self.budgets)
        ):
            yield "the peak never rises as the budget falls"
        if max(map(abs, self.errors())) > TIME_ERROR:
            yield f"the predicted time is within {TIME_ERROR:.0%}"

    def panel(self) -> Panel:
        marks = {row["contender"]: [(row["bytes"], row["seconds"])] for row in self.peers}
        measured = [(row["bytes"], row["seconds"]) for row in self.budgets]
        scale = self.budgets[0]["planned_seconds"] / self.budgets[0]["raw_planned_seconds"]
        curves = {name: [(b, s * scale) for b, s in curve] for name, curve in self.curves.items()}
        return Panel(self.workload, {"Lowtide": measured} | marks, curves)


def collect(log: Path, workload: str, steps: int, budgets: int, meter: str) -> Results:
    env = os.environ | CACHING_MALLOC | {"LD_PRELOAD": meter, "OMP_NUM_THREADS": "1"}
    for contender in (*PEERS, "lowtide"):
        known = Results(log, workload)
        if contender not in known.contenders:
            job = {"workload": workload, "contender": contender, "steps": steps, "budgets": budgets}
            question = json.dumps(job | {"peers": known.peers})
            command = [sys.executable, "-m", "bench.frontier.worker", question]
            patience = PEER_SECONDS if contender in PEERS[1:] else None
            try:
                rows = subprocess.check_output(command, env=env, text=True, timeout=patience)
            except subprocess.TimeoutExpired:
                rows = json.dumps({"workload": workload, "contender": contender}) + "\n"
            with log.open("a") as file:
                file.write(rows)
    return Results(log, workload)


def report(results: list[Results]) -> None:
    """One table for each question, with one figure in a cell."""

    def table(head: list[str], cells: Callable[[Results], Iterable[str]]) -> None:
        table = Table("Workload", *head)
        for found in results:
            table.add(found.workload, *cells(found))
        table.print()

    def list_runs(found: Results) -> list[Row | None]:
        peers = {peer["contender"]: peer for peer in found.peers}
        return [*map(peers.get, PEERS), *found.named()[1:]]

    def compare(found: Results) -> Iterator[str]:
        for peer in list_runs(found)[1 : len(PEERS)]:
            yield f"{found.best_against(peer)['seconds'] / peer['seconds']:.2f}" if peer else ""

    def list_errors(found: Results) -> list[str]:
        over = max(r["bytes"] + r["library_bytes"] - r["planned_bytes"] for r in found.budgets)
        return [f"{over / MIB:+.2f}", *(f"{pick(found.errors()):+.0%}" for pick in (min, max))]

    names = [*PEERS, "auto", "lean", "min"]
    print("Peak, in MiB")
    table(names, lambda found: (f"{r['bytes'] / MIB:.0f}" if r else "" for r in list_runs(found)))
    print("Time, in seconds")
    table(names, lambda found: (f"{r['seconds']:.2f}" if r else "" for r in list_runs(found)))
    print("Lowtide's time in less memory than a peer takes, over that peer's time")
    table(PEERS[1:], compare)
    print("Predictions")
    table(["MiB over the plan", "Least error in time", "Greatest error in time"], list_errors)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("workloads", nargs="*", help="by default, all but weight_heavy")
    parser.add_argument("--steps", type=int, default=1, help="timed steps for each point")
    parser.add_argument("--budgets", type=int, default=10, help="how many from auto to min")
    args = parser.parse_args()
    check_names(parser, args.workloads)
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    log = args.folder / "frontier.jsonl"
    try:
        args.folder.mkdir(parents=True, exist_ok=True)
        log.touch()
    except OSError as error:
        parser.error(f"cannot write {log}: {error.strerror}")

    # That one holds little but gradients, so it has no curve to draw.
    workloads = args.workloads or [name for name in WORKLOADS if name != "weight_heavy"]
    with tempfile.TemporaryDirectory() as scratch:
        meter = build_meter(scratch)
        results = [
            collect(log, workload, args.steps, args.budgets, meter) for workload in workloads
        ]
    (args.folder / "frontier.svg").write_text(draw([found.panel() for found in results]))
    report(results)
    missed = [f"MISSED {r.workload}: {target}" for r in results for target in r.misses()]
    print("\n".join(missed) or "Every target holds.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
