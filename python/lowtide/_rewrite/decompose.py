"""Puts simpler operators in the place of one, whatever its sizes are."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from lowtide._ir.graph import Graph, Node, Tensor
from lowtide._ir.sizes import Size, product
from lowtide._ops import indexed
from lowtide._rewrite.tangents import without_dead_nodes
from lowtide._torch import OpOverload

aten = torch.ops.aten


def expand(graph: Graph) -> Graph:
    forward, backward = (
        [part for node in nodes for part in node.parts or _select_slices(node) or [node]]
        for nodes in (graph.forward, graph.backward)
    )
    return without_dead_nodes(replace(graph, forward=forward, backward=backward))


class _Parts(list[Node]):
    """The nodes that take the place of `node`."""

    def __init__(self, node: Node) -> None:
        self._node = node

    def add(self, op: OpOverload, args: tuple[Any, ...], made: Tensor) -> Tensor:
        self.append(replace(self._node, op=op, args=args, results=[made]))
        return made

    def make(self, op: OpOverload, *args: Any, like: Tensor, is_mask: bool = False) -> Tensor:
        return self.add(op, args, Tensor.dense(torch.bool if is_mask else like.dtype, like.sizes))

    def as_contiguous(self, tensor: Tensor) -> Tensor:
        if tensor.is_contiguous:
            return tensor
        return self.make(aten.clone.default, tensor, None, like=tensor)

    def count_from_start(self, index: Tensor, size: Size) -> Tensor:
        is_negative = self.make(aten.lt.Scalar, index, 0, like=index, is_mask=True)
        shifted = self.make(aten.add.Scalar, index, size, 1, like=index)
        return self.make(aten.where.self, is_negative, shifted, index, like=index)

    def join(self, indices: list[Tensor], sizes: Sequence[Size], block: Tensor) -> Tensor:
        """One index into all those dimensions, which is out of range if any of them is."""
        joined, *others = map(self.count_from_start, indices, sizes)
        if others:  # Or the product could overflow, and come back into range.
            joined = self.make(aten.clamp.default, joined, -1, sizes[0], like=joined)
        for index, size in zip(others, sizes[1:], strict=True):
            start = self.make(aten.mul.Scalar, joined, size, like=joined)
            joined = self.make(aten.add.Tensor, start, index, 1, like=block)
            for test, limit in (aten.lt.Scalar, 0), (aten.ge.Scalar, size):
                is_outside = self.make(test, index, limit, like=index, is_mask=True)
                joined = self.make(aten.masked_fill.Scalar, joined, is_outside, -1, like=block)
        return joined


def _select_slices(node: Node) -> list[Node]:
    """On a CPU, `x[rows]` works out an address for every element. `index_select` copies whole
    slices in a fraction of that time, and `index_add` is the backward of `x[rows, columns]` too.
    """
    adds = node.op is aten.index_put.default and node.args[3]
    if not (adds or node.op is aten.index.Tensor) or node.on_gpu or node.touches_host:
        return []
    source, places = node.args[0], indexed.find_places(node)
    if not places or any(tensor.numel == 0 for tensor in node.inputs):
        return []
    result, dim, end = node.outputs[0], places.first, places.first + len(places.indices)
    before, after = source.sizes[:dim], source.sizes[end:]
    values = node.args[2] if adds else result
    block = Tensor.dense(torch.int64, tuple(_broadcast(places.indices)))
    is_whole = (values.dtype, values.sizes) == (source.dtype, (*before, *block.sizes, *after))
    if not (after and is_whole and source.dtype.is_floating_point and (adds or end == dim + 1)):
        return []
    parts, slices = _Parts(node), (*before, block.numel, *after)
    flat = parts.join(places.indices, source.sizes[dim:end], block).reshape((block.numel,))
    if end > dim + 1:
        rows = product(source.sizes[dim:end])
        source = parts.as_contiguous(source).reshape((*before, rows, *after))
    args: tuple[Any, ...] = source, dim, flat
    args += (parts.as_contiguous(values).reshape(slices), 1) if adds else ()
    op = aten.index_add.default if adds else aten.index_select.default
    made = Tensor.dense(source.dtype, source.sizes if adds else slices)
    if made.sizes == result.sizes and result.is_contiguous:
        parts.add(op, args, result)
    else:
        parts.add(
            aten.clone.default, (parts.add(op, args, made).reshape(result.sizes), None), result
        )
    return parts


def _broadcast(tensors: list[Tensor]) -> list[Size]:
    backwards = itertools.zip_longest(*(tensor.sizes[::-1] for tensor in tensors), fillvalue=1)
    return [next((size for size in sizes if size != 1), 1) for sizes in backwards][::-1]
