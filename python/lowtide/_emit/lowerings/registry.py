"""The table of lowerings."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from lowtide._emit.builder import Builder
from lowtide._emit.scalars import (
    GENERATED_TYPES,
    Expr,
    NotGeneratedError,
    Operand,
    load,
    opmath,
    require,
)
from lowtide._ir.graph import Node, Number, Tensor
from lowtide._torch import OpOverload, tree_map


@dataclass
class Context:
    """What a lowering gets ahead of the operator's own arguments."""

    builder: Builder
    results: list[Any]
    sequence: int = 0  # Of random numbers, for a dropout.

    @property
    def result(self) -> Tensor:
        return self.results[0]  # type: ignore[no-any-return]

    def load(self, value: Operand) -> Expr:
        """`value` in the type that the first result is computed in."""
        return load(value, opmath(self.result.dtype))


# It returns an expression for each result, or the result itself if it has defined it.
Lowering = TypeVar("Lowering", bound=Callable[..., Any])
_LOWERINGS: dict[OpOverload, Callable[..., Any]] = {}
# The other lowerings may compute with their Python numbers while they run.
_TAKE_NUMBERS = {getattr(torch.ops.aten, name) for name in ("add", "sub", "rsub", "mul", "div")}
# These only place elements among others, or among zeros.
_MOVES = {
    getattr(torch.ops.aten, name)
    for name in """
        cat stack clone copy constant_pad_nd slice_backward slice_scatter select_backward
        select_scatter zeros zeros_like new_zeros
    """.split()  # noqa: SIM905
}


def lowers(names: str) -> Callable[[Lowering], Lowering]:
    """Register a function for ATen overloads, given as in `"add.Tensor neg"`."""

    def register(function: Lowering) -> Lowering:
        for name in names.split():
            op = operator.attrgetter(name if "." in name else f"{name}.default")(torch.ops.aten)
            _LOWERINGS[op] = function
        return function

    return register


def has_lowering(op: OpOverload) -> bool:
    return op in _LOWERINGS


def lower(builder: Builder, node: Node) -> bool:
    """Write `node` as generated code if there is any for it. What a failure leaves is dead."""
    if _moves_complex_numbers(node):
        return _lower_as_bits(builder, node)
    try:
        require(node.outputs[0].numel != 0)
        require(all(tensor.dtype in GENERATED_TYPES for tensor in (*node.inputs, *node.outputs)))
        takes_number = any(isinstance(tensor, Number) for tensor in node.inputs)
        require(not takes_number or node.op.overloadpacket in _TAKE_NUMBERS)
        values = _LOWERINGS[node.op](Context(builder, node.results, node.sequence), *node.args)
        values = values if isinstance(values, tuple) else (values,)
        for value, result in zip(values, node.results, strict=True):
            if result is not None and value is not result:
                require(value is not None)
                builder.store(load(value, result.dtype), result)
    except NotGeneratedError:
        return False
    return True


def _moves_complex_numbers(node: Node) -> bool:
    is_complex = all(t.dtype is torch.complex64 for t in (*node.inputs, *node.outputs))
    if not is_complex or node.op.overloadpacket not in _MOVES:
        return False
    fill = node.argument("value")
    return fill is None or repr(fill) in ("0", "0.0")


def _lower_as_bits(builder: Builder, node: Node) -> bool:
    """Generated code has no complex type, but an integer of that size moves the same bits."""

    def as_bits(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return Tensor(torch.int64, value.sizes, value.strides, value.offset, value.storage)

    result = node.outputs[0]
    bits = Tensor(torch.int64, result.sizes, result.strides)
    is_lowered = lower(builder, replace(node, args=tree_map(as_bits, node.args), results=[bits]))
    if is_lowered:
        builder.define_view(result, bits)
    return is_lowered
