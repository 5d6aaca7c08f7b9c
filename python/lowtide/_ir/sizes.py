"""Sizes as polynomials over a graph's symbols, and the symbols' values in a call."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import sympy
import torch

from lowtide import _torch
from lowtide._errors import UnplannableError

Size: TypeAlias = int | sympy.Expr
Shape: TypeAlias = tuple[Size, ...]
Room: TypeAlias = dict[sympy.Expr, int]  # A bound for each of PyTorch's own symbols.

# A declared bound further than this above the traced size is taken for no bound at all.
_PLAUSIBLE_GROWTH = 64
_EXPECTED = "_lowtide_expected_sizes"


def normal(size: Size) -> Size:
    """The form in which equal sizes compare equal."""
    if isinstance(size, int):
        return int(size)  # PyTorch takes a bool for a number.
    size = sympy.expand(size)
    return int(size) if size.is_Integer else size


class Symbol(sympy.Symbol):  # type: ignore[misc]
    """A size that may change from call to call. It knows its value in the call that was traced."""

    position: int
    traced: int

    def __new__(cls, position: int, traced: int) -> "Symbol":
        # Not through sympy's cache, which would give one object to the symbols of all graphs.
        symbol: Symbol = cls.__xnew__(cls, f"s{position}", integer=True, positive=True)
        symbol.position, symbol.traced = position, traced
        return symbol

    def __getnewargs_ex__(self) -> tuple[tuple[int, int], dict[str, Any]]:
        return (self.position, self.traced), {}

    def _hashable_content(self) -> tuple[Any, ...]:
        return self.name, self.traced


def product(sizes: Iterable[Size]) -> Size:
    return normal(math.prod(sizes))


def spell(size: Size) -> str:
    size = normal(size)
    if isinstance(size, int):
        return str(size)
    terms = []
    for term in size.as_ordered_terms():
        coefficient, monomial = term.as_coeff_Mul()
        powers = monomial.as_powers_dict().items() if monomial != 1 else ()
        factors = [str(symbol) for symbol, power in powers for _ in range(power)]
        terms.append(" * ".join([str(coefficient), *factors]))
    return " + ".join(terms)


@dataclass(frozen=True)
class _Source:
    """Where a call's arguments hold the value of one of PyTorch's symbols."""

    argument: int
    reader: str | None  # A method of the tensor, or None if the argument is the value.
    position: tuple[int, ...]
    bound: int | None
    traced: int

    def read(self, args: Sequence[Any]) -> int:
        value = args[self.argument]
        return int(value if self.reader is None else getattr(value, self.reader)(*self.position))


class Symbols:
    """Maps PyTorch's size expressions to polynomials. What is no polynomial becomes a symbol."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        self._sources: dict[sympy.Expr, _Source] = {}
        self._symbols: dict[sympy.Expr, Symbol] = {}
        self._converted: dict[sympy.Expr, Size] = {}
        self._places: dict[sympy.Expr, list[tuple[int, int]]] = {}  # Arguments, and dimensions.
        self.offsets: dict[int, int] = {}
        """The arguments that must start where they were traced to in their storages."""
        for argument, value in enumerate(inputs):
            self._offer(value, argument, None)
            if isinstance(value, torch.Tensor) and value.layout == torch.strided:
                self._offer(value.storage_offset(), argument, "storage_offset")
                for dim in range(value.dim()):
                    self._offer(value.size(dim), argument, "size", dim)
                    self._offer(value.stride(dim), argument, "stride", dim)

    def _offer(self, value: object, argument: int, reader: str | None, *position: int) -> None:
        if isinstance(value, torch.SymInt) and _torch.expression(value).is_Symbol:
            source = _Source(
                argument, reader, position, _torch.declared_bound(value), _torch.traced_value(value)
            )
            self._sources.setdefault(_torch.expression(value), source)
            if reader == "size":
                self._places.setdefault(_torch.expression(value), []).append((argument, *position))  # type: ignore[arg-type]

    def _find_expected(self, key: sympy.Expr, args: Sequence[Any]) -> int | None:
        """The bound that `expect_growth` has given to a symbol."""
        places = ((getattr(args[i], _EXPECTED, ()), dim) for i, dim in self._places.get(key, ()))
        return max((bounds[dim] for bounds, dim in places if dim < len(bounds)), default=None)

    def check(self, value: torch.SymInt | torch.SymFloat) -> None:
        if not _torch.expression(value).free_symbols <= self._sources.keys():
            raise UnplannableError("a size depends on the values in a tensor")

    def convert(self, value: int | torch.SymInt) -> Size:
        if isinstance(value, int):
            return value
        expression = _torch.expression(value)
        if expression not in self._converted:
            self.check(value)
            self._converted[expression] = normal(self._polynomial(expression))
        return self._converted[expression]

    def _polynomial(self, expression: sympy.Expr) -> sympy.Expr:
        if expression.is_Integer:
            return expression
        if isinstance(expression, _torch.MAXIMA) and expression.args[0] == 1:
            # PyTorch writes strides so in case of an empty tensor, and Dynamo specializes on those.
            return self._polynomial(expression.func(*expression.args[1:]))
        is_power = expression.is_Pow and expression.exp.is_Integer and expression.exp > 0
        is_whole = all(arg.is_integer for arg in expression.args)
        if (expression.is_Add or expression.is_Mul or is_power) and is_whole:
            return expression.func(*map(self._polynomial, expression.args))
        # Symbols are at least 1, so what can be less gets a shifted one.
        traced = expression.xreplace(_numbers({k: s.traced for k, s in self._sources.items()}))
        shift = max(1 - int(traced), int(isinstance(expression, _torch.REMAINDERS)))
        symbol = Symbol(len(self._symbols), int(traced) + shift)
        return self._symbols.setdefault(expression + shift, symbol) - shift

    def _evaluate(self, sources: dict[sympy.Expr, int]) -> list[int]:
        numbers = _numbers(sources)
        return [int(expression.xreplace(numbers)) for expression in self._symbols]

    def _read(self, args: Sequence[Any]) -> dict[sympy.Expr, int]:
        return {key: source.read(args) for key, source in self._sources.items()}

    def real(self, expression: sympy.Expr, args: Sequence[Any]) -> float:
        """The value in a call of one of PyTorch's own expressions."""
        return float(expression.xreplace(_numbers(self._read(args))))

    def values(self, args: Sequence[Any]) -> list[int]:
        """The value of each symbol in a call."""
        values = self._evaluate(self._read(args))
        if any(value < 1 for value in values):
            raise UnplannableError("a symbolic size is zero or negative")
        if any(args[index].storage_offset() != offset for index, offset in self.offsets.items()):
            raise UnplannableError("as_strided addresses an input that has moved in its storage")
        return values

    def propose_bounds(
        self, args: Sequence[Any], earlier: Room, growth: int
    ) -> list[tuple[Room, list[int]]]:
        """Bounds that cover a call, from the roomiest to the call's own sizes.

        The first are as declared, or powers of two. One that a call outgrows rises by `growth`.
        """
        sizes = self._read(args)
        roomiest, rounded = {}, {}
        for key, value in sizes.items():
            declared = self._find_expected(key, args) or self._sources[key].bound
            last = earlier.get(key, 0)
            rounded[key] = min(1 << max(value - 1, 0).bit_length(), declared or 2**62)
            roomiest[key] = max(rounded[key], last if value <= last else growth * last)
            if declared is not None and declared <= _PLAUSIBLE_GROWTH * value:
                roomiest[key] = declared
        snug = {key: min(value + value // 8, rounded[key]) for key, value in sizes.items()}
        values = self.values(args)
        return [
            (room, list(map(max, self._evaluate(room), values)))
            for room in (roomiest, rounded, snug, sizes)
        ]


def expect_growth(tensor: torch.Tensor, bounds: Sequence[int]) -> None:
    """Say how large an argument's first dimensions may get. A larger call is compiled anew."""
    setattr(tensor, _EXPECTED, tuple(bounds))


def _numbers(values: dict[sympy.Expr, int]) -> dict[sympy.Expr, sympy.Expr]:
    return {symbol: sympy.Integer(value) for symbol, value in values.items()}


def at_bounds(size: Size, bounds: Sequence[int]) -> int:
    if isinstance(size, int):
        return size
    return int(size.xreplace({s: bounds[s.position] for s in size.free_symbols}))


def as_traced(size: Size) -> int:
    """Its value in the call that was traced."""
    if isinstance(size, int):
        return size
    return int(size.xreplace({symbol: symbol.traced for symbol in size.free_symbols}))


@functools.lru_cache(maxsize=4096)
def by_growth(size: Size) -> tuple[int, ...]:
    """A key that sorts sizes as they lie once all the symbols are equal, and large enough.

    Each stride of a dense layout divides the next, so this order of them holds at every size.
    """
    if isinstance(size, int):
        return 0, size
    same = sympy.Dummy()
    terms = sympy.Poly(size.xreplace(dict.fromkeys(size.free_symbols, same)), same).all_coeffs()
    return len(terms) - 1, *map(int, terms)


def cover(sizes: Iterable[Size]) -> Size:
    """A size that is at least each of these, whatever the symbols are."""
    terms = [sympy.sympify(normal(size)).as_coefficients_dict() for size in sizes]
    monomials = {monomial for each in terms for monomial in each}
    return normal(sum(max(each.get(m, 0) for each in terms) * m for m in monomials))
