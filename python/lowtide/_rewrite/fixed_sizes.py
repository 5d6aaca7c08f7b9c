"""Puts the numbers of one call in the place of a graph's symbols, since strips need those."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import sympy

from lowtide._ir.graph import Graph, Node, Tensor
from lowtide._ir.sizes import at_bounds, product
from lowtide._ops import convolution
from lowtide._rewrite.pipeline import Rewritten

LARGE_SAMPLE = 2**24
"""With this many elements in one sample of an activation, strips are worth a compile."""


def count_largest_sample(rewritten: Rewritten, values: Sequence[int]) -> int:
    """Of the convolutions with symbolic sides. Zero unless a call knows all its symbols."""
    nodes = rewritten.graph.forward
    if rewritten.skip or any(node.defines is not None for node in nodes):
        return 0
    results = (node.outputs[0] for node in filter(convolution.is_convolution, nodes))
    samples = (t.sizes[1:] for t in results if not isinstance(product(t.sizes[2:]), int))
    return max((at_bounds(product(sizes), values) for sizes in samples), default=0)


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

    return dataclasses.replace(convert(rewritten), is_fixed=True)  # type: ignore[no-any-return]
