"""What a graph knows of a function that it calls whole: the operands, and the results' sizes."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from lowtide._torch import recording
from lowtide._torch.recording import Lines, Recording, Result, Settings, UnrecordableError

Numbers = tuple[int, ...]  # The sizes of each tensor in a call, and then its symbolic integers.

_MOST_RECORDINGS = 256


class Operand(NamedTuple):
    """A tensor that the function takes, but for its sizes."""

    dtype: torch.dtype
    device: torch.device
    rank: int
    requires_grad: bool


@dataclass(eq=False)
class Outline:
    """It holds for the numbers that it `accepts`."""

    bind: Callable[[list[Tensor], list[int]], Callable[[], Any]]  # Gives the call, with these.
    operands: list[Operand]
    settings: Settings
    lines: Lines  # Those that Dynamo has traced, and found to be free of side effects.
    traced: Numbers
    orders: list[list[int]]  # For each result, its dimensions from the outermost in memory.
    results: list[Result] = field(init=False)
    _form: Any = field(init=False)
    _formulas: list[list[sympy.Expr]] = field(init=False)

    def settle(self, guesses: list[list[list[sympy.Expr]]], others: Sequence[Numbers]) -> None:
        """For each size of each result, take the first guess that holds in all these calls too."""
        first = self.record(self.traced)
        seen = {self.traced: first}
        for numbers in others:
            with contextlib.suppress(UnrecordableError):
                seen[numbers] = self.record(numbers)
        self.results, self._form = first.results, first.form
        ranks = list(map(len, guesses))
        if not all(self._is_alike(r) and [*map(len, r.shapes)] == ranks for r in seen.values()):
            raise UnrecordableError("what it returns depends on a size")

        def choose(index: int, dim: int) -> sympy.Expr:
            for guess in guesses[index][dim]:
                if all(evaluate(guess, n) == found.shapes[index][dim] for n, found in seen.items()):
                    return guess
            raise UnrecordableError("no formula gives the size of a result")

        self._formulas = [[choose(i, dim) for dim in range(rank)] for i, rank in enumerate(ranks)]

    def accepts(self, numbers: Numbers) -> bool:
        try:
            found = self.record(numbers)
        except UnrecordableError:
            return False
        return self._is_alike(found) and found.shapes == self.find_shapes(numbers)

    def _is_alike(self, found: Recording) -> bool:
        return bool(found.results == self.results and found.form == self._form)

    def find_shapes(self, numbers: Sequence[Any]) -> list[tuple[Any, ...]]:
        return [tuple(evaluate(size, numbers) for size in shape) for shape in self._formulas]

    def record(self, numbers: Numbers) -> Recording:
        return _record(self, numbers)

    def split(self, numbers: Numbers) -> tuple[list[Numbers], list[int]]:
        rest = iter(numbers)
        return [tuple(itertools.islice(rest, each.rank)) for each in self.operands], list(rest)

    def make_operands(self, numbers: Numbers) -> list[Tensor]:
        pairs = zip(self.split(numbers)[0], self.operands, strict=True)
        return [
            torch.empty(shape, dtype=each.dtype, device=each.device).requires_grad_(
                each.requires_grad
            )
            for shape, each in pairs
        ]


@functools.lru_cache(maxsize=_MOST_RECORDINGS)
def _record(outline: Outline, numbers: Numbers) -> Recording:
    try:
        with recording.on_fakes(), outline.settings.applied():
            operands = outline.make_operands(numbers)
            call = outline.bind(operands, outline.split(numbers)[1])
            return Recording(call, operands, outline.lines)
    except Exception as error:  # If it is the function's own, a plain trace raises it again.
        raise UnrecordableError(str(error)) from error


@functools.cache
def name_number(place: int) -> sympy.Symbol:
    """Formulas are written in these."""
    return sympy.Symbol(f"n{place}", integer=True, nonnegative=True)


def evaluate(formula: sympy.Expr, numbers: Sequence[Any]) -> Any:
    """The numbers may be symbolic."""
    if formula.is_Integer:
        return int(formula)
    values = {name_number(place): number for place, number in enumerate(numbers)}
    return sympy_interp(PythonReferenceAnalysis, values, formula)
