"""Makes a traced call concrete, whole or as a piece, so that it can be tried."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch

from lowtide import _torch
from lowtide._ir.graph import Node, Tensor
from lowtide._ir.sizes import Size, as_traced, at_bounds
from lowtide._ops.loops import Loop


def at_sizes(node: Node, symbols: Sequence[int] | None = None) -> Node:
    """`node` with numbers for its sizes, by default the traced, on tensors of its own."""
    values = None if symbols is None else list(symbols)  # Bounds on products would break shapes.

    def number(size: Size) -> int:
        return as_traced(size) if values is None else at_bounds(size, values)

    def numbers(sizes: Sequence[Size]) -> tuple[int, ...]:
        return tuple(map(number, sizes))

    @functools.cache
    def stand_in(tensor: Tensor) -> Tensor:
        layout = numbers(tensor.sizes), numbers(tensor.strides)
        return Tensor(tensor.dtype, *layout, on_host=tensor.storage.on_host)

    def convert(value: Any) -> Any:
        if isinstance(value, sympy.Expr):
            return number(value)
        return stand_in(value) if isinstance(value, Tensor) else value

    args, results = _torch.tree_map(convert, (node.args, node.results))
    return replace(node, args=args, results=results)


def count_units(loop: Loop) -> int:
    return min(int(tensor.sizes[dim]) for tensor, dim in loop.items())


def narrow(node: Node, loop: Loop, length: int) -> Node:
    """A tile of a dense tensor is dense too."""

    def convert(value: Any) -> Any:
        if not isinstance(value, Tensor) or value not in loop:
            return value
        units = max(count_units(loop), 1)
        piece = value.narrow(loop[value], 0, length * value.sizes[loop[value]] // units)
        if value.order is None:
            return replace(piece, base=None)
        order = sorted(range(value.rank), key=lambda d: (value.strides[d], value.sizes[d] != 1))
        return Tensor.dense(value.dtype, piece.sizes, order)

    args, results = _torch.tree_map(convert, (node.args, node.results))
    return replace(node, args=args, results=results)


def span(tensor: Tensor) -> int:
    last = sum((n - 1) * step for n, step in zip(tensor.sizes, tensor.strides, strict=True))
    return int(last + 1) * tensor.dtype.itemsize if tensor.numel else 0


def count_bytes(node: Node) -> int:
    """What a trial holds besides the temporaries. Its operands share one buffer."""
    return max(map(span, node.inputs), default=0) + sum(map(span, node.outputs))


def make_arguments(node: Node, device: torch.device, value: int) -> list[Any]:
    """Every element of its tensors is `value`."""
    words = -(-max(map(span, node.inputs), default=0) // 16)
    shared = torch.zeros(words, dtype=torch.complex128, device=device)

    def make(tensor: Any) -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        if tensor.on_host or value:
            count, where = span(tensor) // tensor.dtype.itemsize, torch.device("cpu")
            memory = torch.full((count,), value, dtype=tensor.dtype, device=where)
        else:
            memory = shared.view(tensor.dtype)
        return memory.as_strided(tensor.sizes, tensor.strides)

    formals, args = _torch.schema(node.op).arguments, _torch.tree_map(make, node.args)
    # The traced state of attention's dropout is no state that a GPU could draw from.
    return [0.0 if f.name == "dropout_p" else arg for f, arg in zip(formals, args, strict=True)]
