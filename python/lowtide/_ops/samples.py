"""A traced call on small random tensors, which have the types and the orders of its own."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from lowtide import _torch
from lowtide._ir.graph import Node, Tensor
from lowtide._ir.sizes import Size, as_traced, by_growth
from lowtide._ops import attention, attention_layouts, trials

Shapes = dict[Tensor, list[int]]

TILE = 8  # Of attention's queries. Its lengths leave one over, unless a mask's rows cannot be odd.
_LENGTH, _OTHER_LENGTH = 8 * TILE + 1, 5 * TILE + 1
_SMALL = 5  # A size up to this stays as it is.
_MOST_ELEMENTS = 2**20
_CPU = torch.device("cpu")

_guesses: dict[str, bool] = {}


@dataclass(frozen=True)
class Sample:
    """The values that stand for the operands of `node`."""

    node: Node
    values: dict[Tensor, torch.Tensor]

    def list_arguments(self) -> list[Any]:
        def convert(arg: Any) -> Any:
            return self.values[arg] if isinstance(arg, Tensor) else arg

        return list(_torch.tree_map(convert, self.node.args))

    def run(self) -> list[Any]:
        return trials.call(self.node.op, self.list_arguments())

    def run_in_tiles(
        self,
        loop: Mapping[Tensor, int],
        tile: int,
        run: Callable[["Sample", int], list[Any]],
    ) -> list[Any]:
        """`run` is given each tile, and its first unit. A result outside `loop` is a sum."""
        units = min(value.shape[loop[t]] for t, value in self.values.items() if t in loop)

        def cut(tensor: Tensor, start: int) -> torch.Tensor:
            value = self.values[tensor]
            if tensor not in loop:
                return value
            step = value.shape[loop[tensor]] // units
            return value.narrow(loop[tensor], start * step, min(tile, units - start) * step)

        tiles = [
            run(Sample(self.node, {tensor: cut(tensor, start) for tensor in self.values}), start)
            for start in range(0, units, tile)
        ]

        def join(result: Tensor | None, parts: Sequence[Any]) -> Any:
            if result is None:
                return None
            return torch.cat([*parts], loop[result]) if result in loop else sum(parts[1:], parts[0])

        return list(map(join, self.node.results, zip(*tiles, strict=True)))


def shrink(node: Node, short: Mapping[Tensor, int] | None = None) -> Shapes | None:
    """The shapes of a sample, if it can have one. `short` names dimensions that get a size of 3."""
    leaves = _torch.tree_leaves(node.args)
    if any(isinstance(leaf, sympy.Expr) for leaf in leaves):
        return None
    if attention.is_attention(node):
        return _shrink_attention(node)
    # Equal sizes stay equal and others distinct, and all stay above any number among the arguments.
    is_convolution = "convolution" in node.op.name()
    numbers = [] if is_convolution else [abs(leaf) for leaf in leaves if type(leaf) is int]
    floor, small = max([_SMALL, *numbers]), dict[Size, int]()

    def find(size: Size) -> int:
        is_small = isinstance(size, int) and size <= floor
        return size if is_small else small.setdefault(size, floor + 1 + len(small))

    shapes = {
        t: [3 if d == (short or {}).get(t) else find(n) for d, n in enumerate(t.sizes)]
        for t in node.inputs
    }
    if is_convolution:
        _keep_windows(node, shapes)
    return shapes if all(math.prod(each) <= _MOST_ELEMENTS for each in shapes.values()) else None


def _keep_windows(node: Node, shapes: Shapes) -> None:
    """The window must still fit the image, and the groups must still divide the channels."""
    source, weight = node.argument("input"), node.argument("weight")
    if node.argument("groups") > 1:
        for tensor, dim in (source, 1), (weight, 0), (weight, 1), (node.argument("bias"), 0):
            if tensor is not None:
                shapes[tensor][dim] = as_traced(tensor.sizes[dim])
    reach = max(node.argument("dilation")) + max(node.argument("stride"))
    cropped = 2 * max(node.argument("padding")) * node.argument("transposed")
    shapes[source][2:] = [reach * size + cropped + 1 for size in shapes[weight][2:]]


def _shrink_attention(node: Node) -> Shapes:
    query, key, _ = map(node.argument, attention.OPERANDS)
    mask = attention.find_mask(node)[1]
    is_even = "efficient" in node.op.name() and mask and not node.argument("aligns_bias")
    rounding = attention_layouts.ALIGNMENT - 1 if is_even else 0
    lengths = {key.sizes[2]: _OTHER_LENGTH + rounding, query.sizes[2]: _LENGTH + rounding, 1: 1}
    groups = 1 if key.sizes[1] == 1 else 3
    heads = {query.sizes[1]: 2 * groups, key.sizes[1]: groups, 1: 1}
    shapes: Shapes = {}
    for tensor in node.inputs:
        dims = [{query.sizes[0]: 2, 1: 1}, heads, lengths, lengths if tensor is mask else {}]
        dims = dims[-tensor.rank :] if tensor is mask else dims[: tensor.rank]
        pairs = zip(dims, tensor.sizes, strict=True)
        shapes[tensor] = [
            known.get(size) or (size if isinstance(size, int) else _LENGTH - 1)
            for known, size in pairs
        ]
    return shapes


def make_like(tensor: Tensor, value: torch.Tensor) -> torch.Tensor:
    """`value` with its dimensions in the order of those of `tensor`, and the same ones repeated."""
    repeats = [step == 0 and n != 1 for n, step in zip(tensor.sizes, tensor.strides, strict=True)]
    distinct = value[tuple(slice(1 if is_repeated else None) for is_repeated in repeats)]
    steps = [(step == 0, by_growth(step)) for step in tensor.strides]
    order = sorted(range(tensor.rank), key=steps.__getitem__, reverse=True)
    laid = torch.empty_permuted(distinct.shape, order, dtype=tensor.dtype, device=value.device)
    return laid.copy_(distinct).expand(value.shape)


def draw(node: Node, shapes: Shapes, device: torch.device, is_positive: bool = False) -> Sample:
    """Integers are small enough to be indices along the call's `dim`, or else into anything."""
    generator, dim = torch.Generator().manual_seed(0), node.argument("dim")
    first = shapes[node.inputs[0]]
    positions = first[dim] if isinstance(dim, int) and first else min([2, *first])

    def make(tensor: Tensor) -> torch.Tensor:
        where: dict[str, Any] = {"generator": generator, "device": _CPU}
        if tensor.dtype.is_floating_point or tensor.dtype.is_complex:
            value = torch.randn(shapes[tensor], **where)
            value = 0.5 + value.sigmoid() if is_positive else value
        else:
            value = torch.randint(
                2 if tensor.dtype is torch.bool else positions, shapes[tensor], **where
            )
        return make_like(tensor, value.to(device))

    return Sample(node, {tensor: make(tensor) for tensor in shapes})


