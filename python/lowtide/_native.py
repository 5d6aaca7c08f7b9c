"""Finds the compiled parts, and the source of those that may have to be built."""

import ctypes
import fcntl
import os
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_CLOSE_ON_EXEC = 1
_FIRST_OWN_DESCRIPTOR = 3


def find(name: str) -> Path:
    """Look in an installed package, and then in the build folder of a checkout."""
    folders = [_PACKAGE / "bin", _PACKAGE.parents[1] / "build" / "bin"]
    for folder in folders:
        if (folder / name).exists():
            return folder / name
    searched = " or ".join(map(os.fspath, folders))
    raise FileNotFoundError(f"Lowtide's {name} is not in {searched}; `tools/run` builds it")


def find_source() -> Path:
    """The CMake project of the extension."""
    return _PACKAGE / "source" if (_PACKAGE / "source").is_dir() else _PACKAGE.parents[1]


def create_memory_file(name: str) -> int:
    """A descriptor. Conda's Python is built for an old C library, and has no `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:  # Where a standard stream is closed, it has that number, and a child would mistake it.
        return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _FIRST_OWN_DESCRIPTOR)
    finally:
        os.close(descriptor)
