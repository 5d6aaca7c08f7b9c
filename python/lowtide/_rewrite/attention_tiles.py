"""Gives a GPU's fused attention the operators that can run in pieces, where it has no dropout."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch

from lowtide._ir.graph import Graph, Node, Tensor
from lowtide._ops import attention, tiled_attention
from lowtide._ops.forms import WHOLE, Forms
from lowtide._rewrite.tangents import without_dead_nodes
from lowtide._torch import OpOverload, schema

_KERNELS = {
    getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}_attention"): kernel
    for kernel in tiled_attention.KERNELS
}


def convert(graph: Graph, forms: Forms) -> Graph:
    forwards = [node for node in graph.forward if node.op.overloadpacket in _KERNELS]
    if not forwards:
        return graph
    readers: dict[Tensor, set[Node]] = defaultdict(set)
    for node in (*graph.forward, *graph.backward):
        for tensor in node.inputs:
            readers[tensor.storage].add(node)
    escaping = graph.escaping
    makers = {result: node for node in graph.forward for result in node.outputs}
    changes: dict[Node, Node] = {}
    for forward in forwards:
        state = set(filter(None, forward.results[1:]))
        backwards = set().union(*(readers[tensor] for tensor in state))
        is_private = all(attention.mirrors(node, forward) for node in backwards)
        if forward.argument("dropout_p") or state & escaping or not is_private:
            continue
        kernel, query = _KERNELS[forward.op.overloadpacket], forward.argument("query")
        statistics = Tensor.dense(torch.float32, query.sizes[:3])
        mask = (
            find_unpadded(forward.argument("attn_bias"), makers) if kernel == "efficient" else None
        )
        given: dict[str, Any] = {"aligns_bias": False}
        if mask is not None:
            given = {"attn_bias": mask, "aligns_bias": True}
        op = tiled_attention.FORWARDS[kernel].default
        recast = {forward: _recast(forward, op, [forward.results[0], statistics], given)}
        for node in backwards:
            op = tiled_attention.BACKWARDS[kernel].default
            saved = {"grad_out": node.args[0], "logsumexp": statistics}
            recast[node] = _recast(node, op, node.results[:3], given | saved)
        if not any(WHOLE in forms.find_faulty(node) for node in recast.values()):
            changes |= recast
    forward_nodes, backward_nodes = (
        [changes.get(node, node) for node in phase] for phase in (graph.forward, graph.backward)
    )
    return without_dead_nodes(replace(graph, forward=forward_nodes, backward=backward_nodes))


def find_unpadded(mask: Tensor | None, makers: dict[Tensor, Node]) -> Tensor | None:
    """PyTorch aligns a mask's rows by padding them and slicing the padding off again.

    That keeps the whole mask in memory. This returns it as it was before, if it was padded.
    """
    maker = makers.get(mask.storage) if mask else None
    if mask is None or maker is None or maker.op is not torch.ops.aten.constant_pad_nd.default:
        return None
    (source, widths), padded = maker.args[:2], mask.storage
    if len(widths) != 2 or widths[0] != 0 or source.rank != mask.rank or mask.offset != 0:
        return None
    dims = list(zip(mask.sizes, mask.strides, source.sizes, padded.strides, strict=True))
    is_view = all(n == 1 or step == 0 or (n, step) == (own, its) for n, step, own, its in dims)
    strides = tuple(
        0 if step == 0 else own for step, own in zip(mask.strides, source.strides, strict=True)
    )
    return source.view(mask.sizes, strides) if is_view else None


def _recast(
    node: Node, op: OpOverload, results: list[Tensor | None], given: dict[str, Any]
) -> Node:
    args = tuple(given.get(f.name, node.argument(f.name)) for f in schema(op).arguments)
    return replace(node, op=op, args=args, results=results)
