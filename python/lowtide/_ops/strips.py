"""The strips in which a call with windows may run: convolutions, pools, pads and upsampling.

A strip is some steps along one axis. It takes a few rows of its operands on both sides too, and
zeros for those that lie past their ends.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from lowtide._ir.graph import Node, Tensor
from lowtide._ir.sizes import Size, as_traced, product
from lowtide._ops import convolution, window_pieces
from lowtide._ops.window_pieces import Side
from lowtide._torch import tree_leaves, tree_map

aten = torch.ops.aten

_LEAST_ROWS = 4
# As floats, the reciprocals of these round up or not at all. So a row's source is the same
# wherever a strip starts.
_NEAREST_FACTORS = {1, 2, 3, 4, 5, 6, 8, 16, 32}


class Rows(NamedTuple):
    """Those of one tensor that a strip has: for each of its steps, and at its two ends."""

    step: int = 1
    before: int = 0
    after: int = 0


@dataclass(frozen=True)
class Strip:
    """A way to cut a call along one dimension of all its `rows`. Other tensors stay whole."""

    dim: int
    rows: dict[Tensor, Rows]
    callee: str
    args: tuple[Any, ...]
    is_placed: bool = False  # Whether the callee takes the first step after these arguments.
    workspace: Size = 0
    least: int = 0  # The fewest steps for which that holds.


def find_strips(node: Node) -> list[Strip]:
    if node.touches_host or len({*node.inputs}) < len(node.inputs) or not node.outputs:
        return []
    if convolution.is_convolution(node):
        strips: Iterator[Strip] = (
            _allow_for_unfolding(node, strip) for strip in _cut_convolution(node)
        )
    else:
        strips = _cut_window(node) if node.op in window_pieces.AXES else iter(())
    return [
        strip
        for strip in strips
        if all(isinstance(tensor.sizes[strip.dim], int) for tensor in strip.rows)
        and max(tensor.sizes[strip.dim] for tensor in strip.rows) >= _LEAST_ROWS
    ]


def make_strip(node: Node, strip: Strip, steps: int) -> Node:
    """The call for that many steps, where that is one of ATen's."""
    made = {}
    for tensor, rows in strip.rows.items():
        sizes = list(tensor.sizes)
        sizes[strip.dim] = rows.step * steps + rows.before + rows.after
        made[tensor] = Tensor.dense(tensor.dtype, tuple(sizes), tensor.usual_order)
    op = getattr(aten, strip.callee.split("::")[1]).default
    given = strip.args, node.results if op is node.op else node.outputs
    args, results = tree_map(lambda x: made.get(x, x) if isinstance(x, Tensor) else x, given)
    return replace(node, op=op, args=args, results=results)


def _replace_at(numbers: list[int], axis: int, number: int) -> list[int]:
    return [*numbers[:axis], number, *numbers[axis + 1 :]]


def _cut_convolution(node: Node) -> Iterator[Strip]:
    weight, result, first = node.argument("weight"), node.outputs[0], node.args[0]
    strides, paddings, dilations = map(node.argument, ("stride", "padding", "dilation"))
    numbers = *strides, *paddings, *dilations, *weight.sizes[2:]
    if len(numbers) != 4 * (first.rank - 2) or not all(isinstance(n, int) for n in numbers):
        return
    reaches = [step * (size - 1) for step, size in zip(dilations, weight.sizes[2:], strict=True)]
    is_transposed, unread = node.argument("transposed"), node.argument("output_padding")
    is_forward, is_of_weights = node.op is aten.convolution.default, [result] == node.results[1:2]
    if not is_forward and (len(node.outputs) > 1 or (is_transposed and not is_of_weights)):
        return
    if not is_forward and not is_of_weights:  # The input's gradient is a transposed convolution.
        sides = zip(result.sizes[2:], first.sizes[2:], strides, paddings, reaches, strict=True)
        unread = [n + 2 * p - (m - 1) * s - reach - 1 for n, m, s, p, reach in sides]

    for axis, (stride, padding, reach) in enumerate(zip(strides, paddings, reaches, strict=True)):
        if padding > reach:
            continue
        if is_of_weights or (is_forward and not is_transposed):
            spare = max(padding + stride - 1 - reach, 0)
            windows = Rows(stride, padding, reach - padding - stride + 1 + spare)
            pair = (first, result) if is_forward else node.args[1::-1]
            large, small = pair[::-1] if is_transposed else pair
            changes = {"padding": _replace_at(paddings, axis, 0)}
            changes["output_padding"] = _replace_at(unread, axis, spare * is_transposed)
            rows = {large: windows, small: Rows()}
            yield Strip(axis + 2, rows, node.op.name(), node.args_with(changes))
            continue
        # Padding crops the result of a transposed convolution, here to where the strip starts.
        before, after = (reach - padding) // stride, (padding - 1) // stride + 1
        extra = (after - before - 1) * stride - 2 * padding + reach + 1
        more, missing = divmod(max(-extra, 0), stride)
        rows = {first: Rows(1, before, after + more), result: Rows(stride, 0, max(extra, 0))}
        rows |= {} if is_forward else {node.args[1]: Rows(stride)}
        cropped = _replace_at(paddings, axis, padding + stride * before)
        args = first, weight, node.argument("bias"), strides, cropped, dilations, True
        rest = _replace_at(unread, axis, missing), node.argument("groups")
        yield Strip(axis + 2, rows, aten.convolution.default.name(), (*args, *rest))


