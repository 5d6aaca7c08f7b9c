"""Run PyTorch's OpInfo and ModuleInfo databases against eager, with static and symbolic sizes.

    tools/run python -m bench.agreement.sweep [--peaks] [--results FILE] [ENTRY ...]

Values and gradients are compared. Where Lowtide disagrees or raises, `aot_eager` runs as the
control: if it raises too, or gives the same values, the fault is PyTorch's. So it is if eager gives
those values in fp64. With `--peaks`, each sample is enlarged and runs at the least budget that
Lowtide accepts, and the allocator's peak is measured. The exit status is 1 if an entry differs,
raises, crashes, or passes its budget silently.
"""

import argparse
import collections
import importlib
import json
import multiprocessing
import os
import random
import sys
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

from bench.harness.tables import Table

_FAULTS = {"differs", "raises", "crashes", "passes it silently"}

Result = dict[str, Any]


def _call(function: str, arguments: dict[str, Any]) -> Any:
    return getattr(importlib.import_module("bench.agreement.sweep_checks"), function)(**arguments)


class Worker:
    """A process that holds PyTorch and its databases. Another takes its place if it crashes."""

    def __init__(self) -> None:
        self._pool = self._start()

    @staticmethod
    def _start() -> ProcessPoolExecutor:
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def list_entries(self) -> list[str]:
        return list(self._pool.submit(_call, "list_entries", {}).result())

    def check(self, case: dict[str, Any]) -> Result:
        try:
            return dict(self._pool.submit(_call, "check", case).result())
        except BrokenProcessPool:
            self._pool = self._start()
            return {"values": "crashes"}


def is_fault(result: Result) -> bool:
    return not _FAULTS.isdisjoint((result["values"], result.get("peak")))


def describe(result: Result) -> str:
    case = result["case"]
    head = f"{case['name']} ({'symbolic' if case['symbolic'] else 'static'})"
    if result.get("peak"):
        return f"{head}: {result['peak']}, {result['measured']} of {result['budget']} bytes"
    return f"{head}: {result['values']}. {result.get('detail', '')}".rstrip()


def summarize(results: list[Result]) -> None:
    for column in ("values", "peak"):
        counts = collections.Counter(
            (result[column], result["case"]["symbolic"]) for result in results if column in result
        )
        table = Table(column.capitalize(), "Static", "Symbolic")
        for outcome in sorted({outcome for outcome, _ in counts}):
            table.add(outcome, counts[outcome, False], counts[outcome, True])
        if counts:
            table.print()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("entries", nargs="*", help="names such as add or nn.Linear; by default all")
    parser.add_argument("--peaks", action="store_true", help="also measure each peak")
    parser.add_argument("--sizes", choices=["static", "symbolic"], help="by default both")
    parser.add_argument("--samples", type=int, default=1, help="how many of each entry")
    parser.add_argument("--pick", type=int, help="run only this many entries, chosen by the seed")
    parser.add_argument(
        "--patience",
        type=float,
        default=60,
        help="the seconds after which an enlarged sample gives way to its original; 0 for no limit",
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", help="such as bfloat16; by default float32 where there is one")
    parser.add_argument("--target", choices=["host", "emulated-cuda", "cuda"], default="host")
    parser.add_argument(
        "--results",
        type=Path,
        help="a file with a line of JSON for each check; a run resumes from it, and repeats faults",
    )
    return parser.parse_args()


def main() -> int:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler logs each start and stop.
    options, worker = parse_arguments(), Worker()
    known = worker.list_entries()
    if unknown := [name for name in options.entries if name not in known]:
        sys.exit(f"neither database has an entry named {', '.join(unknown)}")
    names = options.entries or known
    # In a random order, a run that is cut short is still a fair sample.
    names = random.Random(options.seed).sample(names, len(names))[: options.pick]
    shared = {key: getattr(options, key) for key in ("peaks", "dtype", "seed", "target")}
    cases = [
        {"name": name, "index": index, "symbolic": sizes == "symbolic", **shared}
        for index in range(options.samples)
        for name in names
        for sizes in ([options.sizes] if options.sizes else ["static", "symbolic"])
    ]
    path = options.results
    lines = path.read_text().splitlines() if path and path.exists() else []
    earlier = {json.dumps(result["case"]): result for result in map(json.loads, lines)}
    results = []
    for case in cases:
        result = earlier.get(json.dumps(case))
        if result is None or is_fault(result):
            result = {"case": case} | worker.check(case | {"patience": options.patience})
            if path:
                with path.open("a") as file:
                    print(json.dumps(result), file=file)
        is_usual = result["values"] in ("agrees", "no sample")
        if not is_usual or str(result.get("peak")).startswith("passes"):
            print(describe(result), flush=True)
        results.append(result)
    summarize(results)
    return int(any(map(is_fault, results)))


if __name__ == "__main__":
    sys.exit(main())
