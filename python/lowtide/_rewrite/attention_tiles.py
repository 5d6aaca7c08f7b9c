"""Gives a GPU's fused attention the operators that can run in pieces."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch

from lowtide._ir.graph import Graph, Node, Tensor
from lowtide._ir.sizes import normal
from lowtide._ops import attention, seeded_attention, tiled_attention
from lowtide._ops.forms import WHOLE, Forms
from lowtide._rewrite.tangents import without_dead_nodes
from lowtide._torch import OpOverload, schema

_KERNELS = {
    getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}_attention"): kernel
    for kernel in tiled_attention.KERNELS
}

# With no more keys, attention is a small part of a layer's time.
_FEW_KEYS = 512


def convert(graph: Graph, forms: Forms, keeps_masks: bool) -> Graph:
    """If it `keeps_masks`, attention with dropout stays the call that eager makes."""
    forwards = [node for node in graph.forward if node.op.overloadpacket in _KERNELS]
    if not forwards:
        return graph
    readers: dict[Tensor, set[Node]] = defaultdict(set)
    for node in (*graph.forward, *graph.backward):
        for tensor in node.inputs:
            readers[tensor.storage].add(node)
    escaping = graph.escaping
    makers = {result: node for node in graph.forward for result in node.outputs}
    changes: dict[Node, list[Node]] = {}
    for forward in forwards:
        state = set(filter(None, forward.results[1:]))
        backwards = set().union(*(readers[tensor] for tensor in state))
        is_private = all(attention.mirrors(node, forward) for node in backwards)
        if is_private and not (state & escaping or (keeps_masks and forward.argument("dropout_p"))):
            changes |= _convert(forward, backwards, makers, forms)
    forward_nodes, backward_nodes = (
        [part for node in phase for part in changes.get(node, [node])]
        for phase in (graph.forward, graph.backward)
    )
    return without_dead_nodes(replace(graph, forward=forward_nodes, backward=backward_nodes))


def _convert(
    forward: Node, backwards: set[Node], makers: dict[Tensor, Node], forms: Forms
) -> dict[Node, list[Node]]:
    kernel, query = _KERNELS[forward.op.overloadpacket], forward.argument("query")
    mask = find_unpadded(forward.argument("attn_bias"), makers) if kernel == "efficient" else None
    given: dict[str, Any] = {"aligns_bias": False}
    if mask is not None:
        given = {"attn_bias": mask, "aligns_bias": True}
    family: Any = tiled_attention
    draws, of_backward = [], {}
    if forward.argument("dropout_p"):
        if kernel == "cudnn" and _suits_efficient(forward, backwards):
            kernel, given = "efficient", {"aligns_bias": True}
        if kernel not in seeded_attention.KERNELS or not forms.can_seed(kernel, query.dtype):
            return {}
        each = seeded_attention.count_draws(kernel, query.sizes, forward.argument("key").sizes)
        args = kernel, normal(query.sizes[0] * each), query.dtype, torch.device("cuda")
        states: list[Any] = [Tensor.dense(torch.int64, (size,)) for size in (3, 2)]
        family, given["state"], of_backward["state"] = seeded_attention, *states
        draws = [replace(forward, op=seeded_attention.DRAW, args=args, results=states)]
    statistics = Tensor.dense(torch.float32, query.sizes[:3])
    results = [forward.results[0], statistics]
    recast = {forward: [*draws, _recast(forward, family.FORWARDS[kernel].default, results, given)]}
    for node in backwards:
        saved = given | of_backward | {"grad_out": node.args[0], "logsumexp": statistics}
        recast[node] = [_recast(node, family.BACKWARDS[kernel].default, node.results[:3], saved)]
    return {} if any(WHOLE in forms.find_faulty(nodes[-1]) for nodes in recast.values()) else recast


def _suits_efficient(forward: Node, backwards: set[Node]) -> bool:
    """cuDNN does not say how it draws its masks, so its dropout can neither be cut nor repeated."""
    query, key, _ = map(forward.argument, attention.OPERANDS)
    made = [forward.outputs[0], *(result for node in backwards for result in node.outputs)]
    return (
        query.sizes[1] == key.sizes[1]
        and isinstance(key.sizes[2], int)
        and key.sizes[2] <= _FEW_KEYS
        and all(map(attention.lies_by_token, made))
    )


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
