"""Run lowtide-pack on every CSV file of a folder, check its answers, and print a table."""

import argparse
import bisect
import csv
import itertools
import random
import resource
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from bench.harness.tables import Table

VERDICTS = {2: "proved not to fit", 3: "gave up"}


class Buffer(NamedTuple):
    lower: int
    upper: int
    size: int


def read(path: Path) -> list[dict[str, str]]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def events(buffers: Sequence[Buffer]) -> list[tuple[int, bool, int]]:
    """Return (time, whether it begins, index) for both ends of each buffer, in order."""
    return sorted(
        event
        for index, buffer in enumerate(buffers)
        if buffer.size > 0 and buffer.lower < buffer.upper
        for event in ((buffer.lower, True, index), (buffer.upper, False, index))
    )


def live_bytes(buffers: Sequence[Buffer]) -> int:
    changes = (buffers[i].size * (1 if begins else -1) for _, begins, i in events(buffers))
    return max(itertools.accumulate(changes, initial=0))


def checked_height(buffers: Sequence[Buffer], offsets: Sequence[int]) -> int:
    live: list[tuple[int, int]] = []
    for time, begins, index in events(buffers):
        bottom, top = offsets[index], offsets[index] + buffers[index].size
        place = bisect.bisect_left(live, (bottom, top))
        if not begins:
            del live[place]
            continue
        if bottom < (live[place - 1][1] if place else 0) or (
            place < len(live) and live[place][0] < top
        ):
            sys.exit(f"buffer {index} is misplaced at time {time}")
        live.insert(place, (bottom, top))
    return max((o + b.size for o, b in zip(offsets, buffers, strict=True)), default=0)


def child_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(buffers: Sequence[Buffer], flags: Sequence[str]) -> list[str]:
    """Return the cells of one row."""
    bound = live_bytes(buffers)
    with tempfile.TemporaryDirectory() as folder:
        problem, answer = Path(folder, "problem.csv"), Path(folder, "answer.csv")
        with problem.open("w", newline="") as file:
            csv.writer(file).writerows(
                [("id", *Buffer._fields), *((i, *buffer) for i, buffer in enumerate(buffers))]
            )
        before = child_seconds()
        run = subprocess.run(
            ["lowtide-pack", str(problem), "-o", str(answer), *flags],
            capture_output=True,
            text=True,
        )
        seconds = child_seconds() - before
        if run.returncode in VERDICTS:
            outcome = [VERDICTS[run.returncode], ""]
        elif run.returncode != 0:
            sys.exit(run.stderr)
        else:
            height = checked_height(buffers, [int(row["offset"]) for row in read(answer)])
            outcome = [f"{height:,}", f"{(height - bound) / max(bound, 1):.3%}"]
    return [f"{len(buffers):,}", f"{bound:,}", *outcome, f"{seconds:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="plain CSV files of id,lower,upper,size")
    parser.add_argument("--capacity", help="passed to lowtide-pack")
    parser.add_argument("--timeout", help="passed to lowtide-pack")
    parser.add_argument("--mirror", action="store_true", help="reverse time and shuffle the rows")
    args = parser.parse_args()
    paths = sorted(args.folder.glob("*.csv"))
    if not paths:
        parser.error(f"there are no CSV files in {args.folder}")
    given = {"capacity": args.capacity, "timeout": args.timeout}
    flags = [f"--{name}={value}" for name, value in given.items() if value is not None]

    table = Table("Problem", "Buffers", "Most live", "Packed", "Above", "CPU s")
    for path in paths:
        try:
            buffers = [Buffer(*(int(row[name]) for name in Buffer._fields)) for row in read(path)]
        except (KeyError, TypeError, ValueError) as error:
            sys.exit(f"{path} is not a plain CSV file of id,lower,upper,size: {error!r}")
        if args.mirror:
            buffers = [Buffer(-upper, -lower, size) for lower, upper, size in buffers]
            random.Random(0).shuffle(buffers)
        table.add(path.stem, *measure(buffers, flags))
    table.print()


if __name__ == "__main__":
    main()
