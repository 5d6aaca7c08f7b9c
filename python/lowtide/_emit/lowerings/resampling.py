"""Upsampling by powers of two, and average pooling in windows that tile their input.

Each side of the larger tensor is viewed as blocks. So one direction is a broadcast and the other a
sum, and both fuse with their neighbours. Linear upsampling goes one axis at a time. Any other case
stays with the library.
"""

import math
from collections.abc import Sequence
from typing import Any

from lowtide._emit.lowerings.registry import Context, lowers
from lowtide._emit.scalars import Expr, index, load, opmath, require, where
from lowtide._ir.dtypes import FLOATS
from lowtide._ir.graph import Tensor
from lowtide._ir.sizes import Size, as_traced, normal

_NEAREST = [
    f"{kind}{axes}d"
    for kind in ("upsample_nearest", "_upsample_nearest_exact")
    for axes in (1, 2, 3)
]
_LINEAR = ["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"]
_MOST_TERMS = 16  # Of a block that is summed term by term.


def _find_factors(large: Tensor, small: Tensor) -> list[int]:
    """For each dimension."""
    pairs = list(zip(large.sizes, small.sizes, strict=True))
    factors = [as_traced(m) // max(as_traced(n), 1) for m, n in pairs]
    require(all(m == normal(n * factor) for (m, n), factor in zip(pairs, factors, strict=True)))
    return factors


def _spread(c: Context, small: Tensor) -> Expr:
    result, factors = c.result, _find_factors(c.result, small)
    order = result.order
    require(order is not None)
    sizes = tuple(n for pair in zip(small.sizes, factors, strict=True) for n in pair)
    repeated = small.view(sizes, tuple(n for stride in small.strides for n in (stride, 0)))
    blocks = Tensor.dense(small.dtype, sizes, [n for d in order or () for n in (2 * d + 1, 2 * d)])
    c.builder.store(load(repeated, small.dtype), blocks)
    return c.load(blocks.view(result.sizes, result.strides))


def _sum_blocks(c: Context, large: Tensor) -> Expr:
    factors = _find_factors(large, c.result)
    require(math.prod(factors) <= _MOST_TERMS)
    shifts: list[Size] = [0]
    for factor, stride in zip(factors, large.strides, strict=True):
        shifts = [shift + index * stride for shift in shifts for index in range(factor)]
    strides = tuple(stride * factor for stride, factor in zip(large.strides, factors, strict=True))
    first, *others = (c.load(large.view(c.result.sizes, strides, shift)) for shift in shifts)
    return sum(others, first)


def _check_scales(large: Tensor, small: Tensor, scales: Sequence[float | None]) -> None:
    """A library's rounding of its scale is exact only for a power of two."""
    factors = _find_factors(large, small)[2:]
    require(all(factor.bit_count() == 1 for factor in factors))
    require(all(scale in (None, n) for scale, n in zip(scales, factors, strict=True)))


@lowers(" ".join(_NEAREST))
def _nearest(c: Context, x: Tensor, _sizes: object, *scales: float | None) -> Expr:
    _check_scales(c.result, x, scales)
    return _spread(c, x)


@lowers(" ".join(f"{name}_backward" for name in _NEAREST))
def _nearest_backward(
    c: Context, g: Tensor, _to: object, _from: object, *scales: float | None
) -> Expr:
    _check_scales(g, c.result, scales)
    return _sum_blocks(c, g)


def _find_divisor(
    large: Tensor,
    small: Tensor,
    window: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    _ceil_mode: bool,
    _counts_padding: bool,
    divisor: int | None,
) -> int:
    factors = _find_factors(large, small)[-2:]
    require(not any(padding))
    require(all([each[0], each[-1]] == factors for each in (window, stride or window)))
    return math.prod(factors) if divisor is None else divisor


@lowers("avg_pool2d")
def _average(c: Context, x: Tensor, *settings: Any) -> Expr:
    return _sum_blocks(c, x) / _find_divisor(x, c.result, *settings)


@lowers("avg_pool2d_backward")
def _average_backward(c: Context, g: Tensor, _x: Tensor, *settings: Any) -> Expr:
    return _spread(c, g) / _find_divisor(c.result, g, *settings)


def _pad_along(c: Context, x: Tensor, dim: int, width: int) -> Tensor:
    """With `width` zeros at each end of `dim`."""
    sizes = (*x.sizes[:dim], normal(x.sizes[dim] + 2 * width), *x.sizes[dim + 1 :])
    like = Tensor.dense(x.dtype, sizes, x.usual_order)
    return c.builder.keep(c.builder.pad(x, [width * (d == dim) for d in range(x.rank)], like), like)


def _blend(c: Context, x: Tensor, dim: int, factor: int) -> Tensor:
    """Along `dim`, each half of a block leans to the neighbour on its side, if there is one."""
    padded, count = _pad_along(c, x, dim, 1), x.sizes[dim]
    sizes = (*x.sizes[: dim + 1], factor, *x.sizes[dim + 1 :])
    strides = (*padded.strides[: dim + 1], 0, *padded.strides[dim + 1 :])
    before, own, after = (load(padded.view(sizes, strides, n * strides[dim])) for n in range(3))
    at, place = index(dim, len(sizes)), index(dim + 1, len(sizes))
    before, after = where(at > 0, before, own), where(at + 1 < count, after, own)
    share = ((place.to(own.dtype) + 0.5) * (1 / factor) - 0.5).apply("math.absf")
    value = own * (1 - share) + where(place < factor // 2, before, after) * share
    large = (*x.sizes[:dim], normal(count * factor), *x.sizes[dim + 1 :])
    steps = Tensor.dense(own.dtype, large, x.usual_order).strides
    blocks = Tensor(own.dtype, sizes, (*steps[:dim], normal(factor * steps[dim]), *steps[dim:]))
    return c.builder.store(value, blocks).view(large, steps)


def _sum_taps(c: Context, g: Tensor, dim: int, factor: int) -> Tensor:
    """Along `dim`, each element takes a triangle of two blocks. An edge takes all beyond it too."""
    padded, count = _pad_along(c, g, dim, factor // 2), c.result.sizes[dim]
    # The taps come first, and the other dimensions as they lie, since a sum is contiguous.
    outermost, steps = g.usual_order[::-1], padded.strides
    taps = padded.view(
        (2 * factor, *(count if d == dim else g.sizes[d] for d in outermost)),
        (steps[dim], *(steps[d] * (factor if d == dim else 1) for d in outermost)),
    )
    tap, at = index(0, taps.rank), index(outermost.index(dim) + 1, taps.rank)
    is_edge = where(tap < factor, at.compare("eq", 0), (at + 1).compare("eq", count))
    distance = (tap.to(opmath(g.dtype)) + (0.5 - factor)).apply("math.absf")
    weight = where(is_edge, 1, 1 - distance * (1 / factor))
    total = c.builder.reduce("add", load(taps) * weight, taps, [0])
    places = [outermost.index(d) for d in range(g.rank)]
    return total.view(*(tuple(each[p] for p in places) for each in (total.sizes, total.strides)))


@lowers(" ".join(_LINEAR))
def _linear(c: Context, x: Tensor, _to: object, align_corners: bool, *scales: float | None) -> Expr:
    require(not align_corners and x.dtype in FLOATS)
    _check_scales(c.result, x, scales)
    # The last step makes the most elements, and has whole rows to work on.
    for dim, factor in reversed(list(enumerate(_find_factors(c.result, x)))):
        x = _blend(c, x, dim, factor) if factor > 1 else x
    return c.load(x)


@lowers(" ".join(f"{name}_backward" for name in _LINEAR))
def _linear_backward(
    c: Context, g: Tensor, _to: object, _from: object, align_corners: bool, *scales: float | None
) -> Expr:
    require(not align_corners)
    _check_scales(g, c.result, scales)
    for dim, factor in enumerate(_find_factors(g, c.result)):
        g = _sum_taps(c, g, dim, factor) if factor > 1 else g
    return c.load(g)
