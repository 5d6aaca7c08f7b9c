"""The call that works out a size such as `max(n, 1)`, where `n` depends on data.

Such a size is no polynomial, so it is a symbol of its own. The call returns an empty tensor with a
dimension of that size, from which the executor sets the symbol.
"""

import functools
from collections.abc import Sequence

import sympy
import torch

from lowtide._ir.graph import Node, Tensor
from lowtide._ir.sizes import DataSymbol, Size

_formulas: dict[str, tuple[sympy.Expr, list[sympy.Symbol]]] = {}  # By their text.


def make_node(symbol: DataSymbol, formula: sympy.Expr, given: dict[sympy.Symbol, Size]) -> Node:
    """`given` has the size that each symbol of `formula` stands for."""
    names = [sympy.Symbol(f"a{index}", integer=True) for index in range(len(given))]
    formula = formula.xreplace(dict(zip(given, names, strict=True)))
    _formulas[str(formula)] = formula, names
    result = Tensor(torch.bool, (symbol - 1, 0), (1, 1))
    op = torch.ops.lowtide.derive_size.default
    return Node(op, (str(formula), list(given.values())), [result], defines=symbol)


@functools.lru_cache(maxsize=4096)
def _evaluate(text: str, values: tuple[int, ...]) -> int:
    formula, names = _formulas[text]
    return int(formula.xreplace(dict(zip(names, map(sympy.Integer, values), strict=True))))


def _derive_size(text: str, values: Sequence[int]) -> torch.Tensor:
    return torch.empty(_evaluate(text, tuple(values)), 0, dtype=torch.bool, device="cpu")


_library = torch.library.Library("lowtide", "FRAGMENT")
_library.define("derive_size(str formula, int[] values) -> Tensor")
_library.impl("derive_size", _derive_size, "CompositeExplicitAutograd")