def loop_holds(node: Node, loop: Mapping[Tensor, int]) -> bool:
    """Whether the call gives the same in two pieces as whole, on the host.

    `loop` gives the dimension that is cut in each tensor. A result that it leaves out is a sum.
    """
    if (shapes := shrink(node, loop)) is None:
        return False

    def describe(value: Any) -> Any:
        is_tensor = isinstance(value, Tensor)
        return (value.dtype, shapes.get(value), loop.get(value)) if is_tensor else value

    key = repr((node.op, _torch.tree_map(describe, (node.args, node.results))))
    if key not in _guesses:
        _guesses[key] = False
        with contextlib.suppress(*trials.REFUSALS), trials.apart(_CPU):
            drawn = draw(node, shapes, _CPU, is_positive=True)
            sample = Sample(node, {t: value.contiguous() for t, value in drawn.values.items()})
            joined = sample.run_in_tiles(loop, 2, lambda tile, _: tile.run())
            _guesses[key] = all(map(_is_close, joined, sample.run()))
    return _guesses[key]


def _is_close(joined: torch.Tensor | None, whole: torch.Tensor) -> bool:
    if joined is None:
        return True
    tolerance = 8 * torch.finfo(whole.dtype).eps if whole.is_floating_point() else 0
    return joined.shape == whole.shape and joined.allclose(whole, tolerance, tolerance)
