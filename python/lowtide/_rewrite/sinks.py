"""Picks one of the two ways in which attention with sinks was traced.

Fused attention also gives the logarithm of each row's sum. A sink adds to that sum, so it only
scales the row's result, by sigmoid(logarithm - sink). The kernel's own backward then gives the
right gradients, if it is handed the scaled result and the logarithm with the sink in it.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from lowtide._ir.graph import Graph, Node, Tensor, is_same
from lowtide._ops import attention, tiled_attention
from lowtide._ops.sinks import EITHER, GRADIENT, SINKS
from lowtide._rewrite.tangents import without_dead_nodes
from lowtide._torch import OpOverload

aten = torch.ops.aten

# These give one logarithm for each query, and take it back in the same layout.
_KERNELS = {aten._scaled_dot_product_flash_attention_for_cpu, *tiled_attention.FORWARDS.values()}


class _Folded(NamedTuple):
    """One call's values, with the sinks in them."""

    result: Tensor
    logarithm: Tensor
    excess: Tensor  # Of the logarithm without the sink, over the sink.


def has_two_ways(graph: Graph) -> bool:
    return any(node.op is EITHER for node in graph.forward)


def choose(graph: Graph, *, is_fused: bool) -> Graph:
    def resolve(node: Node) -> Node:
        if node.op is not EITHER:
            return node
        return _copy(node, node.args[is_fused], node.outputs[0])

    forward, backward = (list(map(resolve, nodes)) for nodes in (graph.forward, graph.backward))
    return without_dead_nodes(replace(graph, forward=forward, backward=backward))


def fold(graph: Graph) -> Graph | None:
    """None if PyTorch had no fused kernel for one of the calls."""
    makers = {result: node for node in graph.forward for result in node.outputs}
    folded: dict[Tensor, _Folded] = {}
    forward, backward = _Nodes(), _Nodes()
    for node in graph.forward:
        if node.op is not SINKS:
            forward.append(node)
            continue
        maker = makers.get(node.args[0].storage)
        if not maker or maker.op.overloadpacket not in _KERNELS:
            return None
        if not is_same(node.args[0], maker.outputs[0]):
            return None
        folded[maker.outputs[0]] = forward.add_sinks(node, *maker.outputs)
    for node in graph.backward:
        is_backward = node.op.overloadpacket in attention.BACKWARDS
        if node.op is GRADIENT:
            backward.differentiate(node, folded[node.args[0].storage])
        elif is_backward and (own := folded.get(node.argument("out").storage)):
            changes = {"out": own.result, "logsumexp": own.logarithm}
            backward.append(replace(node, args=node.args_with(changes)))
        else:
            backward.append(node)
    return without_dead_nodes(replace(graph, forward=list(forward), backward=list(backward)))


def _copy(like: Node, source: Tensor, result: Tensor) -> Node:
    args = source, result.dtype, None, None, None, False, None
    return replace(like, op=aten._to_copy.default, args=args, results=[result], parts=())


class _Nodes(list[Node]):
    """One phase, as it is rewritten. What it adds is in fp32, or wider if the logarithms are."""

    def add_sinks(self, node: Node, attended: Tensor, logarithm: Tensor) -> _Folded:
        def emit(op: OpOverload, *args: Any) -> Tensor:
            return self._emit(node, op, args, replace(logarithm))

        sink = node.args[1].view(logarithm.sizes, node.args[1].strides[:3])
        self.append(_copy(node, sink, sink := replace(logarithm)))
        excess = emit(aten.sub.Tensor, logarithm, sink, 1)
        smaller = emit(aten.exp.default, emit(aten.neg.default, emit(aten.abs.default, excess)))
        larger = emit(aten.maximum.default, logarithm, sink)
        total = emit(aten.add.Tensor, larger, emit(aten.log1p.default, smaller), 1)
        share = emit(aten.sigmoid.default, excess).unsqueeze(3)
        wide = replace(attended, dtype=logarithm.dtype)
        self._emit(node, aten.mul.Tensor, (attended, share), wide)
        self.append(_copy(node, wide, result := replace(attended)))
        self.append(_copy(node, result, node.outputs[0]))
        return _Folded(result, total, excess)

    def differentiate(self, node: Node, folded: _Folded) -> None:
        def emit(op: OpOverload, *args: Any) -> Tensor:
            return self._emit(node, op, args, replace(folded.excess))

        wide = replace(folded.result, dtype=folded.excess.dtype)
        self.append(_copy(node, node.args[2], wide))
        products = self._emit(node, aten.mul.Tensor, (wide, folded.result), replace(wide))
        sums = emit(aten.sum.dim_IntList, products, [3], False, None)
        share = emit(aten.sigmoid.default, emit(aten.neg.default, folded.excess))
        gradient = emit(aten.neg.default, emit(aten.mul.Tensor, share, sums))
        self.append(_copy(node, gradient.unsqueeze(3), node.outputs[0]))

    def _emit(self, like: Node, op: OpOverload, args: tuple[Any, ...], result: Tensor) -> Tensor:
        self.append(replace(like, op=op, args=args, results=[result], parts=()))
        return result
