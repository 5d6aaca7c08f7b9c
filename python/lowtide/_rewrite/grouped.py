"""Gives the products of a mixture of experts Lowtide's operators, which can run in pieces."""

from dataclasses import replace

import torch

from lowtide._ir.graph import Graph, Node, Tensor
from lowtide._ops.grouped_products import OUTER, PRODUCT
from lowtide._rewrite.storages import substitute
from lowtide._torch import OpOverload

aten = torch.ops.aten

# While it is traced, transformers calls these for all but bf16. They are loops over the groups.
_FALLBACK = "transformers::grouped_mm_fallback"

_Call = tuple[OpOverload, tuple[Tensor, Tensor, Tensor], Tensor]


def convert(graph: Graph) -> Graph:
    swapped: dict[Tensor, Tensor] = {}

    def make(node: Node, call: _Call) -> Node:
        op, (first, second, ends), result = call
        if op is OUTER and not result.is_contiguous:
            swapped[result] = Tensor.dense(result.dtype, result.transposed().sizes)
            first, second, result = second, first, swapped[result]
        return replace(node, op=op, args=(first, second, ends), results=[result], parts=())

    def expand(node: Node) -> list[Node]:
        calls = _list_calls(node)
        return [make(node, c) for c in calls] if calls and all(map(_can_make, calls)) else [node]

    forward, backward = (
        [part for node in nodes for part in expand(node)]
        for nodes in (graph.forward, graph.backward)
    )
    graph = replace(graph, forward=forward, backward=backward)
    return substitute(graph, swapped) if swapped else graph


def _list_calls(node: Node) -> list[_Call]:
    if node.op.name() == f"{_FALLBACK}_backward":
        (rows, stack, ends, tangent), (of_rows, of_stack) = node.args, node.outputs
        return [
            (PRODUCT, (tangent, stack.transposed(), ends), of_rows),
            (OUTER, (rows, tangent, ends), of_stack),
        ]
    if node.op is not aten._grouped_mm.default and node.op.name() != _FALLBACK:
        return []
    (first, second, ends), result = node.args[:3], node.outputs[0]
    if (first.rank, second.rank) == (2, 3):
        return [(PRODUCT, (first, second, ends), result)]
    if (first.rank, second.rank) == (2, 2):
        return [(OUTER, (first.transposed(), second, ends), result)]
    return []


def _can_make(call: _Call) -> bool:
    """The library pads the rows of a result whose width it does not like."""
    op, args, result = call
    is_dense = result.is_contiguous or (op is OUTER and result.transposed().is_contiguous)
    return is_dense and all(t.numel != 0 and not t.storage.on_host for t in (*args, result))
