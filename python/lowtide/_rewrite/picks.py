"""Turns indexing by tensors, and its backward, into operators that do one thing.

General indexing may read any element for any result. So it cannot run in tiles, and the host works
out an address for every element.

- In `x[torch.arange(n), columns]`, each result needs only its own row. It is a gather.
- `x[rows]` copies whole slices. On the host it is an `index_select`, at a fraction of the time.
"""

from dataclasses import replace
from typing import Any

import torch

from lowtide._ir.graph import Graph, Node, Tensor
from lowtide._ir.sizes import Size
from lowtide._rewrite.tangents import without_dead_nodes
from lowtide._torch import OpOverload

aten = torch.ops.aten


def convert(graph: Graph) -> Graph:
    nodes = (*graph.forward, *graph.backward)
    counts = {node.outputs[0] for node in nodes if node.op is aten.arange.default}
    changes = {node: parts for node in nodes if (parts := _convert(node, counts))}
    if not changes:
        return graph
    forward, backward = (
        [part for node in phase for part in changes.get(node, [node])]
        for phase in (graph.forward, graph.backward)
    )
    return without_dead_nodes(replace(graph, forward=forward, backward=backward))


class _Parts(list[Node]):
    """The nodes that take the place of one."""

    def __init__(self, whole: Node) -> None:
        self.whole = whole

    def add(self, op: OpOverload, args: tuple[Any, ...], result: Tensor) -> Tensor:
        self.append(replace(self.whole, op=op, args=args, results=[result], parts=None))
        return result

    def wrap(self, index: Tensor, size: Size) -> Tensor:
        """A negative index counts from the end. The result is contiguous."""
        flags, shifted, wrapped = (
            Tensor.dense(dtype, index.sizes) for dtype in (torch.bool, torch.int64, torch.int64)
        )
        self.add(aten.lt.Scalar, (index, 0), flags)
        self.add(aten.add.Scalar, (index, size, 1), shifted)
        return self.add(aten.where.self, (flags, shifted, index), wrapped)

    def finish(self, op: OpOverload, args: tuple[Any, ...], made: Tensor) -> None:
        """`made` is contiguous, and has the elements of the result."""
        result = self.whole.outputs[0]
        if made.sizes == result.sizes and result.is_contiguous:
            self.add(op, args, result)
        else:
            self.add(
                aten.clone.default, (self.add(op, args, made).reshape(result.sizes), None), result
            )


def _convert(node: Node, counts: set[Tensor]) -> list[Node]:
    adds = node.op is aten.index_put.default and node.args[3]
    if not (adds or node.op is aten.index.Tensor) or node.touches_host:
        return []
    source, indices = node.args[:2]
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if any(index.dtype is not torch.int64 for index in given.values()):
        return []
    if source.rank == len(given) == 2 and indices[0] in counts:
        return _pick_columns(node, source, indices)
    if len(given) == 1 and not node.on_gpu and all(t.numel != 0 for t in node.inputs):
        return _pick_slices(node, source, *given.popitem())
    return []


def _pick_columns(node: Node, matrix: Tensor, indices: list[Tensor]) -> list[Node]:
    if any(tensor.sizes != matrix.sizes[:1] for tensor in (*indices, *node.args[2:3])):
        return []
    parts = _Parts(node)
    index = parts.wrap(indices[1], matrix.sizes[1]).unsqueeze(1)
    if node.op is aten.index.Tensor:
        picked = Tensor.dense(matrix.dtype, index.sizes)
        parts.finish(aten.gather.default, (matrix, 1, index, False), picked)
    else:
        args = (matrix, 1, index, node.args[2].unsqueeze(1))
        parts.add(aten.scatter_add.default, args, *node.outputs)
    return parts


def _pick_slices(node: Node, source: Tensor, dim: int, index: Tensor) -> list[Node]:
    before, after = source.sizes[:dim], source.sizes[dim + 1 :]
    if not after or not source.dtype.is_floating_point:
        return []
    parts = _Parts(node)
    flat = parts.wrap(index, source.sizes[dim]).reshape((index.numel,))
    slices = Tensor.dense(source.dtype, (*before, index.numel, *after))
    if node.op is aten.index.Tensor:
        parts.finish(aten.index_select.default, (source, dim, flat), slices)
        return parts
    values = node.args[2]
    if values.sizes != (*before, *index.sizes, *after) or values.dtype is not source.dtype:
        return []
    if not values.is_contiguous:
        values = parts.add(
            aten.clone.default, (values, None), Tensor.dense(values.dtype, values.sizes)
        )
    args = (source, dim, flat, values.reshape(slices.sizes), 1)
    parts.finish(aten.index_add.default, args, Tensor.dense(source.dtype, source.sizes))
    return parts
