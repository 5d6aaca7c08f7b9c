"""Reads the decomposition of an operator that Lowtide has no code for.

A library call keeps its operands and results whole and apart. Its parts fuse with their neighbours,
stream with them, and take no hidden workspace. The operator itself stays in the graph until the
last rewrite, since eager PyTorch does run it, and its name says more than its parts do.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from lowtide import _torch
from lowtide._ir.dtypes import HALVES, INTEGERS
from lowtide._ir.graph import Node, Number, Tensor
from lowtide._ir.sizes import by_growth
from lowtide._ops import indexed, operators, window_pieces
from lowtide._torch import decompositions
from lowtide._trace.values import Values

aten = torch.ops.aten

# Generated code has no transcendental functions in double precision.
_TYPES = {*HALVES, torch.float32, *INTEGERS, torch.bool}
# Its kernel refuses values that are no probabilities, and its decomposition does not.
_CHECKS_VALUES = aten.binary_cross_entropy.default


def read_parts(
    reader: Values, source: fx.Node, whole: Node, is_core: Callable[[_torch.OpOverload], bool]
) -> tuple[Node, ...]:
    """`whole` is what `reader` has made of `source`."""
    if not _is_worth_trying(whole):
        return ()
    known: dict[int, Tensor] = {}  # By the `id` of each fake tensor.

    def fetch(operand: fx.Node) -> Any:
        value = operand.meta.get("val")
        if isinstance(value, torch.Tensor):
            value = value.as_strided(value.shape, value.stride(), value.storage_offset())
            known[id(value)] = reader.values[operand]
        return value

    def translate(value: Any) -> Any:
        return _torch.tree_map(lambda x: known[id(x)] if torch.is_tensor(x) else x, value)

    fakes = _torch.tree_leaves(source.meta["val"])
    like: Any = next(filter(torch.is_tensor, fakes))
    with like.fake_mode, torch.no_grad():
        args, kwargs = fx.map_arg((source.args, source.kwargs), fetch)
    found = decompositions.decompose(
        whole.op, args, kwargs, lambda op: is_core(op) or operators.is_view(op), like
    )
    if found is None:
        return ()
    nodes = []
    for op, given, named, result in found[0]:
        tensors = filter(torch.is_tensor, _torch.tree_leaves((given, named)))
        if any(id(tensor) not in known for tensor in tensors):  # Such as a constant of its own.
            return ()
        names = (formal.name for formal in _torch.schema(op).arguments)
        floats = (x for x in _torch.tree_leaves((given, named)) if isinstance(x, torch.SymFloat))
        if not all(reader.symbols.is_of_arguments(_torch.expression(x)) for x in floats):
            return ()
        operands = reader.arguments(op, translate(dict(zip(names, given, strict=False)) | named))
        base = operands[0].storage if operators.is_view(op) else None
        made = {id(fake): reader.new_tensor(fake, base) for fake in _torch.tree_leaves(result)}
        known |= made
        if base is None:
            nodes.append(replace(whole, op=op, args=operands, results=list(made.values())))
    for value, result in zip(_torch.tree_leaves(found[1]), whole.results, strict=True):
        if result is not None:
            part = known.get(id(value))
            if part is None or part.sizes != result.sizes:
                return ()
            copy = part, result.dtype, None, None, None, False, None
            nodes.append(replace(whole, op=aten._to_copy.default, args=copy, results=[result]))
    return tuple(nodes) if _is_no_worse(nodes, whole) else ()


def _is_worth_trying(node: Node) -> bool:
    tensors = (*node.inputs, *node.outputs)
    return (
        operators.effect(node) == "pure"
        and not operators.is_product(node)
        and node.op is not _CHECKS_VALUES
        and not node.touches_host
        and node.outputs[0].numel != 0
        and all(t.dtype in _TYPES and not isinstance(t, Number) for t in tensors)
    )


def _is_no_worse(parts: list[Node], whole: Node) -> bool:
    """Some decompositions trade work for simplicity, as a `cumsum` by a square mask does.

    A pool's backward by a scatter could not run in strips.
    """

    def count(node: Node) -> tuple[int, ...]:
        return max(by_growth(tensor.numel) for tensor in (*node.inputs, *node.outputs))

    return all(
        count(part) <= count(whole)
        and operators.effect(part) == "pure"
        and not (part.op in indexed.SCATTERS and whole.op in window_pieces.AXES)
        and not part.touches_host
        and all(result.dtype in _TYPES for result in part.outputs)
        for part in parts
    )
