"""Learns how long a library call takes on the host, by timing it once.

The arithmetic of most operators is unknown, and a convolution's rate varies tenfold with its shape.
Times are kept beside the compile cache, so that a graph's file is the same in the next process.
"""

import contextlib
import functools
import time
from dataclasses import replace

import torch

from lowtide._ir.dtypes import HALVES
from lowtide._ir.graph import Node
from lowtide._ops import operators, trials
from lowtide._ops.loops import find_loops
from lowtide._ops.stand_ins import count_bytes, count_units, make_arguments, narrow, span
from lowtide._toolchain import cache, calibration

_CPU = torch.device("cpu")
_SLOW_SECONDS = 0.05  # A first call that takes this long is not mostly the library's setup.

_known: dict[str, float] = {}
_describe_host = functools.cache(cache.describe_host)


def attach(node: Node, whole: Node, sample: Node, most_bytes: int) -> Node:
    """`whole` is `node` at its bounds. `sample`, or a piece of it, is timed."""
    rates = calibration.host_rates()
    if loops := find_loops(sample):
        units = count_units(loops[0])
        length = min(max(units * most_bytes // count_bytes(sample), 2), units)
        sample = narrow(sample, loops[0], length) if length < units else sample
    if rates is None or count_bytes(sample) > 4 * most_bytes:
        return node
    seconds = _find_seconds(sample) * count_bytes(whole) / count_bytes(sample)
    rate = rates.scalar_ops
    if operators.is_product(node):
        rate = rates.half_flops if node.inputs[0].dtype in HALVES else rates.convolution_flops
    moving = sum(map(span, (*whole.inputs, *whole.outputs))) / rates.bytes
    return replace(node, measured_flops=max(int((seconds - moving) * rate), 1)) if seconds else node


def _find_seconds(node: Node) -> float:
    """Zero if the call refuses its made-up arguments."""
    key = f"{node.op} {node.args} {torch.get_num_threads()}"
    if key not in _known:
        entry = cache.read(_describe_host() + key, "seconds")
        _known[key] = float(entry) if entry else _measure(node)
        if not entry:
            cache.write(_describe_host() + key, "seconds", repr(_known[key]).encode())
    return _known[key]


def _measure(node: Node) -> float:
    """By this thread's clock, which stands still while another process has the core."""
    times: list[float] = []
    with contextlib.suppress(RuntimeError, IndexError, TypeError, ValueError), trials.apart(_CPU):
        args = make_arguments(node, _CPU, 0)
        while len(times) < 3 and sum(times) < _SLOW_SECONDS:
            start = time.thread_time()
            trials.call(node.op, args)
            times.append(time.thread_time() - start)
    return min(times, default=0)
