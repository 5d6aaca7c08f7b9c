"""Puts the numbers of one call in the place of a graph's symbols, since strips need those."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import sympy

from lowtide._ir.graph import Graph, Node, Tensor
from lowtide._ir.sizes import at_bounds
from lowtide._ops import convolution
from lowtide._rewrite.pipeline import Rewritten


def may_gain(rewritten: Rewritten) -> bool:
    """Whether a convolution has symbolic sides, and all the symbols are known before a call."""
    nodes = rewritten.graph.forward
    sides = (
        n for node in filter(convolution.is_convolution, nodes) for n in node.args[0].sizes[2:]
    )
    is_known = rewritten.skip is None and all(node.defines is None for node in nodes)
    return is_known and not all(isinstance(side, int) for side in sides)


def fix(rewritten: Rewritten, values: Sequence[int]) -> Rewritten:
    made: dict[int, Any] = {}

    def convert(value: Any) -> Any:
        if isinstance(value, sympy.Expr):
            return at_bounds(value, values)
        if isinstance(value, list | tuple | frozenset):
            return type(value)(map(convert, value))
        if isinstance(value, dict):
            return {key: convert(item) for key, item in value.items()}
        if not isinstance(value, Rewritten | Graph | Node | Tensor):
            return value
        if id(value) not in made:
            names = (field.name for field in dataclasses.fields(value))
            changes = {name: convert(getattr(value, name)) for name in names}
            made[id(value)] = dataclasses.replace(value, **changes)
        return made[id(value)]

    return convert(rewritten)  # type: ignore[no-any-return]
