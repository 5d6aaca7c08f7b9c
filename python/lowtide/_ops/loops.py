"""The loops along which a library call may run in pieces.

A loop maps tensors to the dimension that it cuts in each. An operand that it leaves out is shared
by all the pieces, and a result that it leaves out is their sum, or a scatter's last piece's.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from lowtide._ir.graph import Node, Tensor
from lowtide._ops import (
    attention,
    groups,
    indexed,
    recurrence_costs,
    recurrences,
    seeded_attention,
    tiled_attention,
    window_pieces,
)
from lowtide._ops.convolution import unfolds_one_sample
from lowtide._ops.indexed import Draft
from lowtide._ops.samples import loop_holds
from lowtide._torch import tree_map

aten = torch.ops.aten

Loop = dict[Tensor, int]


def _find_drafter(node: Node) -> Callable[[Node], list[Draft]]:
    is_pointwise = torch.Tag.pointwise in node.op.tags and node.op.namespace == "aten"
    return _pointwise if is_pointwise else _DRAFTS.get(node.op, _across_dim)


def are_stated(node: Node) -> bool:
    """Whether this file knows the call's loops, and need not guess them."""
    return _find_drafter(node) is not _across_dim


def find_loops(node: Node) -> list[Loop]:
    describe = _find_drafter(node)
    if node.touches_host or not node.outputs:
        return []
    has_groups = describe in (_attention, recurrence_costs.draft_loops)
    loops = [loop for draft in describe(node) if (loop := _check(draft, has_groups))]
    return [loop for loop in loops if describe is not _across_dim or loop_holds(node, loop)]


def find_index_loops(node: Node) -> list[Loop]:
    """The loops over the indices of a gather or a scatter."""
    drafts = indexed.draft_loops(node) if node.outputs and not node.touches_host else []
    return [loop for draft in drafts if (loop := _check(draft, False))]


def find_piece_loop(node: Node) -> Loop:
    """The loop whose pieces must know where they lie, or an empty one.

    It is over the queries of causal attention, the samples of attention with dropout, or the rows
    of a grouped product.
    """
    if node.op in groups.OPERATORS:
        return _check(groups.draft_rows(node), False)
    if seeded_attention.has_piece(node):
        return _check(_attention(node)[0], False)
    return (
        _check(_attention(node, may_be_causal=True)[2], False) if attention.has_piece(node) else {}
    )


def describe_piece(node: Node) -> attention.Piece:
    return (groups if node.op in groups.OPERATORS else attention).describe_piece(node)  # type: ignore[no-any-return]


def narrowed(node: Node, loop: Loop) -> Node:
    """`node` with nothing left of `loop`, to tell what it costs regardless."""

    def narrow(value: Any) -> Any:
        is_cut = isinstance(value, Tensor) and value in loop
        return value.narrow(loop[value], 0, 0) if is_cut else value

    return replace(node, args=tree_map(narrow, node.args), results=tree_map(narrow, node.results))


def _check(draft: Draft, has_groups: bool) -> Loop:
    """One tensor in two roles must be cut alike in both, and all the cuts must be of one size.

    With `has_groups`, one size may be a multiple of the other.
    """
    roles: dict[Tensor, int | None] = {}
    for tensor, dim in draft:
        if isinstance(tensor, Tensor) and roles.setdefault(tensor, dim) != dim:
            return {}
    loop = {tensor: dim for tensor, dim in roles.items() if dim is not None}
    sizes = {tensor.sizes[dim] for tensor, dim in loop.items()}
    if has_groups and len(sizes) == 2 and all(isinstance(size, int) for size in sizes):
        return loop if min(sizes) > 1 and max(sizes) % min(sizes) == 0 else {}
    return loop if len(sizes) == 1 and sizes != {1} else {}


def _broadcast(tensor: Any, result: Tensor, dim: int) -> tuple[Any, int | None]:
    """The dimension of `tensor` that broadcasts to `dim` of `result`."""
    own = dim - result.rank + tensor.rank if isinstance(tensor, Tensor) else -1
    return tensor, own if own >= 0 and tensor.sizes[own] != 1 else None


def _pointwise(node: Node) -> list[Draft]:
    result = node.outputs[0]
    return [
        [_broadcast(tensor, result, dim) for tensor in (*node.inputs, *node.outputs)]
        for dim in range(result.rank)
        if result.sizes[dim] != 1
    ]


def _across_dim(node: Node) -> list[Draft]:
    """An operator that works along a `dim` mostly treats the other dimensions apart.

    That takes in sorts, scans, reductions, gathers and scatters. It is only a guess, which a trial
    must confirm: `renorm`, for one, works across its `dim`.
    """
    named = node.argument("dims") if node.argument("dim") is None else node.argument("dim")
    dims = named if isinstance(named, list) else [named]
    is_plain = node.op.namespace == "aten" and node.inputs and node.inputs[0].rank > 1
    if not is_plain or not dims or not all(isinstance(dim, int) for dim in dims):
        return []
    rank = node.inputs[0].rank
    used = {dim % rank for dim in dims}

    def place(tensor: Tensor, dim: int) -> int | None:
        if tensor in node.outputs and tensor.rank == rank - len(used):
            return dim - sum(other < dim for other in used)
        return dim if tensor.rank == rank else None

    tensors = (*node.inputs, *node.outputs)
    return [[(t, place(t, dim)) for t in tensors] for dim in range(rank) if dim not in used]


