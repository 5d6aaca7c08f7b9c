"""Runs `lowtide-compile`.

The compiler is a child process because a second LLVM in a process with Triton's would crash it.
"""

import functools
import hashlib
import itertools
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from lowtide import _cache, _native
from lowtide._errors import BudgetError, UnplannableError
from lowtide._targets import Target

_OVER_BUDGET = re.compile(r"budget of (\d+) bytes cannot be met; the smallest that can is (\d+)")
_QUIET_SECONDS = 2  # A compile that takes longer shows its progress on a terminal.


def compile_program(graph: str, budget: str, target: Target) -> Any:
    """Return the loaded program for a graph file."""
    flags = [f"--budget={budget}", *target.flags]
    emulator = _find_emulator() if target.name == "emulated-cuda" else ""
    key = f"{_describe_compiler()} {_cache.describe_host()}\0{flags}\0{graph}"
    program = _cache.read(key, "program")
    if program is None:
        program = run(graph, [*flags, "-o", "-"])
        _cache.write(key, "program", program)
    return _native.runtime().Program(program, emulator)


def run(graph: str, flags: list[str]) -> bytes:
    """Return what the compiler writes to its standard output."""
    command, pipe = [os.fspath(_native.find("lowtide-compile")), *flags], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe) as child:
        try:
            output, errors = _communicate(child, graph)
        except BaseException:
            child.kill()
            child.wait()
            raise
    report = errors.decode(errors="replace").strip()
    if child.returncode == 0:
        return output
    if over := _OVER_BUDGET.search(report):
        raise BudgetError(int(over[1]), int(over[2]))
    if child.returncode == 1 and report and not report.startswith("lowtide-compile:"):
        raise UnplannableError(f"the compiler refused it: {report.splitlines()[0]}")
    if child.returncode == -signal.SIGINT:
        raise KeyboardInterrupt
    if child.returncode == -signal.SIGKILL:
        raise RuntimeError(
            "lowtide-compile was killed, perhaps for lack of memory; the next call runs it again"
        )
    raise RuntimeError(f"lowtide-compile failed with status {child.returncode}: {report[:2000]}")


def _communicate(child: "subprocess.Popen[bytes]", graph: str) -> tuple[bytes, bytes]:
    source = graph.encode(errors="surrogateescape")
    if not (sys.stderr and sys.stderr.isatty()):
        return child.communicate(source)
    count = sum(graph.count(f"{op} ") for op in ("linalg.generic", "tide.call", "tide.pad"))
    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(child.communicate, source)
        try:
            for seconds in itertools.count(1):
                if wait([done], timeout=1).done:
                    break
                if seconds >= _QUIET_SECONDS:
                    line = f"Lowtide: planning and compiling {count:,} operators, {seconds} s"
                    print(f"\r{line}", end="", file=sys.stderr, flush=True)
        finally:
            child.kill()
            print("\r\033[K", end="", file=sys.stderr, flush=True)
        return done.result()


def _find_emulator() -> str:
    try:
        return os.fspath(_native.find("liblowtide-emulator.so"))
    except FileNotFoundError:
        message = "target='emulated-cuda' needs the emulator, which is built with Lowtide's tests"
        raise ValueError(message) from None


@functools.cache
def _describe_compiler() -> str:
    with _native.find("lowtide-compile").open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
