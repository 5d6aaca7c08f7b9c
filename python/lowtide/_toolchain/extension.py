"""Loads the extension that binds the executor to PyTorch.

PyTorch's C++ interface changes with each release. A wheel has the extension for one of them, and
its source for the others. That is built when it is first needed, and kept in the cache.
"""

import contextlib
import functools
import hashlib
import importlib.machinery
import importlib.util
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Never, cast

import torch  # The extension needs PyTorch's libraries to be loaded.
from tqdm import tqdm

from lowtide import _host_memory, _native
from lowtide._toolchain import cache

if TYPE_CHECKING:
    from lowtide._runtime import Module

_FILE = "_runtime" + importlib.machinery.EXTENSION_SUFFIXES[0]
_PARTS = ("Support", "Planning", "Runtime")
_OPTIONS = ("-DLOWTIDE_BUILD_COMPILER=OFF", "-DLOWTIDE_BUILD_TESTS=OFF", "-DCMAKE_CXX_FLAGS=-O2")
_JOB_BYTES = 2**31  # What a C++ compiler may take for one source with PyTorch's headers.
_PROGRESS = re.compile(r"\[ *(\d+)%\]")
_LAST_LINES = 30


@functools.cache
def runtime() -> "Module":
    path = str(_find_prebuilt() or _hold(_find_built()))
    loader = importlib.machinery.ExtensionFileLoader("lowtide._runtime", path)
    spec = importlib.util.spec_from_file_location(loader.name, path, loader=loader)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return cast("Module", module)


def _find_prebuilt() -> Path | None:
    with contextlib.suppress(FileNotFoundError):
        if _release(_native.find("torch-version").read_text()) == _release(torch.__version__):
            return _native.find(_FILE)
    return None


def _release(version: str) -> str:
    """Without the patch and the build. A nightly keeps its date, since anything may differ."""
    return re.sub(r"^(\d+\.\d+)\.\d+(\+.*)?$", r"\1", version.strip())


def _find_built() -> bytes:
    source = _native.find_source()
    folders = [source / top / part for top in ("lib", "include/lowtide") for part in _PARTS]
    files = sorted(path for folder in folders for path in folder.rglob("*") if path.is_file())
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
    key = f"{digest} {torch.__version__} {torch.version.git_version} {_FILE} {platform.libc_ver()}"
    with cache.taking_turns():
        if (built := cache.read(key, "extension")) is None:
            cache.write(key, "extension", built := _build(source))
    return built


def _hold(content: bytes) -> Path:
    """A file in memory, since the cache may drop its own. It stays open, or its name would be
    used again for another library.
    """
    path = Path(f"/proc/self/fd/{_native.create_memory_file(_FILE)}")
    path.write_bytes(content)
    return path


def _build(source: Path) -> bytes:
    jobs = min(len(os.sched_getaffinity(0)), max(_host_memory.find_free_bytes() // _JOB_BYTES, 1))
    line = f"Lowtide: building its extension for PyTorch {torch.__version__}, once"
    with (
        tempfile.TemporaryDirectory(prefix="lowtide-") as folder,
        tqdm(total=100, bar_format=line + ": {n}%, {elapsed_s:.0f} s") as progress,
    ):
        options = [f"-DPython_EXECUTABLE={sys.executable}", *_OPTIONS]
        options += ["-GNinja"] if shutil.which("ninja", path=_list_programs()) else []
        _run_cmake(["-S", str(source), "-B", folder, *options], progress)
        _run_cmake(["--build", folder, "--target", "_runtime", f"-j{jobs}"], progress)
        return Path(folder, "bin", _FILE).read_bytes()


def _list_programs() -> str:
    """An environment need not be active for its own programs to be found."""
    return os.pathsep.join((sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)))


def _run_cmake(arguments: Sequence[str], progress: "tqdm[Never]") -> None:
    if not (cmake := shutil.which("cmake", path=_list_programs())):
        raise _describe_failure(["CMake was not found."])
    lines = []
    with subprocess.Popen(
        [cmake, *arguments],
        env=os.environ | {"PATH": _list_programs(), "NINJA_STATUS": "[%p] "},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        process_group=0,
    ) as child:
        try:
            for line in child.stdout or ():
                lines.append(line)
                if found := _PROGRESS.match(line):
                    progress.update(int(found[1]) - progress.n)
        except BaseException:
            os.killpg(child.pid, signal.SIGINT)
            raise
    if child.returncode != 0:
        raise _describe_failure(lines[-_LAST_LINES:])


def _describe_failure(lines: Sequence[str]) -> ImportError:
    return ImportError(
        f"Lowtide could not build its extension for PyTorch {torch.__version__}. That needs a "
        "compiler for C++20, Python's headers, and the CMake that `pip install 'lowtide[torch]'` "
        f"brings.\n\n{''.join(lines)}"
    )