def _allow_for_unfolding(node: Node, strip: Strip) -> Strip:
    """A strip has room for its patches, or is kept above the size at which a CPU makes them."""
    is_own = strip.callee == node.op.name()
    source, weight = node.argument("input") if is_own else node.args[0], node.argument("weight")
    others = product(n for dim, n in enumerate(source.sizes[:4]) if dim != strip.dim)
    if not convolution.is_lone(node) or not isinstance(others, int):
        return strip
    rows, small = strip.rows[source], min(strip.rows, key=lambda t: as_traced(product(t.sizes[2:])))
    least = (convolution.MOST_UNFOLDED // others - rows.before - rows.after) // rows.step + 1
    is_always = convolution.would_unfold(node, source)
    if is_own if is_always else least <= 1 or strip.dim > 3:
        return strip
    patches = product((*small.sizes[2:], *weight.sizes[1:])) * source.dtype.itemsize
    is_few = as_traced(patches) <= 2 * sum(as_traced(tensor.nbytes) for tensor in strip.rows)
    return replace(strip, workspace=patches) if is_few or is_always else replace(strip, least=least)


def _cut_window(node: Node) -> Iterator[Strip]:
    axes, is_backward = window_pieces.AXES[node.op], node.op.name().endswith("_backward")
    x, y = (node.outputs[0], node.args[0]) if is_backward else (node.args[0], node.outputs[0])
    args = [None if isinstance(arg, Tensor) else arg for arg in node.args]
    if window_pieces.takes_sizes(node.op):
        args[2] = None
    planes = list(x.sizes[-axes:]), list(y.sizes[-axes:])
    is_plain = all(isinstance(n, int | float | None) for n in tree_leaves((args, planes)))
    for axis in range(axes if is_plain and None not in node.results else 0):
        length, made = planes[0][axis], planes[1][axis]
        if (found := _find_window(node, axis, axes, length, made)) is None:
            continue
        taken, given, halo = found
        # With these further rows, a strip ends in the same phase of a step as the whole does.
        of_x = Rows(taken, taken * halo, taken * halo + length % taken)
        of_y = Rows(given, given * halo, given * halo + max(made - length // taken * given, 0))
        rows = {t: of_x if t is node.argument("self") else of_y for t in node.inputs}
        rows |= dict.fromkeys(node.outputs, Rows(taken if is_backward else given))
        sides = Side(*of_x, planes[0]), Side(*of_y, planes[1])
        arguments = node.inputs, window_pieces.describe(node.op, args, axis, *sides)
        # A strip's tensors are copied without gaps, and made with more rows before they are cut.
        workspace = 2 * sum(tensor.nbytes for tensor in rows)
        yield Strip(x.rank - axes + axis, rows, window_pieces.CALLEE, arguments, True, workspace)


def _find_window(
    node: Node, axis: int, axes: int, length: int, made: int
) -> tuple[int, int, int] | None:
    """The rows of forward's input and of its result in a step, and the steps of the halo."""

    def along(name: str, default: int) -> int:
        numbers = node.argument(name) or [default]
        return int(numbers if isinstance(numbers, int) else numbers[axis % len(numbers)])

    name = node.op.name()
    if "pool" in name:
        size = along("kernel_size", 1)
        stride, window = along("stride", size), (size - 1) * along("dilation", 1) + 1
        is_apart = window == stride and not along("padding", 0) and not node.argument("ceil_mode")
        return stride, 1, 0 if is_apart else -(-window // stride)
    if "pad" in name:
        widths = node.argument("padding")[2 * (axes - 1 - axis) :][:2]
        return (1, 1, 2 * sum(widths) + any(widths)) if min(widths) >= 0 else None
    factor, scale = made // length, node.args[axis - axes]
    is_whole = made == factor * length and scale in (None, factor)
    if not is_whole or node.argument("align_corners"):
        return None
    if "nearest" in name:
        return (1, factor, 0) if factor in _NEAREST_FACTORS else None
    return 1, factor, 2 if "cubic" in name else 1
