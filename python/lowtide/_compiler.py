"""Runs `lowtide-compile` behind a cache on disk.

The compiler is a child process because a second LLVM in a process with Triton's would crash it.
"""

import contextlib
import functools
import hashlib
import os
import platform
import re
import subprocess
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch

from lowtide import _native
from lowtide._errors import BudgetError, UnplannableError
from lowtide._targets import Target

_OVER_BUDGET = re.compile(r"budget of (\d+) bytes cannot be met; the smallest that can is (\d+)")


def compile_program(graph: str, budget: str, target: Target) -> Any:
    """Return the loaded program for a graph file."""
    source, flags = graph.encode(), [f"--budget={budget}", *target.flags]
    emulator = _find_emulator() if target.name == "emulated-cuda" else ""
    key = hashlib.sha256(f"{_describe_toolchain()}\0{flags}\0".encode())
    key.update(source)

    def load(path: Path) -> Any:
        return _native.runtime().Program(path.read_bytes(), emulator)

    try:
        path = open_cache() / f"{key.hexdigest()}.program"
    except OSError as error:
        warnings.warn(f"Lowtide compiles without its cache: {error}", stacklevel=2)
        with tempfile.TemporaryDirectory() as folder:
            return load(_compile(source, flags, Path(folder) / "program"))
    # An entry that is missing, damaged or from another release is made again.
    with contextlib.suppress(OSError, RuntimeError):
        return load(path)
    return load(_compile(source, flags, path))


def _find_emulator() -> str:
    try:
        return os.fspath(_native.find("liblowtide-emulator.so"))
    except FileNotFoundError:
        message = "target='emulated-cuda' needs the emulator, which is built with Lowtide's tests"
        raise ValueError(message) from None


def _compile(source: bytes, flags: list[str], path: Path) -> Path:
    command = [_native.find("lowtide-compile"), *flags, "-o", path]
    done = subprocess.run(command, input=source, capture_output=True, check=False)  # type: ignore[arg-type]
    report = done.stderr.decode(errors="replace").strip()
    if done.returncode == 0:
        return path
    if over := _OVER_BUDGET.search(report):
        raise BudgetError(int(over[1]), int(over[2]))
    if done.returncode == 1 and not report.startswith("lowtide-compile:"):
        raise UnplannableError(f"the compiler refused it: {report.splitlines()[0]}")
    raise RuntimeError(f"lowtide-compile failed with status {done.returncode}: {report[:2000]}")


def open_cache() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("LOWTIDE_CACHE_DIR") or base / "lowtide")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Programs hold machine code, so whoever can write here can run code as this user.
    status = folder.stat()
    if status.st_uid != os.getuid() or status.st_mode & 0o002:
        raise PermissionError(f"other users can write to {folder}")
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"{folder} is not writable")
    return folder


@functools.cache
def _describe_toolchain() -> str:
    """All that a program depends on besides its graph and its flags."""
    with _native.find("lowtide-compile").open("rb") as file:
        compiler = hashlib.file_digest(file, "sha256").hexdigest()
    return f"{compiler} {describe_host()}"


def describe_host() -> str:
    features = re.search(r"^(flags|Features).*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{torch.__version__} {platform.machine()} {features and features[0]}"
