"""Channels-last convolutions that are better done as matrix products.

A pointwise convolution is one product, which can write into the arena. A weight gradient is a
product with the unfolded input, which the compiler streams. oneDNN's own kernel for it may be
faster, or take six times as long once an image outgrows the cache, so the two are timed.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from lowtide._ir.graph import Node, Tensor
from lowtide._ir.sizes import Size, at_bounds, normal, product
from lowtide._ops import timings
from lowtide._torch import OpOverload

aten = torch.ops.aten

# Adds a node with these arguments and this result, and returns the result.
Emit = Callable[[OpOverload, tuple[Any, ...], Tensor], Tensor]

_MIN_CHANNELS = 8  # Fewer make the unfolding slow.
_FEW_ELEMENTS = 2**18
_LEAST_GAIN = 1.15  # The products take a launch for each tile, so they must win clearly.


def is_pointwise(weight: Tensor, stride: Sequence[Size], padding: Sequence[Size]) -> bool:
    return all(n == 1 for n in (*weight.sizes[2:], *stride)) and not any(padding)


def can_unfold(
    source: Tensor, tangent: Tensor, weight: Tensor, padding: Sequence[Size], symbols: Sequence[int]
) -> bool:
    """A tile is at least one sample's patches, which must not dwarf the convolution's operands."""
    channels = source.sizes[1]
    is_static = isinstance(source.sizes[0], int) and all(isinstance(n, int) for n in padding)
    if not (is_static and isinstance(channels, int) and channels >= _MIN_CHANNELS):
        return False
    patches, operands = (
        at_bounds(count, symbols)
        for count in (
            product((*tangent.sizes[2:], *weight.sizes[1:])),
            source.numel + tangent.numel,
        )
    )
    return patches <= max(operands, _FEW_ELEMENTS)


def outruns_library(gradient: Node) -> bool:
    """Whether to unfold for a `convolution_backward` that gives only the weight's gradient.

    Where they cannot be timed, the products are the safer choice.
    """
    tangent, source, weight = gradient.args[:3]
    left = _transposed(_rows(tangent))
    unfolded = Tensor.dense(source.dtype, (left.sizes[1], product(weight.sizes[1:])))
    result = Tensor.dense(source.dtype, (left.sizes[0], unfolded.sizes[1]))
    library = timings.time_call(gradient)
    own = library and timings.time_product(left, unfolded, result)
    return not own or _LEAST_GAIN * own < library


def _rows(tensor: Tensor) -> Tensor:
    """A channels-last tensor as a matrix with a row for each position."""
    return tensor.reshape((product((tensor.sizes[0], *tensor.sizes[2:])), tensor.sizes[1]))


def _transposed(matrix: Tensor) -> Tensor:
    return matrix.view(matrix.sizes[::-1], matrix.strides[::-1])


def _multiply(emit: Emit, left: Tensor, right: Tensor, plus: Tensor | None) -> Tensor:
    result = Tensor.dense(left.dtype, (left.sizes[0], right.sizes[1]))
    if plus is None:
        return emit(aten.mm.default, (left, right), result)
    return emit(aten.addmm.default, (plus, left, right, 1, 1), result)


def pointwise(
    emit: Emit, source: Tensor, weight: Tensor, bias: Tensor | None, backward: bool
) -> Tensor:
    """The result, or the input's gradient, as a storage in channels-last order."""
    matrix = weight.view(weight.sizes[:2], weight.strides[:2])
    return _multiply(emit, _rows(source), matrix if backward else _transposed(matrix), bias)


def _patches(
    emit: Emit, source: Tensor, tangent: Tensor, weight: Tensor, geometry: Sequence[Sequence[Size]]
) -> Tensor:
    """A view of the patch of `source` behind each position of `tangent`, with channels last."""
    stride, padding, dilation = geometry
    if any(padding):
        sizes = (normal(n + 2 * p) for n, p in zip(source.sizes[2:], padding, strict=True))
        padded = Tensor.dense(source.dtype, (*source.sizes[:2], *sizes)).channels_last()
        widths = [width for width in reversed(padding) for _ in range(2)]
        source = emit(aten.constant_pad_nd.default, (source, widths, 0), padded)
    steps = source.strides[2:]
    return source.view(
        (source.sizes[0], *tangent.sizes[2:], *weight.sizes[2:], source.sizes[1]),
        (
            source.strides[0],
            *(step * n for step, n in zip(steps, stride, strict=True)),
            *(step * n for step, n in zip(steps, dilation, strict=True)),
            1,
        ),
    )


def weight_gradient(
    emit: Emit, tangent: Tensor, source: Tensor, weight: Tensor, geometry: Sequence[Sequence[Size]]
) -> Tensor:
    """As a storage in channels-last order. `geometry` is the stride, padding and dilation."""
    if is_pointwise(weight, *geometry[:2]):
        return _multiply(emit, _transposed(_rows(tangent)), _rows(source), None)
    patches = _patches(emit, source, tangent, weight, geometry)
    copy = emit(aten.clone.default, (patches, None), Tensor.dense(source.dtype, patches.sizes))
    unfolded = copy.reshape((_rows(tangent).sizes[0], product(weight.sizes[1:])))
    return _multiply(emit, _transposed(_rows(tangent)), unfolded, None)


def depthwise_gradient(
    emit: Emit, tangent: Tensor, source: Tensor, weight: Tensor, geometry: Sequence[Sequence[Size]]
) -> Tensor:
    """As a fused sum, into a storage in the order of a contiguous weight.

    It is taken for each sample first, so that all the taps read that from the cache.
    """
    patches, axes = _patches(emit, source, tangent, weight, geometry), tangent.rank - 2
    steps = (tangent.strides[0], *tangent.strides[2:], *[0] * axes, 1)
    terms = Tensor.dense(torch.promote_types(source.dtype, torch.float32), patches.sizes)
    emit(aten.mul.Tensor, (patches, tangent.view(patches.sizes, steps)), terms)
    total = Tensor.dense(terms.dtype, patches.sizes[axes + 1 :], [*reversed(range(axes)), axes])
    shares = Tensor.dense(terms.dtype, (patches.sizes[0], *total.sizes))
    emit(aten.sum.dim_IntList, (terms, list(range(1, axes + 1)), False, None), shares)
    emit(aten.sum.dim_IntList, (shares, [0], False, None), total)
    return emit(
        aten._to_copy.default,
        (total, source.dtype, None, None, None, False, None),
        replace(total, dtype=source.dtype),
    )
