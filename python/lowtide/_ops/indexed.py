"""Calls that read or change the places that an operand names: gathers and scatters.

Both can run in pieces of their indices. A gather's pieces each read all of its source. A scatter's
each go on from what the piece before has left, in the order that a CPU takes its indices anyway.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from lowtide._ir.graph import Node, Tensor
from lowtide._torch import OpOverload

aten = torch.ops.aten

Draft = list[tuple[Any, int | None]]
"""An unchecked loop. A tensor may be None, and one with None for its dimension is whole."""

_BY_VECTOR = {aten.index_add.default, aten.index_reduce.default}
_BY_ELEMENT = {
    aten.scatter.src,
    aten.scatter.value,
    aten.scatter_add.default,
    aten.scatter_reduce.two,
}
SCATTERS = {*_BY_VECTOR, *_BY_ELEMENT, aten.index_put.default}


class Places(NamedTuple):
    """Those that a call reads or adds at, as `#tide.indexed` has them."""

    role: str
    indices: list[Tensor]
    first: int  # The dimension that the first of them indexes.


def find_places(node: Node) -> Places | None:
    op, args = node.op, node.args
    if op is aten.index.Tensor or (op is aten.index_put.default and args[3]):
        first = next((dim for dim, index in enumerate(args[1]) if index is not None), 0)
        found = Places("read" if op is aten.index.Tensor else "add", list(args[1][first:]), first)
    elif op is aten.embedding.default:
        found = Places("take", [args[1]], 0)
    elif op in (aten.index_select.default, aten.gather.default) and args[0].rank and args[2].rank:
        role = "along" if op is aten.gather.default else "take"
        found = Places(role, [args[2]], args[1] % args[0].rank)
    else:
        return None
    are_plain = all(index is not None and index.dtype is torch.int64 for index in found.indices)
    return found if found.indices and are_plain and not node.touches_host else None


def draft_loops(node: Node) -> list[Draft]:
    op, args, result = node.op, node.args, node.outputs[0]
    if op in (aten.index.Tensor, aten.index_put.default):
        return _draft_advanced(node)
    if op is aten.embedding_dense_backward.default and not node.argument("scale_grad_by_freq"):
        return [[(args[0], dim), (args[1], dim)] for dim in range(args[1].rank)]
    is_gather = op in (aten.index_select.default, aten.gather.default)
    # A mean, or a reduction that forgets what was there, would start anew in each piece.
    restarts = node.argument("reduce") == "mean" or node.argument("include_self") is False
    if not (is_gather or op in SCATTERS) or restarts or 0 in (args[0].rank, args[2].rank):
        return []
    dim = args[1] % args[0].rank
    along = dim if op in _BY_ELEMENT or op is aten.gather.default else 0
    return [[(args[0], None), (args[2], along), (result if is_gather else args[3], dim)]]


def _draft_advanced(node: Node) -> list[Draft]:
    """The indices broadcast to one block of dimensions. It comes first unless they are adjacent."""
    source, given = node.args[0], {d: t for d, t in enumerate(node.args[1]) if t is not None}
    if not given or any(t.dtype not in (torch.int64, torch.int32) for t in given.values()):
        return []
    block = max(index.rank for index in given.values())
    first = min(given) if max(given) - min(given) < len(given) else 0
    rank = source.rank - len(given) + block
    values = node.outputs[0] if node.op is aten.index.Tensor else node.args[2]

    def place(tensor: Tensor, from_end: int) -> tuple[Tensor, int | None]:
        dim = tensor.rank - from_end
        return tensor, dim if dim >= 0 and tensor.sizes[dim] != 1 else None

    return [
        [(source, None), *indices, place(values, rank - first - dim)]
        for dim in range(block)
        for indices in [[place(index, block - dim) for index in given.values()]]
        if any(cut is not None for _, cut in indices)
    ]


def list_decompositions() -> dict[OpOverload, Callable[..., Any]]:
    return {aten.scatter_reduce.two: _scatter_reduce}


def _scatter_reduce(
    base: torch.Tensor,
    dim: int,
    index: torch.Tensor,
    source: torch.Tensor,
    reduce: str,
    *,
    include_self: bool = True,
) -> Any:
    """In the steps of PyTorch's own kernel, each of which can run in pieces."""
    if not base.is_floating_point() or (include_self and reduce not in ("sum", "mean")):
        return NotImplemented
    if not include_self:
        start = {"prod": 1.0, "amax": -math.inf, "amin": math.inf}.get(reduce, 0.0)
        base = base.scatter(dim, index, start)
    if reduce == "sum":
        return base.scatter_add(dim, index, source)
    if reduce != "mean":
        return base.scatter_reduce(dim, index, source, reduce)
    ones = base.new_ones(()).expand(index.shape)
    counts = torch.full_like(base, include_self).scatter_add(dim, index, ones)
    return base.scatter_add(dim, index, source) / torch.where(counts == 0, 1, counts)
