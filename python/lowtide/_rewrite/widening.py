"""Runs a convolution or attention of halves in fp32, where that is faster or leaner on the host.

A processor without arithmetic for a half type emulates it at a quarter of the speed or less. The
casts around the call change no operand, and round each result once. The compiler streams them, so
the wide tensors exist only a tile at a time.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from lowtide._ir.dtypes import HALVES
from lowtide._ir.graph import Graph, Node, Tensor
from lowtide._ir.sizes import by_growth
from lowtide._ops import attention, operators, timings, workspaces
from lowtide._ops.stand_ins import at_sizes, count_bytes
from lowtide._torch import tree_map

aten = torch.ops.aten

_CONVOLUTIONS = (aten.convolution.default, aten.convolution_backward.default)
_LEAST_FLOPS = 2**22
_LEAST_GAIN = 1.5  # The casts take time too.
_MOST_LOSS = 2  # Of time, in a call that is widened to save memory.


def convert(graph: Graph, symbols: Sequence[int]) -> Graph:
    forward, backward = (
        [part for node in phase for part in _convert(node, symbols)]
        for phase in (graph.forward, graph.backward)
    )
    return replace(graph, forward=forward, backward=backward)


def _convert(node: Node, symbols: Sequence[int]) -> list[Node]:
    is_kind = node.op in _CONVOLUTIONS or attention.is_attention(node)
    if not is_kind or node.on_gpu or node.inputs[0].dtype not in HALVES or not node.outputs:
        return [node]
    narrow = at_sizes(node, symbols)
    if operators.describe(narrow).flops < _LEAST_FLOPS:
        return [node]
    before, wide, after = _widen(node)
    sized = at_sizes(wide, symbols)
    narrow_seconds = timings.time_call(narrow)
    wide_seconds = narrow_seconds and timings.time_call(sized)
    is_faster = _LEAST_GAIN * wide_seconds < narrow_seconds
    is_close = wide_seconds < _MOST_LOSS * narrow_seconds
    is_better = wide_seconds and (is_faster or (is_close and _is_wasteful(narrow, sized)))
    return [*before, wide, *after] if is_better else [node]


def _is_wasteful(narrow: Node, wide: Node) -> bool:
    """Whether the library pads halves so far that the call in fp32 holds much less."""
    room = 2 * count_bytes(wide)
    taken = workspaces.count_on_host(narrow)
    return taken > room and taken > room + 2 * workspaces.count_on_host(wide)


def _in_float32(tensor: Tensor) -> Tensor:
    """A library tells a layout by its strides, even by those of dimensions of size 1."""
    steps = list(map(by_growth, tensor.strides))
    order = sorted(range(tensor.rank), key=lambda dim: (steps[dim], tensor.sizes[dim] != 1))
    return Tensor.dense(torch.float32, tensor.sizes, order)


def _widen(node: Node) -> tuple[list[Node], Node, list[Node]]:
    """The casts before the call, the call in fp32, and the casts after it."""
    before: list[Node] = []

    def cast(source: Tensor, result: Tensor) -> Node:
        args = (source, result.dtype, None, None, None, False, None)
        return Node(aten._to_copy.default, args, [result], node.origin)

    def widen(value: Any) -> Any:
        if not isinstance(value, Tensor) or value.dtype not in HALVES:
            return value
        # A broadcast mask stays one.
        sizes = tuple(
            n if step != 0 else 1 for n, step in zip(value.sizes, value.strides, strict=True)
        )
        source = value.view(sizes, value.strides)
        wide = _in_float32(source)
        before.append(cast(source, wide))
        kept = zip(wide.strides, sizes, value.sizes, strict=True)
        return wide.view(value.sizes, tuple(step if m == n else 0 for step, m, n in kept))

    results = [_in_float32(r) if r and r.dtype in HALVES else r for r in node.results]
    pairs = zip(results, node.results, strict=True)
    after = [cast(wide, result) for wide, result in pairs if wide and result and wide is not result]
    return before, replace(node, args=tree_map(widen, node.args), results=results), after
