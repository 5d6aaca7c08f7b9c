"""Learns how long a library call takes on the host, by timing it once.

The arithmetic of most operators is unknown, and a convolution's rate varies tenfold with its shape.
Times are kept beside the compile cache, so that a graph's file is the same in the next process.
"""

import contextlib
import functools
import time
from collections.abc import Sequence
from dataclasses import replace

import torch

from lowtide._ir.dtypes import HALVES
from lowtide._ir.graph import Node, Tensor
from lowtide._ops import attention, operators, trials
from lowtide._ops.loops import find_loops
from lowtide._ops.stand_ins import at_sizes, count_bytes, count_units, make_arguments, narrow, span
from lowtide._toolchain import cache, calibration, extension, targets

_CPU = torch.device("cpu")
_PIECE_BYTES = 2**24
_SLOW_SECONDS = 0.05  # A first call that takes this long is not mostly the library's setup.

_known: dict[str, float] = {}
_describe_host = functools.cache(targets.describe_host)


def attach(node: Node, whole: Node, sample: Node) -> Node:
    """`whole` is `node` at its bounds. `sample`, or a piece of it, is timed."""
    rates, seconds = calibration.host_rates(), time_call(sample)
    if rates is None or not seconds:
        return node
    seconds *= count_bytes(whole) / count_bytes(sample)
    rate = rates.scalar_ops
    if operators.is_product(node):
        rate = rates.attention_flops if attention.is_attention(node) else rates.convolution_flops
        rate = rates.half_flops if node.inputs[0].dtype in HALVES else rate
    moving = sum(map(span, (*whole.inputs, *whole.outputs))) / rates.bytes
    return replace(node, measured_flops=max(int((seconds - moving) * rate), 1))


def is_own_half_attention(node: Node) -> bool:
    """Whether the executor runs it in bf16 with its own kernel, which a trial call would miss."""
    if not attention.is_attention(node) or node.inputs[0].dtype is not torch.bfloat16:
        return False
    with trials.apart(_CPU):
        return extension.runtime().has_own_products()


def time_call(node: Node, loop: int = 0) -> float:
    """For static sizes. A large call is timed in a piece of one loop. Zero if that fails."""
    piece, share = at_sizes(node), 1.0
    if (rates := calibration.host_rates()) is None or count_bytes(piece) == 0:
        return 0
    if is_own_half_attention(node):  # Its products are faster than in fp32, and its softmax is not.
        in_float32 = int(operators.describe(piece).flops) / rates.attention_flops
        return in_float32 * (1 + 2 * min(rates.flops / rates.half_flops, 1)) / 3
    if loops := find_loops(piece):
        units = count_units(loops[loop])
        length = max(units * _PIECE_BYTES // count_bytes(piece), 2)
        if length < units:
            piece, share = narrow(piece, loops[loop], length), length / units
    if attention.is_attention(node) and node.inputs[0].dtype is torch.float32:
        share *= max(rates.attention_flops / rates.eager_attention_flops, 1)  # The runtime's own.
    return _find_seconds(piece) / share if count_bytes(piece) <= 4 * _PIECE_BYTES else 0


def time_unfolded(gradient: Node, bounds: Sequence[int]) -> int:
    """The arithmetic that takes as long as the gradient of a convolution's weights does as a
    product, with a kernel's time to write the unfolded input first. Zero if that is not known.
    """
    rates = calibration.host_rates()
    if rates is None or gradient.argument("groups") != 1:
        return 0
    tangent, weight = map(at_sizes(gradient, bounds).argument, ("grad_output", "weight"))
    channels, columns = tangent.sizes[1], weight.numel // weight.sizes[0]
    left = Tensor.dense(weight.dtype, (channels, tangent.numel // channels), [0, 1])
    right, result = (Tensor.dense(weight.dtype, (n, columns)) for n in left.sizes[::-1])
    library = time_call(Node(torch.ops.aten.mm.default, (left, right), [result]), loop=-1)
    own = library * min(rates.eager_flops / rates.flops, 1) + int(right.nbytes) / rates.bytes
    return int(own * rates.flops) if library else 0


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
    with contextlib.suppress(*trials.REFUSALS), trials.apart(_CPU):
        args = make_arguments(node, _CPU, 0)
        while len(times) < 3 and sum(times) < _SLOW_SECONDS:
            start = time.thread_time()
            trials.call(node.op, args)
            times.append(time.thread_time() - start)
    return min(times, default=0)
