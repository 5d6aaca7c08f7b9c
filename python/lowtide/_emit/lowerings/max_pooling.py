"""Max pooling in small windows, whose steps tile the input.

Forward compares the taps of a window in eager's order. It keeps the place of the maximum within
its window, in a narrow type, and the indices follow from that. Backward views the input as a block
for each step, and asks the few windows over a block which element they chose. So nothing is
scattered, and both directions run in strips. Any other case stays with the library.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from lowtide._emit.lowerings.registry import Context, lowers
from lowtide._emit.scalars import Expr, index, load, position, require, where
from lowtide._ir.dtypes import FLOATS
from lowtide._ir.graph import Tensor
from lowtide._ir.sizes import normal

_MOST_TAPS = 9


class _Axis(NamedTuple):
    """The windows along one side of an image."""

    windows: int
    taps: int
    step: int
    padding: int

    @property
    def length(self) -> int:
        return self.windows * self.step

    @property
    def overlapping(self) -> range:
        """The windows over a block, counted from its own."""
        first = -((self.taps - 1 - self.padding) // self.step)
        return range(first, (self.step - 1 + self.padding) // self.step + 1)


def _find_axes(
    large: Tensor,
    small: Tensor,
    window: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    _ceil_mode: bool,
) -> list[_Axis]:
    rows, columns = axes = [
        _Axis(small.sizes[dim], window[end], (stride or window)[end], padding[end])
        for dim, end in ((-2, 0), (-1, -1))
    ]
    require(all(isinstance(number, int) for number in (*rows, *columns)))
    require(large.dtype in FLOATS and all(step == 1 for step in dilation))
    require(large.sizes[-2:] == (rows.length, columns.length))
    require(all(axis.step <= axis.taps < 2 * axis.step for axis in axes))
    require(rows.taps * columns.taps <= _MOST_TAPS)
    return axes


def _find_place_type(rows: _Axis, columns: _Axis) -> torch.dtype:
    """A place is counted from the corner of its window, along whole rows of the image."""
    last = (rows.taps - 1) * columns.length + columns.taps - 1
    types = torch.int8, torch.int16, torch.int32
    require(last < 2**31)
    return next(dtype for dtype in types if last <= torch.iinfo(dtype).max)


def _locate_corner(rows: _Axis, columns: _Axis) -> Expr:
    steps = rows.step * columns.length, columns.step
    return position(steps, -rows.padding * columns.length - columns.padding)


def _frame(c: Context, x: Tensor, low: Sequence[int], sides: Sequence[int]) -> Tensor:
    """The part of each image that starts `low` before it, with zeros beyond its edges."""
    for dim, (start, side) in enumerate(zip(low, sides, strict=True), x.rank - 2):
        x = x.narrow(dim, 0, min(side - start, x.sizes[dim]))
    if x.sizes[-2:] == tuple(sides):
        return x
    like = Tensor.dense(x.dtype, (*x.sizes[:-2], *sides), x.usual_order)
    padded = c.builder.pad(x, [*[0] * (x.rank - 2), *low], like).tensor
    assert padded is not None
    return padded


def _scan(c: Context, x: Tensor, rows: _Axis, columns: _Axis) -> tuple[Expr, Expr]:
    """The maximum and its place. The first of equal values wins, and the last NaN."""
    sides = [axis.length - axis.step + axis.taps for axis in (rows, columns)]
    frame = _frame(c, x, (rows.padding, columns.padding), sides)
    *outer, down, across = frame.strides
    strides = (*outer, down * rows.step, across * columns.step)
    dtype = _find_place_type(rows, columns)
    best, place = c.load(-math.inf), load(0, dtype)
    for dim, axis, unit in (-2, rows, columns.length), (-1, columns, 1):
        if axis.padding:  # A window with no greater value chooses its first within the image.
            place = where(index(dim, 2) > 0, place, place + axis.padding * unit)
    for row, column in itertools.product(range(rows.taps), range(columns.taps)):
        value = c.load(frame.view(c.result.sizes, strides, row * down + column * across))
        wins = (value > best) | value.compare("ne", value)
        for dim, axis, tap in (-2, rows, row), (-1, columns, column):
            if tap < axis.padding:
                wins &= index(dim, 2) > 0
            if tap >= axis.padding + axis.step:
                wins &= index(dim, 2) < axis.windows - 1
        best, place = where(wins, value, best), where(wins, row * columns.length + column, place)
    return best, place


@lowers("max_pool2d_with_indices")
def _max_pool(c: Context, x: Tensor, *settings: Sequence[int]) -> tuple[Expr, Expr]:
    axes = _find_axes(x, c.result, *settings)  # type: ignore[arg-type]
    # Each result has a frame of its own, which is then cheap enough to fuse with it.
    best, place = _scan(c, x, *axes)[0], _scan(c, x, *axes)[1]
    # Backward would repeat a pointwise scan as if it were free. A reduction, even of one term, is
    # saved instead.
    term = c.builder.keep(place.to(torch.int32), c.result).unsqueeze(0)
    found = load(c.builder.reduce("max", load(term), term, [0]), place.dtype)
    return best, _locate_corner(*axes) + c.builder.keep(found, c.result)


@lowers("max_pool2d_with_indices_backward")
def _max_pool_backward(c: Context, g: Tensor, _x: Tensor, *settings: Sequence[int]) -> Expr:
    *geometry, indices = settings
    result = c.result
    rows, columns = axes = _find_axes(result, g, *geometry)  # type: ignore[arg-type]
    require(isinstance(indices, Tensor) and indices.sizes == g.sizes and result.order is not None)
    assert isinstance(indices, Tensor)
    place = (load(indices) - _locate_corner(*axes)).to(_find_place_type(*axes))
    low = [-axis.overlapping.start for axis in axes]
    sides = [axis.windows + len(axis.overlapping) - 1 for axis in axes]
    places = c.builder.store(place, Tensor.dense(place.dtype, g.sizes, g.usual_order))
    frames = [_frame(c, each, low, sides) for each in (g, places)]

    *outer, down, across = result.strides
    sizes = (*g.sizes[:-2], rows.windows, rows.step, columns.windows, columns.step)
    steps = (*outer, normal(down * rows.step), down, normal(across * columns.step), across)
    blocks = Tensor(result.dtype, sizes, steps)

    def shift(frame: Tensor, row: int, column: int) -> Tensor:
        *outer, down, across = frame.strides
        start = (row + low[0]) * down + (column + low[1]) * across
        return frame.view(sizes, (*outer, down, 0, across, 0), start)

    total = c.load(0)
    for row, column in itertools.product(rows.overlapping, columns.overlapping):
        share, chosen = (shift(frame, row, column) for frame in frames)
        first = (rows.padding - row * rows.step) * columns.length
        own = position((columns.length, 0, 1), first + columns.padding - column * columns.step)
        total += where(own.compare("eq", chosen), c.load(share), 0)
    return c.load(c.builder.store(total, blocks).view(result.sizes, result.strides))
