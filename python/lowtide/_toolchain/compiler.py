"""Runs `lowtide-compile`.

The compiler is a child process because a second LLVM in a process with Triton's would crash it.
"""

import functools
import hashlib
import io
import json
import os
import signal
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from tqdm import tqdm

from lowtide import _native
from lowtide._errors import BudgetError, CompilerError
from lowtide._toolchain import cache

_CRASHES = {
    signal.SIGABRT,
    signal.SIGBUS,
    signal.SIGFPE,
    signal.SIGILL,
    signal.SIGSEGV,
    signal.SIGTRAP,
}
_QUIET_SECONDS = 2  # A compile that takes longer shows its progress on a terminal.


class Diminished(bytes):
    """The output of a compile that lost some of its plans to a fault."""


def run(graph: str, flags: list[str]) -> bytes:
    """Return what the compiler writes to its standard output. It searches a graph only once."""
    limits = [flag for flag in flags if flag.startswith("--stream-")]
    key = f"{describe_compiler()}\0{limits}\0{graph}"
    known = cache.read(key, "frontier") or b""
    with io.FileIO(_native.create_memory_file("frontier")) as file:
        path = Path(f"/proc/self/fd/{file.fileno()}")
        path.write_bytes(known)

        def keep() -> None:
            if (found := file.read()) != known:
                cache.write(key, "frontier", found)
                cache.trim(cache.find_size())

        try:
            output = _run_child(graph, [*flags, f"--frontier={path}"], file.fileno())
        except BudgetError:
            keep()
            raise
        if not isinstance(output, Diminished):
            keep()
    return output


def _run_child(graph: str, flags: list[str], descriptor: int) -> bytes:
    command = [os.fspath(_native.find("lowtide-compile")), "--print-outcome", *flags]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=pipe, pass_fds=[descriptor]
    ) as child:
        try:
            output, errors = _communicate(child, graph)
        except BaseException:
            child.kill()
            child.wait()
            raise
    report, verdict = _split_verdict(errors.decode(errors="replace").strip())
    if child.returncode != 0:
        raise _describe_failure(child.returncode, report, verdict)
    if not (faults := verdict.get("survived_faults")):
        return output
    message = f"Lowtide's plan may be larger or slower than it need be: {faults[0]}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)
    return Diminished(output)


def read_text(path: Path) -> str:
    """A graph file, however an editor has encoded it."""
    path.open("rb").close()  # So that a file that cannot be read raises as usual.
    command = [str(_native.find("lowtide-compile")), "--print-text", "--", str(path)]
    done = subprocess.run(command, capture_output=True, check=False)
    if done.returncode != 0:
        raise ValueError(done.stderr.decode(errors="replace").partition("error: ")[2].strip())
    return done.stdout.decode(errors="surrogateescape")


def _split_verdict(errors: str) -> tuple[str, dict[str, Any]]:
    """The compiler's words, and its last line, which is JSON unless it was cut short."""
    report, _, last = errors.rpartition("\n")
    try:
        verdict = json.loads(last)
    except ValueError:
        return errors, {}
    return (report, verdict) if isinstance(verdict, dict) else (errors, {})


def _describe_failure(status: int, report: str, verdict: dict[str, Any]) -> BaseException:
    outcome, diagnostic = verdict.get("outcome"), report.partition("\n")[0]
    if outcome == "over_budget":
        return BudgetError(verdict["budget_bytes"], verdict["smallest_bytes"])
    if outcome in ("limit", "invalid", "fault"):
        return CompilerError(diagnostic, outcome)
    if -status in _CRASHES:
        return CompilerError(
            f"it crashed with {signal.Signals(-status).name}. {diagnostic}", "fault"
        )
    if outcome is None and status in (1, os.EX_SOFTWARE):  # As after a fatal error of LLVM's.
        return CompilerError(diagnostic, "fault")
    if status == -signal.SIGINT:
        return KeyboardInterrupt()
    if status == -signal.SIGKILL:
        return RuntimeError(
            "lowtide-compile was killed, perhaps for lack of memory; the next call runs it again"
        )
    return RuntimeError(f"lowtide-compile failed with status {status}: {report[:2000]}")


def _communicate(child: "subprocess.Popen[bytes]", graph: str) -> tuple[bytes, bytes]:
    source = graph.encode(errors="surrogateescape")
    if not (sys.stderr and sys.stderr.isatty()):
        return child.communicate(source)
    line = "Lowtide: planning and compiling, {elapsed_s:.0f} s"
    with (
        tqdm(bar_format=line, delay=_QUIET_SECONDS, leave=False) as progress,
        ThreadPoolExecutor(1) as pool,
    ):
        done = pool.submit(child.communicate, source)
        try:
            while not wait([done], timeout=1).done:
                progress.update()
        finally:
            child.kill()
        return done.result()


@functools.cache
def describe_compiler() -> str:
    with _native.find("lowtide-compile").open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
