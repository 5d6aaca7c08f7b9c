"""Operators that place elements: concatenation, padding, embedding and their backwards."""

from collections.abc import Sequence

import torch

from lowtide._emit.lowerings.registry import Context, lowers
from lowtide._emit.scalars import Expr, index, load, require, where
from lowtide._ir.graph import Node, Tensor
from lowtide._ir.sizes import Size, as_traced, normal

# Each part costs a masked load at every element, so longer lists go to the library.
_MAX_PARTS = 4
# The parts of a row this short are all in the cache together.
_SHORT_ROW = 512


def _place(c: Context, part: Tensor, dim: int, start: Size) -> Expr:
    require(part.numel != 0 and part.rank == c.result.rank)
    low = [start if other == dim % part.rank else 0 for other in range(part.rank)]
    return c.builder.pad(part, low, c.result).to(c.result.dtype)


def _is_even_part(c: Context, part: Tensor, dim: int) -> bool:
    """Whether a few parts of this length fill the short rows of the result."""
    whole, length = c.result.sizes[dim], part.sizes[dim]
    is_row = c.result.strides[dim] == 1 and dim % part.rank == part.rank - 1
    if not (is_row and isinstance(whole, int) and isinstance(length, int) and length > 1):
        return False
    return whole <= _SHORT_ROW and whole in range(2 * length, _MAX_PARTS * length + 1, length)


def _join_rows(c: Context, parts: Sequence[Tensor | None], length: Size) -> Expr:
    """Stack equal parts of each row, with zeros for None. No load is masked, so whatever makes a
    part can fuse with whatever reads the row, as in a rotary embedding.
    """
    result = c.result
    require(result.order is not None)
    sizes = (*result.sizes[:-1], len(parts), length)
    stacked = Tensor(result.dtype, sizes, (*result.strides[:-1], length, 1))
    values = [load(part.unsqueeze(part.rank - 1) if part else 0, result.dtype) for part in parts]
    c.builder.store(_choose(index(-2, stacked.rank), values), stacked)
    return load(stacked.view(result.sizes, result.strides), result.dtype)


def _choose(at: Expr, values: Sequence[Expr]) -> Expr:
    value, *others = values
    for position, other in enumerate(others, 1):
        value = where(at < position, value, other)
    return value


def _from_start(c: Context, dim: int, start: Size | None) -> Size:
    """Python's rule for a negative position. A symbolic one may have either sign."""
    start = start or 0
    require(isinstance(start, int) or start.is_nonnegative)
    if not isinstance(start, int) or start >= 0:
        return start
    size = c.result.sizes[dim]
    require(isinstance(size, int) or start == -1)
    return max(size + start, 0) if isinstance(size, int) else normal(size + start)


@lowers("cat")
def concatenate(c: Context, parts: Sequence[Tensor], dim: int) -> Expr:
    parts = [part for part in parts if part.numel != 0]
    require(len(parts) <= _MAX_PARTS)
    if len(parts) == 1:
        return load(parts[0], c.result.dtype)
    if len({part.sizes for part in parts}) == 1 and _is_even_part(c, parts[0], dim):
        return _join_rows(c, parts, parts[0].sizes[dim])
    value, start = _place(c, parts[0], dim, 0), parts[0].sizes[dim]
    for part in parts[1:]:
        value = where(index(dim, part.rank) < start, value, _place(c, part, dim, start))
        start = normal(start + part.sizes[dim])
    return value


@lowers("stack")
def _stack(c: Context, parts: Sequence[Tensor], dim: int) -> Expr:
    """Unlike a concatenation it needs no masked load, so it can be cut along any other loop."""
    require(len(parts) <= _MAX_PARTS)
    rank = c.result.rank
    values = [load(part.unsqueeze(dim % rank), c.result.dtype) for part in parts]
    return _choose(index(dim, rank), values)


@lowers("slice_backward")
def _slice_backward(
    c: Context, g: Tensor, _sizes: object, dim: int, start: Size, _end: object, step: Size
) -> Expr:
    start, dim = _from_start(c, dim, start), dim % g.rank
    if step == 1 and _is_even_part(c, g, dim):
        starts = range(0, as_traced(c.result.sizes[dim]), as_traced(g.sizes[dim]))
        if isinstance(start, int) and start in starts:
            return _join_rows(c, [g if each == start else None for each in starts], starts.step)
    if step == 1:
        return _place(c, g, dim, start)
    # A slice of every n-th element, from end to end, picks one place in each run of n.
    require(isinstance(step, int) and isinstance(start, int) and start < step)
    require(c.result.is_contiguous and normal(g.sizes[dim] * step) == c.result.sizes[dim])
    runs = Tensor.dense(g.dtype, (*g.sizes[: dim + 1], step, *g.sizes[dim + 1 :]))
    is_picked = index(dim + 1, runs.rank).compare("eq", start)
    c.builder.store(where(is_picked, load(g.unsqueeze(dim + 1), g.dtype), 0), runs)
    return load(runs.reshape(c.result.sizes), g.dtype)


@lowers("select_backward")
def _select_backward(c: Context, g: Tensor, _sizes: object, dim: int, at: Size) -> Expr:
    return _select_scatter(c, 0, g, dim, at)


@lowers("select_scatter")
def _select_scatter(c: Context, base: Tensor | int, part: Tensor, dim: int, at: Size) -> Expr:
    rank = c.result.rank
    chosen = index(dim, rank).compare("eq", _from_start(c, dim, at))
    return where(chosen, c.load(part.unsqueeze(dim % rank)), c.load(base))


@lowers("slice_scatter")
def _slice_scatter(
    c: Context, base: Tensor, part: Tensor, dim: int, start: Size | None, _end: object, step: Size
) -> Expr:
    require(step == 1)
    start, at = _from_start(c, dim, start), index(dim, base.rank)
    return where((at >= start) & (at < start + part.sizes[dim]), _place(c, part, dim, start), base)


@lowers("constant_pad_nd")
def _constant_pad(c: Context, x: Tensor, widths: Sequence[Size], fill: float) -> Expr:
    """A negative width crops."""
    require(all(isinstance(width, int) for width in widths))
    low, high = ([0] * (x.rank - len(widths) // 2) + list(widths[end::-2]) for end in (-2, -1))
    for dim, (before, after) in enumerate(zip(low, high, strict=True)):
        x = x.narrow(dim, -min(before, 0), x.sizes[dim] + min(before, 0) + min(after, 0))
    require(all(as_traced(size) > 0 for size in x.sizes))
    low = [max(start, 0) for start in low]
    if x.sizes == c.result.sizes:
        return load(x, x.dtype)
    value = c.builder.pad(x, low, c.result)
    for dim, start in enumerate(low):
        if fill != 0 and x.sizes[dim] != c.result.sizes[dim]:
            at = index(dim, x.rank)
            value = where((at >= start) & (at < start + x.sizes[dim]), value, fill)
    return value


@lowers("embedding")
def _embedding(c: Context, weight: Tensor, indices: Tensor, *_: object) -> Expr | Tensor:
    """`index_select` checks the indices as `embedding` does, and can write into the arena."""
    flat = c.builder.copy(indices, Tensor.dense(indices.dtype, indices.sizes)).reshape(
        (indices.numel,)
    )
    rows = Tensor.dense(weight.dtype, (indices.numel, weight.sizes[1]))
    c.builder.call(Node(torch.ops.aten.index_select.default, (weight, 0, flat), [rows]))
    return load(rows.reshape(c.result.sizes), weight.dtype)
