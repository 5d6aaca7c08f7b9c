"""Tests and measures Lowtide on a GPU, in order of importance.

Run it through tools/run, or where the wheel is installed. First it runs `lowtide check`. Then it
checks a decoder and a ResNet against eager, measures the bandwidth of each family of kernels and of
the link to the host, checks and times an offloaded step, and times both beside eager and Inductor.
Then come the tests, compute-sanitizer, a profile of four models beside Inductor, and the other
full-size workloads beside their peers. It writes its results as it goes and stops when its time is
up. Run it again to go on.

The exit status is 0 when every step has passed, 1 if one has failed, and 3 if steps remain.
"""

import argparse
import contextlib
import fcntl
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO

from results import Results
from steps import ROOT, Step, group, list_stages

DESCRIBE = """
import sys, torch
from lowtide._toolchain import compiler
if sys.argv[1] == "cuda" and not torch.cuda.is_available():
    sys.exit("PyTorch sees no GPU here; --device cpu rehearses without one")
print(torch.cuda.get_device_name() if sys.argv[1] == "cuda" else "cpu")
print(torch.__version__)
print(torch.cuda.mem_get_info()[1] >> 30 if sys.argv[1] == "cuda" else 0)
print(compiler.describe_compiler()[:12])
"""


def describe_machine(device: str) -> dict[str, str]:
    """Asks a child process, so that this one holds no memory on the GPU."""
    done = subprocess.run(
        [sys.executable, "-c", DESCRIBE, device], stdout=subprocess.PIPE, check=False
    )
    if done.returncode != 0:
        sys.exit(1)
    name, version, gib, compiler = done.stdout.decode().splitlines()[-4:]
    return {"device": name, "gib": gib, "pytorch": version, "compiler": compiler}


def prepare_environment() -> dict[str, str]:
    """For the benchmarks, and for the tools of an environment that is not active."""

    def ahead(name: str, *folders: Path) -> str:
        return os.pathsep.join([*map(str, folders), *filter(None, [os.environ.get(name)])])

    return {
        "PYTHONPATH": ahead("PYTHONPATH", ROOT / "tools"),
        "PATH": ahead("PATH", Path(sys.executable).parent),
    }


class Runner:
    def __init__(self, results: Results, start: float, deadline: float) -> None:
        self.results, self.start, self.deadline = results, start, deadline
        self.environment = os.environ | prepare_environment()
        self.running: set[int] = set()

    def run_together(self, steps: list[Step]) -> None:
        """Each step holds a share of one lock, and times nothing until it has the whole of it."""

        def run_in_turn(step: Step, share: IO[str]) -> None:
            with share:
                self.run(step, share.fileno())

        with tempfile.NamedTemporaryFile() as lock, ThreadPoolExecutor(len(steps)) as pool:
            shares = [Path(lock.name).open() for _ in steps]  # noqa: SIM115
            for share in shares:
                fcntl.flock(share, fcntl.LOCK_SH)
            list(pool.map(run_in_turn, steps, shares))

    def run(self, step: Step, turn: int | None = None) -> None:
        """A step that the clock cuts short gets a second try, which starts the next run."""
        start = time.monotonic()
        if start >= self.deadline:
            return
        was_cut = self.results.steps.get(step.name, {}).get("status") == "cut short"
        try:
            status, output = self.execute(step, turn)
        except OSError as error:
            status, output = "failed", str(error)
        if status == "cut short" and was_cut:
            status = "timed out"
        self.results.add(step.name, status, time.monotonic() - start, output)
        print(f"{time.monotonic() - self.start:4.0f} s  {step.name}: {status}", flush=True)

    def execute(self, step: Step, turn: int | None) -> tuple[str, str]:
        told = {} if turn is None else {"LOWTIDE_TURN": str(turn)}  # See bench.harness.turns.
        with tempfile.TemporaryFile() as output:
            process = subprocess.Popen(
                step.command,
                cwd=ROOT,
                env=self.environment | step.environment | told,
                pass_fds=[] if turn is None else [turn],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            self.running.add(process.pid)
            try:
                status = "failed" if process.wait(self.deadline - time.monotonic()) else "passed"
            except subprocess.TimeoutExpired:
                status = "cut short"
            kill(process.pid)
            process.wait()
            self.running.remove(process.pid)
            output.seek(0)
            return status, output.read().decode(errors="replace")

    def abort(self, *_: object) -> None:
        """Steps have process groups of their own, which a terminal's signal does not reach."""
        for leader in list(self.running):
            kill(leader)
        os._exit(130)


def kill(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


def main() -> int:
    start = time.monotonic()
    parser = argparse.ArgumentParser(
        prog="tools/gpu-check",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"], help="cpu rehearses")
    parser.add_argument(
        "--out", type=Path, default=ROOT / "build" / "gpu-check", help="the results' folder"
    )
    parser.add_argument("--minutes", type=float, default=8, help="when to stop (default: 8)")
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="TEXT", help="steps with this in their name"
    )
    parser.add_argument("--retry", action="store_true", help="run failed steps again")
    args = parser.parse_args()
    stages = list_stages(args.device)
    for text in args.only:
        if not any(text in step.name for stage in stages for step in stage.steps):
            parser.error(f"no step has {text!r} in its name")

    machine, cores = describe_machine(args.device), len(os.sched_getaffinity(0))
    results = Results(args.out, machine)
    runner = Runner(results, start, start + 60 * args.minutes)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, runner.abort)

    def status(step: Step) -> str:
        return str(results.steps.get(step.name, {}).get("status", "not run"))

    again = {"not run", "cut short", *(("failed", "timed out") if args.retry else ())}
    statuses: list[str] = []
    for stage in stages:
        steps = [s for s in stage.steps if stage.is_required or any(t in s.name for t in args.only)]
        due = [step for step in steps if stage.is_required or status(step) in again]
        if stage.is_timed:
            for members in group(due, float(machine.get("gib", 0)), cores):
                runner.run_together(members)
        else:
            with ThreadPoolExecutor(max(cores // 2, 1)) as pool:
                list(pool.map(runner.run, due))
        statuses += map(status, steps)
        if stage.is_required and set(statuses) - {"passed"}:
            break
    counts = ", ".join(f"{statuses.count(kind)} {kind}" for kind in dict.fromkeys(statuses))
    print(f"{counts}; see {args.out / 'report.md'}")
    return 1 if {"failed", "timed out"} & set(statuses) else 3 if set(statuses) - {"passed"} else 0


if __name__ == "__main__":
    sys.exit(main())
