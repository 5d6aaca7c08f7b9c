"""The files that tools/gpu-check writes as it goes, and resumes from."""

import itertools
import json
import threading
from pathlib import Path
from typing import Any


class Results:
    """results.json has each step's outcome, report.md shows it, and log.txt has all output."""

    def __init__(self, folder: Path, machine: dict[str, str]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._machine, self._lock = folder, machine, threading.Lock()
        self.steps: dict[str, dict[str, Any]] = {}
        path = folder / "results.json"
        if not path.exists():
            return
        try:
            earlier = json.loads(path.read_text())
            self.steps, other = dict(earlier["steps"]), earlier["machine"]
        except (ValueError, KeyError, TypeError) as error:
            raise SystemExit(f"{path} is damaged ({error!r}); give another --out") from None
        if other != machine:
            raise SystemExit(f"{path} is from {other}, and this is {machine}; give another --out")

    def add(self, name: str, status: str, seconds: float, output: str) -> None:
        rows = [json.loads(line) for line in output.splitlines() if _is_row(line)]
        last = "" if rows and status == "passed" else output.strip().rpartition("\n")[2][:200]
        with self._lock:
            self.steps[name] = {
                "status": status,
                "seconds": round(seconds),
                "last": last,
                "rows": rows,
            }
            with (self._folder / "log.txt").open("a") as log:
                log.write(f"==== {name}: {status}\n{output}\n")
            self._replace(
                "results.json", json.dumps({"machine": self._machine, "steps": self.steps})
            )
            self._replace("report.md", self._report())

    def _replace(self, name: str, text: str) -> None:
        partial = self._folder / f"{name}.partial"
        partial.write_text(text)
        partial.replace(self._folder / name)

    def _report(self) -> str:
        outcomes = [
            {
                "step": name,
                "status": step["status"],
                "seconds": step["seconds"],
                "says": step["last"],
            }
            for name, step in self.steps.items()
        ]
        timed = [step for name, step in self.steps.items() if not name.startswith("sanitize")]
        rows = [row for step in timed for row in step["rows"]]
        groups = [list(group) for _, group in itertools.groupby(rows, lambda row: next(iter(row)))]
        return "\n".join(map(_tabulate, [[self._machine], outcomes, *groups]))


def _is_row(line: str) -> bool:
    try:
        return line.startswith('{"') and bool(json.loads(line))
    except ValueError:
        return False


def _tabulate(rows: list[dict[str, Any]]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row))
    cells = [[str(row.get(name, "")).replace("|", "/") for name in names] for row in rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in [names, ["---"] * len(names), *cells])
