"""Splits a convolution's backward into a call for each result, since each has forms of its own."""

from dataclasses import replace

import torch

from lowtide._ir.graph import Node, Tensor
from lowtide._ir.sizes import as_traced, normal
from lowtide._ops import convolution
from lowtide._torch import tree_map

aten = torch.ops.aten

_NEUTRAL = {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0}
# A batch of this many is cut by samples and needs no strips, so a GPU keeps its one call.
_MANY_SAMPLES = 8


def split(node: Node) -> list[Node]:
    """The results of the parts may be views, each of a result of `node` that it defines."""
    node = _in_two_dimensions(node)
    if node.op is aten.convolution.default:
        return [node]
    tangent, *_, transposed, _, groups, wanted = node.args
    of_source, of_weight, of_bias = (
        r if w else None for r, w in zip(node.results, wanted, strict=True)
    )

    def call_for(*results: Tensor | None) -> list[Node]:
        args = (*node.args[:10], [result is not None for result in (*results, None)])
        return [replace(node, args=args, results=[*results, None])] if any(results) else []

    args = tangent, [0, *range(2, tangent.rank)], False, None
    parts = [Node(aten.sum.dim_IntList, args, [of_bias], node.origin)] if of_bias else []
    if node.on_gpu and of_weight and as_traced(tangent.sizes[0]) >= _MANY_SAMPLES:
        return parts + call_for(of_source, of_weight)
    rewritten = []
    is_worse = tangent.rank > 4 and convolution.would_unfold(node, tangent)
    if of_source and (transposed or groups == 1) and not is_worse:
        rewritten = (_as_plain if transposed else _as_transposed)(node, of_source)
    return parts + (rewritten or call_for(of_source, None)) + call_for(None, of_weight)


def _in_two_dimensions(node: Node) -> Node:
    """PyTorch makes the input of a 1-d convolution contiguous, so those get a second dimension."""
    axes = node.args[0].rank - 2

    def lift(value: object) -> object:
        return value.unsqueeze(2) if isinstance(value, Tensor) and value.rank == 3 else value

    def spell_out(name: str, neutral: int) -> list[int]:
        numbers = node.argument(name)
        return [neutral] * (axes == 1) + list(numbers) * (axes if len(numbers) == 1 else 1)

    args = node.args_with({name: spell_out(name, value) for name, value in _NEUTRAL.items()})
    return replace(node, args=tree_map(lift, args), results=tree_map(lift, node.results))


def _as_transposed(node: Node, result: Tensor) -> list[Node]:
    """The input's gradient as a transposed convolution, which does not ask for the input.

    So that need not be kept for a frozen weight, and may go before its gradient comes.
    """
    (tangent, _, weight), geometry = node.args[:3], node.args[4:7]
    sizes = result.sizes[2:], tangent.sizes[2:], weight.sizes[2:]
    unread = [
        normal(n + 2 * padding - (m - 1) * stride - dilation * (k - 1) - 1)
        for n, m, k, stride, padding, dilation in zip(*sizes, *geometry, strict=True)
    ]
    args = (tangent, weight, None, *geometry, True, unread, 1)
    call = replace(node, op=aten.convolution.default, args=args, results=[result])
    return [call] if all(isinstance(count, int) for count in unread) else []


def _as_plain(node: Node, result: Tensor) -> list[Node]:
    """The gradient of a transposed convolution's input, which likewise does not ask for it."""
    (tangent, _, weight), (*geometry, _, added, groups) = node.args[:3], node.args[4:10]
    args = (tangent, weight, None, *geometry, False, [0] * len(added), groups)
    fits = all(isinstance(n, int) and n < s for n, s in zip(added, geometry[0], strict=True))
    return [replace(node, op=aten.convolution.default, args=args, results=[result])] if fits else []
