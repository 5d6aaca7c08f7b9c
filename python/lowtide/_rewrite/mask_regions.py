"""Answers a mask's probe without visiting each pair of tokens, of which there may be 10¹².

A mask is built from comparisons of a number for each query with one for each key. Running extremes
of those tell whether a comparison is the same for all keys up to the query, and for all beyond it.
So the probe is run on one value for each such region, where there is one.
"""

from collections.abc import Callable
from typing import Any

import sympy
import torch

from lowtide import _torch
from lowtide._ir.graph import Graph, Node, Tensor
from lowtide._ir.sizes import at_bounds
from lowtide._ops import trials

aten = torch.ops.aten

LEAST_PAIRS = 2**30  # Fewer are visited in under a second.

# The value for keys up to the query, for those beyond it, and for the last query's first key.
_Regions = list[torch.Tensor | None]
_COMPARISONS = {aten.le, aten.lt, aten.ge, aten.gt, aten.eq, aten.ne}
_ABSORBING = {aten.bitwise_and: False, aten.logical_and: False}
_ABSORBING |= {aten.bitwise_or: True, aten.logical_or: True}
_COPIES = {aten._to_copy, aten.clone}


class _UnknownError(Exception):
    """The regions do not settle the answer."""


def settle(probe: Graph, symbols: list[int]) -> tuple[bool, ...] | None:
    """The outputs of a probe without inputs, or None if it is small or has to be run."""
    shapes = ([at_bounds(n, symbols) for n in t.sizes] for n in probe.forward for t in n.outputs)
    length = max((min(shape[-2:]) for shape in shapes if len(shape) > 1), default=0)
    if length < 2 or length * length < LEAST_PAIRS:
        return None
    run = _Run(symbols, length)
    try:
        with trials.apart(torch.device("cpu")):
            for node in probe.forward:
                run.add(node)
            return tuple(bool(run.read(output)) for output in probe.outputs)
    except _UnknownError:
        return None


