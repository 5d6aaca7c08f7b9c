"""Finds the compiled parts: the compiler and the runtime's extension module."""

import functools
import importlib.machinery
import importlib.util
import os
from pathlib import Path
from typing import Any

import torch  # noqa: F401  The extension needs PyTorch's libraries to be loaded.

_PACKAGE = Path(__file__).resolve().parent


def find(name: str) -> Path:
    """Look in an installed package, and then in the build folder of a checkout."""
    folders = [_PACKAGE / "bin", _PACKAGE.parents[1] / "build" / "bin"]
    for folder in folders:
        if (folder / name).exists():
            return folder / name
    searched = " or ".join(map(os.fspath, folders))
    raise FileNotFoundError(f"Lowtide's {name} is not in {searched}; `tools/run` builds it")


@functools.cache
def runtime() -> Any:
    path = find("_runtime" + importlib.machinery.EXTENSION_SUFFIXES[0])
    spec = importlib.util.spec_from_file_location("lowtide._runtime", path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