def _product(node: Node) -> list[Draft]:
    has_bias = node.op in (aten.addmm.default, aten.baddbmm.default)
    bias, left, right = node.args[:3] if has_bias else (None, *node.args[:2])
    result = node.outputs[0]
    rows, columns = result.rank - 2, result.rank - 1
    drafts: list[Draft] = [
        [
            (left, None if dim == columns else dim),
            (right, None if dim == rows else dim),
            (result, dim),
            _broadcast(bias, result, dim),
        ]
        for dim in range(result.rank)
    ]
    # Each piece of the inner loop would add the bias again.
    return drafts if has_bias else [*drafts, [(left, columns), (right, rows)]]


def _convolution(node: Node) -> list[Draft]:
    source, weight, bias = node.args[:3]
    result = node.outputs[0]
    samples: Draft = [(source, 0), (weight, None), (result, 0)]
    channels: Draft = [(source, None), (weight, 0), (bias, 0), (result, 1)]
    return [samples] * (not unfolds_one_sample(node)) + [channels] * _is_plain(node)


def _convolution_backward(node: Node) -> list[Draft]:
    (tangent, source, weight), (of_source, of_weight, of_bias) = node.args[:3], node.results
    samples: Draft = [(tangent, 0), (source, 0), (weight, None), (of_source, 0)]
    channels: Draft = [(tangent, 1), (source, None), (weight, 0), (of_weight, 0)]
    # The size of the bias is an argument, which would not follow the pieces.
    has_channels = _is_plain(node) and of_bias is None
    return [samples] * (not unfolds_one_sample(node)) + [channels] * has_channels


def _is_plain(convolution: Node) -> bool:
    return not convolution.argument("transposed") and convolution.argument("groups") == 1


def _pool(node: Node) -> list[Draft]:
    tensors = (*node.inputs, *node.outputs)
    return [
        [(tensor, dim) for tensor in tensors]
        for dim in range(tensors[0].rank - window_pieces.AXES[node.op])
    ]


def _attention(node: Node, may_be_causal: bool = False) -> list[Draft]:
    """Samples, groups of heads that share their keys, and queries.

    A piece of the queries is given all the keys, and adds to their gradients. A causal one must be
    told where it lies, so it needs another operator.
    """
    query, key, value = map(node.argument, attention.OPERANDS)
    mask, is_backward = attention.find_mask(node)[1], node.op.overloadpacket in attention.BACKWARDS
    has_queries = may_be_causal or not (node.argument("is_causal") or node.hides_later_keys)
    of_queries = [query, *node.results]
    of_keys = [key, value]
    if is_backward:
        saved = map(node.argument, ("out", "logsumexp"))
        of_queries = [query, node.args[0], *saved, node.results[0]]
        of_keys += node.results[1:]
    return [
        [
            *((tensor, dim) for tensor in of_queries),
            *((tensor, None if dim == 2 else dim) for tensor in of_keys),
            _broadcast(mask, query, dim),
        ]
        for dim in range(3 if has_queries else 2)
    ]


def _embedding(node: Node) -> list[Draft]:
    weight, indices = node.args[:2]
    return [[(weight, None), (indices, d), (node.outputs[0], d)] for d in range(indices.rank)]


def _concatenation(node: Node) -> list[Draft]:
    result = node.outputs[0]
    if any(tensor.rank != result.rank for tensor in node.inputs):
        return []
    others = [dim for dim in range(result.rank) if dim != node.args[1] % result.rank]
    return [[(tensor, dim) for tensor in (*node.inputs, result)] for dim in others]


_DRAFTS: dict[Any, Callable[[Node], list[Draft]]] = {
    aten.mm.default: _product,
    aten.addmm.default: _product,
    aten.bmm.default: _product,
    aten.baddbmm.default: _product,
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _convolution_backward,
    # The backward of an upsampling has the batch among its arguments.
    **{op: _pool for op in window_pieces.AXES if not window_pieces.takes_sizes(op)},
    aten._scaled_dot_product_flash_attention_for_cpu.default: _attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: _attention,
    **{op.default: _attention for op in tiled_attention.FORWARDS.values()},
    **{op.default: _attention for op in tiled_attention.BACKWARDS.values()},
    **dict.fromkeys(recurrences.OPERATORS, recurrence_costs.draft_loops),
    aten.embedding.default: _embedding,
    aten.cat.default: _concatenation,
}