class _Run:
    """Tensors with an element for each pair are kept as regions, and all others for real."""

    def __init__(self, symbols: list[int], length: int) -> None:
        self._symbols, self._length = symbols, length
        self._small: dict[Tensor, torch.Tensor] = {}
        self._large: dict[Tensor, _Regions] = {}

    def _numbers(self, sizes: Any) -> list[int]:
        return [at_bounds(size, self._symbols) for size in sizes]

    def _is_large(self, tensor: Tensor) -> bool:
        return at_bounds(tensor.numel, self._symbols) >= self._length**2

    def read(self, tensor: Tensor) -> torch.Tensor:
        storage = self._small.get(tensor.storage)
        if storage is None or storage.dtype is not tensor.dtype:
            raise _UnknownError
        layout = self._numbers(tensor.sizes), self._numbers(tensor.strides)
        return storage.as_strided(*layout, at_bounds(tensor.offset, self._symbols))

    def _call(self, node: Node, convert: Callable[[Tensor], Any]) -> list[Any]:
        def argument(value: Any) -> Any:
            if isinstance(value, sympy.Expr):
                return at_bounds(value, self._symbols)
            if isinstance(value, torch.device):
                return torch.device("cpu")
            return convert(value) if isinstance(value, Tensor) else value

        return trials.call(node.op, _torch.tree_map(argument, node.args))

    def add(self, node: Node) -> None:
        result = node.outputs[0]
        if self._is_large(result):
            is_square = self._numbers(result.sizes[-2:]) == [self._length] * 2
            self._large[result] = self._compute(node) if is_square else [None] * 3
        elif node.op is aten.min.default and node.args[0].storage in self._large:
            regions = self._divide(node.args[0])
            known = [value for value in regions if value is not None]
            if len(known) < len(regions) and all(known):  # The probe's counts are zero or one.
                raise _UnknownError
            self._small[result] = torch.stack(known).min()
        else:
            for planned, made in zip(node.results, self._call(node, self.read), strict=True):
                if planned is not None:
                    layout = made.shape, self._numbers(planned.strides)
                    self._small[planned] = made.new_empty_strided(*layout).copy_(made)

    def _compute(self, node: Node) -> _Regions:
        kind = node.op.overloadpacket
        if kind is aten.full:
            return [torch.tensor(node.args[1], dtype=node.outputs[0].dtype, device="cpu")] * 3
        if kind is aten.triu and node.args[1] == 1:
            zero = torch.zeros((), dtype=node.outputs[0].dtype, device="cpu")
            return [zero, self._divide(node.args[0])[1], zero]
        if torch.Tag.pointwise not in node.op.tags and kind not in _COPIES:
            return [None] * 3
        operands = {tensor: self._divide(tensor) for tensor in node.inputs}
        found = [self._combine(node, {t: x[i] for t, x in operands.items()}) for i in range(3)]
        if (
            kind in _COMPARISONS
            and len(operands) == 2
            and self._large.keys().isdisjoint(tensor.storage for tensor in operands)
        ):
            found[:2] = self._compare(node)
        return found

    def _combine(self, node: Node, values: dict[Tensor, Any]) -> torch.Tensor | None:
        known = [value for value in values.values() if value is not None]
        absorbing = _ABSORBING.get(node.op.overloadpacket)
        if node.outputs[0].dtype is torch.bool and any(bool(x) is absorbing for x in known):
            return torch.tensor(absorbing, device="cpu")
        if len(known) < len(values):
            return None
        # With a dimension, a value takes part in type promotion as its tensor did.
        [result] = self._call(node, lambda t: values[t].reshape([1] * min(t.rank, 1)))
        return result.reshape(())  # type: ignore[no-any-return]

    def _divide(self, tensor: Tensor) -> _Regions:
        storage = tensor.storage
        if storage in self._large:
            layouts = ((t.sizes[-2:], t.strides[-2:], t.offset, t.dtype) for t in (tensor, storage))
            others = zip(tensor.sizes[:-2], tensor.strides, strict=False)
            whole = {0, *storage.strides[:-2]}
            is_aligned = len(set(layouts)) == 1 and all(n == 1 or s in whole for n, s in others)
            return self._large[storage] if is_aligned else [None] * 3
        values = torch.atleast_2d(self._distinct(tensor))
        return [_find_common(values), _find_common(values), _find_common(values[..., -1, 0])]

    def _distinct(self, tensor: Tensor) -> torch.Tensor:
        values = self.read(tensor)
        values = values[tuple(slice(1 if step == 0 else None) for step in values.stride())]
        if values.numel() >= self._length**2:
            raise _UnknownError
        return values

    def _compare(self, node: Node) -> _Regions:
        """Of a query's number with a key's. All keys of a region lie between its two extremes."""
        operands = {t: torch.atleast_2d(self._distinct(t)) for t in node.inputs}
        queries, keys = sorted(operands, key=lambda tensor: operands[tensor].shape[-1])
        if operands[queries].shape[-1] != 1 or operands[keys].shape[-2:] != (1, self._length):
            return [None, None]
        column = operands[queries].expand(*operands[queries].shape[:-2], self._length, 1)
        row, found = operands[keys].mT, []
        earlier = [extreme(row, -2)[0] for extreme in (torch.cummin, torch.cummax)]
        later = [extreme(row.flip(-2), -2)[0].flip(-2) for extreme in (torch.cummin, torch.cummax)]
        for own, (low, high) in (column, earlier), (column[..., :-1, :], later):
            low, high = (bound[..., -own.shape[-2] :, :] for bound in (low, high))
            # An equality changes between the extremes only at the query's own number.
            cases = (low, high, torch.maximum(torch.minimum(own, high), low))
            results = (self._call(node, {queries: own, keys: x}.__getitem__)[0] for x in cases)
            found.append(_find_common(torch.cat([result.flatten() for result in results])))
        return found


def _find_common(values: torch.Tensor) -> torch.Tensor | None:
    first = values.flatten()[0]
    return first if bool((values == first).all()) else None
