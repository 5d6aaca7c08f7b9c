"""Expressions over the elements of tensors, from which the bodies of kernels are written."""

from dataclasses import dataclass
from typing import TypeAlias

import torch

from lowtide._emit import mlir
from lowtide._ir.dtypes import ELEMENT_TYPES, FLOATS, HALVES, INTEGERS
from lowtide._ir.graph import Tensor
from lowtide._ir.sizes import Shape, Size

GENERATED_TYPES = (*FLOATS, *INTEGERS, torch.bool)

Operand: TypeAlias = "Expr | Tensor | float | Size"


class NotGeneratedError(Exception):
    """This use of an operator has no generated code, and stays a library call."""


def require(condition: object) -> None:
    if not condition:
        raise NotGeneratedError


def opmath(dtype: torch.dtype) -> torch.dtype:
    """The type in which PyTorch computes values of `dtype`."""
    return torch.float32 if dtype in HALVES else dtype


@dataclass(eq=False)
class Expr:
    """One scalar op. Tensors broadcast against the loops from the last dimension, as in NumPy."""

    dtype: torch.dtype
    template: str = ""  # Formatted with the names of `operands`, and `at`.
    operands: tuple["Expr", ...] = ()
    tensor: Tensor | None = None  # For an element of a tensor.
    at: tuple[Shape, Size] | None = None  # Coefficients of the last loops, and an offset.

    @property
    def type(self) -> str:
        return ELEMENT_TYPES[self.dtype]

    def to(self, dtype: torch.dtype) -> "Expr":
        if dtype is self.dtype:
            return self
        require(dtype in GENERATED_TYPES)
        if torch.float32 not in (self.dtype, dtype) and (self.dtype in HALVES or dtype in HALVES):
            return self.to(torch.float32).to(dtype)
        if dtype is torch.bool:
            return self.compare("ne", 0)
        widens = dtype.itemsize > self.dtype.itemsize
        if self.dtype in FLOATS:
            name = "fptosi" if dtype in INTEGERS else "extf" if widens else "truncf"
        elif self.dtype is torch.bool:
            name = "uitofp" if dtype in FLOATS else "extui"
        else:
            name = "sitofp" if dtype in FLOATS else "extsi" if widens else "trunci"
        return Expr(dtype, f"arith.{name} {{0}} : {self.type} to {ELEMENT_TYPES[dtype]}", (self,))

    def apply(self, name: str, *others: Operand) -> "Expr":
        operands = (self, *(load(other, self.dtype) for other in others))
        names = ", ".join(f"{{{index}}}" for index in range(len(operands)))
        return Expr(self.dtype, f"{name} {names} : {self.type}", operands)

    def _arithmetic(self, stem: str, other: Operand) -> "Expr":
        require(self.dtype is not torch.bool)
        return self.apply(f"arith.{stem}{'f' if self.dtype in FLOATS else 'i'}", other)

    def math(self, name: str) -> "Expr":
        # The polynomials behind the transcendental functions have single precision.
        require(self.dtype is torch.float32 or (self.dtype is torch.float64 and name == "sqrt"))
        return self.apply(f"math.{name}")

    def compare(self, relation: str, other: Operand) -> "Expr":
        if self.dtype in FLOATS:
            name = f"cmpf {'u' if relation == 'ne' else 'o'}{relation}"
        else:
            sign = "" if relation in ("eq", "ne") else "u" if self.dtype is torch.bool else "s"
            name = f"cmpi {sign}{relation}"
        compared = self.apply(f"arith.{name},", other)
        compared.dtype = torch.bool
        return compared

    def __add__(self, other: Operand) -> "Expr":
        return self._arithmetic("add", other)

    def __sub__(self, other: Operand) -> "Expr":
        return self._arithmetic("sub", other)

    def __mul__(self, other: Operand) -> "Expr":
        return self._arithmetic("mul", other)

    def __truediv__(self, other: Operand) -> "Expr":
        require(self.dtype in FLOATS)
        return self.apply("arith.divf", other)

    def __radd__(self, other: float) -> "Expr":
        return self + other

    def __rsub__(self, other: float) -> "Expr":
        return load(other, self.dtype) - self

    def __rmul__(self, other: float) -> "Expr":
        return self * other

    def __rtruediv__(self, other: float) -> "Expr":
        return load(other, self.dtype) / self

    def __neg__(self) -> "Expr":
        return self.apply("arith.negf") if self.dtype in FLOATS else 0 - self

    def __and__(self, other: Operand) -> "Expr":
        return self.apply("arith.andi", other)

    def __or__(self, other: Operand) -> "Expr":
        return self.apply("arith.ori", other)

    def __invert__(self) -> "Expr":
        return self.apply("arith.xori", -1)

    def __lt__(self, other: Operand) -> "Expr":
        return self.compare("lt", other)

    def __le__(self, other: Operand) -> "Expr":
        return self.compare("le", other)

    def __gt__(self, other: Operand) -> "Expr":
        return self.compare("gt", other)

    def __ge__(self, other: Operand) -> "Expr":
        return self.compare("ge", other)


def load(value: Operand, dtype: torch.dtype | None = None) -> Expr:
    """Make `value` an expression of `dtype`, by default of the type that it is computed in."""
    if isinstance(value, Tensor):
        require(value.dtype in GENERATED_TYPES)
        return Expr(value.dtype, tensor=value).to(dtype or opmath(value.dtype))
    if isinstance(value, Expr):
        return value.to(dtype or value.dtype)
    assert dtype is not None
    if not isinstance(value, int | float):
        return position((), value).to(dtype)
    if dtype in HALVES:
        return load(value, torch.float32).to(dtype)
    require(dtype in GENERATED_TYPES)
    if dtype in INTEGERS:
        require(torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max)
    return Expr(dtype, f"arith.constant {mlir.number(value, dtype)}")


def where(condition: Expr, chosen: Operand, otherwise: Operand) -> Expr:
    """At least one of the two values must be an expression."""
    dtype = next(value.dtype for value in (chosen, otherwise) if isinstance(value, Expr))
    operands = (condition, load(chosen, dtype), load(otherwise, dtype))
    return Expr(dtype, f"arith.select {{0}}, {{1}}, {{2}} : {ELEMENT_TYPES[dtype]}", operands)


def position(coefficients: Shape, offset: Size = 0) -> Expr:
    return Expr(torch.int64, "tide.index {at}", at=(coefficients, offset))


def index(dim: int, rank: int) -> Expr:
    return position(tuple(int(other == dim % rank) for other in range(rank)))


def uniform(sequence: int, strides: Shape, is_coarse: bool = False) -> Expr:
    template = f"tide.random {sequence} at {{at}}{' coarse' if is_coarse else ''}"
    return Expr(torch.float32, template, at=(strides, 0))
