"""Puts simpler operators in the place of one, whatever its sizes are."""

from dataclasses import replace
from typing import Any

import torch

from lowtide._ir.graph import Graph, Node, Tensor
from lowtide._rewrite.tangents import without_dead_nodes
from lowtide._torch import OpOverload

aten = torch.ops.aten


def expand(graph: Graph) -> Graph:
    forward, backward = (
        [part for node in nodes for part in node.parts or _select_slices(node) or [node]]
        for nodes in (graph.forward, graph.backward)
    )
    return without_dead_nodes(replace(graph, forward=forward, backward=backward))


def _select_slices(node: Node) -> list[Node]:
    """On a CPU, `x[rows]` works out an address for every element. `index_select` copies whole
    slices in a fraction of that time, and `index_add` is its backward.
    """
    adds = node.op is aten.index_put.default and node.args[3]
    if not (adds or node.op is aten.index.Tensor) or node.on_gpu or node.touches_host:
        return []
    source, given = node.args[0], [(d, t) for d, t in enumerate(node.args[1]) if t is not None]
    if len(given) != 1 or any(tensor.numel == 0 for tensor in node.inputs):
        return []
    (dim, index), result, parts = given[0], node.outputs[0], list[Node]()
    before, after = source.sizes[:dim], source.sizes[dim + 1 :]
    values = node.args[2] if adds else result
    is_whole = (values.dtype, values.sizes) == (source.dtype, (*before, *index.sizes, *after))
    if not (after and is_whole and index.dtype is torch.int64 and source.dtype.is_floating_point):
        return []

    def add(op: OpOverload, args: tuple[Any, ...], made: Tensor) -> Tensor:
        parts.append(replace(node, op=op, args=args, results=[made]))
        return made

    # A negative index counts from the end.
    is_negative = add(aten.lt.Scalar, (index, 0), Tensor.dense(torch.bool, index.sizes))
    like = Tensor.dense(torch.int64, index.sizes)
    shifted = add(aten.add.Scalar, (index, source.sizes[dim], 1), replace(like))
    flat = add(aten.where.self, (is_negative, shifted, index), like).reshape((index.numel,))
    slices = (*before, index.numel, *after)
    args: tuple[Any, ...] = source, dim, flat
    if adds and not values.is_contiguous:
        values = add(aten.clone.default, (values, None), Tensor.dense(values.dtype, values.sizes))
    args += (values.reshape(slices), 1) if adds else ()
    op = aten.index_add.default if adds else aten.index_select.default
    made = Tensor.dense(source.dtype, source.sizes if adds else slices)
    if made.sizes == result.sizes and result.is_contiguous:
        add(op, args, result)
    else:
        add(aten.clone.default, (add(op, args, made).reshape(result.sizes), None), result)
    return parts
