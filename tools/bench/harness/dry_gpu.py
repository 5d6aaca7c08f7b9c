"""The controls of the dry GPU in test/DryGpu, where bytes are real and values are not."""

import contextlib
import ctypes
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

_LAUNCHER = Path(__file__).resolve().parents[2] / "dry-gpu"
_ATTENTION = "aten::_scaled_dot_product_"


def command(architecture: int) -> list[str]:
    """What to put before a script to run it there."""
    return [str(_LAUNCHER), "--sm", str(architecture), sys.executable]


def ask(architecture: int, module: str, question: object, **environment: str) -> Any:
    """Run `python -m module --worker QUESTION` there, and return the JSON of its last line."""
    words = [*command(architecture), "-m", module, "--worker", json.dumps(question)]
    printed = subprocess.check_output(words, env=os.environ | environment, text=True)
    return json.loads(printed.splitlines()[-1])


def run(architecture: int, module: str, question: object) -> int:
    """The same for a worker that prints for itself. Return its exit status."""
    return subprocess.call([*command(architecture), "-m", module, "--worker", json.dumps(question)])


def answer_reads(answer: bytes) -> None:
    """From now on, every read of this many bytes from the device gives these."""
    ctypes.CDLL(None).lowtideAnswerReads(answer, ctypes.c_size_t(len(answer)))


@contextlib.contextmanager
def capacity(size: int) -> Iterator[None]:
    """Make the device this large for a while."""
    resize, before = ctypes.CDLL(None).lowtideSetCapacity, torch.cuda.mem_get_info()[1]
    torch.cuda.empty_cache()
    resize(ctypes.c_size_t(size))
    try:
        yield
    finally:
        resize(ctypes.c_size_t(before))


def measure(action: Callable[[], object]) -> tuple[int, int]:
    """The most that is allocated during `action` and the most that is reserved, all told."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    action()
    return torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()


def count_launches(action: Callable[[], object]) -> int:
    """The kernels, products, convolutions and CUDA graphs that the host starts for `action`."""
    count = ctypes.CDLL(None).lowtideCountLaunches
    count.restype = ctypes.c_int64
    before = count()
    action()
    return int(count() - before)


def find_attention(action: Callable[[], object]) -> set[str]:
    """The kernels of attention that `action` runs, such as "flash"."""
    with torch.autograd.profiler.profile() as profile:
        action()
    assert profile.kineto_results is not None
    names = {event.name() for event in profile.kineto_results.events()}
    kernels = (name.removeprefix(_ATTENTION) for name in names if name.startswith(_ATTENTION))
    return {name.removesuffix("_backward").replace("attention", "").strip("_") for name in kernels}
