"""Arithmetic, comparisons, casts and constants."""

import math
from collections.abc import Callable
from typing import Any

import torch

from lowtide._emit.lowerings.registry import Context, lowers
from lowtide._emit.scalars import Expr, Operand, index, load, opmath, position, require, where
from lowtide._ir.dtypes import FLOATS
from lowtide._ir.graph import Tensor
from lowtide._ir.sizes import Size


def _scaled(c: Context, value: Operand, factor: Operand) -> Expr:
    return c.load(value) if factor == 1 else c.load(value) * factor


@lowers("add.Tensor add.Scalar")
def _add(c: Context, a: Operand, b: Operand, alpha: Operand) -> Expr:
    return c.load(a) + _scaled(c, b, alpha)


@lowers("sub.Tensor sub.Scalar")
def _sub(c: Context, a: Operand, b: Operand, alpha: Operand) -> Expr:
    return c.load(a) - _scaled(c, b, alpha)


@lowers("rsub.Tensor rsub.Scalar")
def _rsub(c: Context, a: Operand, b: Operand, alpha: Operand) -> Expr:
    return _sub(c, b, a, alpha)


@lowers("addcmul")
def _addcmul(c: Context, a: Operand, b: Operand, d: Operand, value: Operand) -> Expr:
    return c.load(a) + _scaled(c, b, value) * d


@lowers("addcdiv")
def _addcdiv(c: Context, a: Operand, b: Operand, d: Operand, value: Operand) -> Expr:
    return c.load(a) + _scaled(c, b, value) / d


def maximum(a: Expr, b: Operand) -> Expr:
    """Like PyTorch's, it is NaN if either is."""
    b = load(b, a.dtype)
    return where((a < b) | b.compare("ne", b), b, a)


def minimum(a: Expr, b: Operand) -> Expr:
    b = load(b, a.dtype)
    return where((a > b) | b.compare("ne", b), b, a)


def clamp(x: Expr, low: "Operand | None", high: "Operand | None") -> Expr:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def _sign(x: Expr) -> Expr:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _log1p(x: Expr) -> Expr:
    """`1 + x` rounds, and the quotient corrects the logarithm by as much."""
    near = 1 + x
    log = near.math("log")
    is_exact = (near - 1).compare("eq", x)
    return where(near.compare("eq", 1), x, where(is_exact, log, log * (x / (near - 1))))


def _expm1(x: Expr) -> Expr:
    """Near zero, `exp(x) - 1` would cancel, and the series takes over."""
    require(x.dtype is torch.float32)
    series = 1 + x * (1 / 7)
    for n in range(6, 1, -1):
        series = 1 + x * (1 / n) * series
    return where(x.apply("math.absf") < 0.35, x * series, x.math("exp") - 1)


_SIMPLE: dict[str, Callable[..., Expr]] = {
    "mul.Tensor mul.Scalar": lambda a, b: a * b,
    "div.Tensor div.Scalar": lambda a, b: a / b,
    "neg": lambda x: -x,
    "abs": lambda x: x.apply("math.absf") if x.dtype in FLOATS else where(x < 0, -x, x),
    "sign sgn": _sign,
    "log1p": _log1p,
    "expm1": _expm1,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.math("sqrt"),
    "maximum clamp_min clamp_min.Tensor": maximum,
    "minimum clamp_max clamp_max.Tensor": minimum,
    "clamp clamp.Tensor": clamp,
    "bitwise_and.Tensor bitwise_and.Scalar": lambda a, b: a & b,
    "bitwise_or.Tensor bitwise_or.Scalar": lambda a, b: a | b,
    "bitwise_not": lambda x: ~x,
    "logical_and": lambda a, b: a & b,
    "logical_or": lambda a, b: a | b,
    "logical_not": lambda x: ~x,
}


def register_simple(names: str, formula: Callable[..., Expr]) -> None:
    """The formula gets the first argument as an expression, and the others as they are."""
    lowers(names)(lambda c, first, *rest: formula(c.load(first), *rest))


def _register_function(name: str) -> None:
    register_simple(name, lambda x: x.math(name))


def _register_comparison(relation: str) -> None:
    @lowers(f"{relation}.Tensor {relation}.Scalar")
    def compare(c: Context, a: Tensor, b: Operand) -> Expr:
        common = torch.result_type(_stand_in(a), _stand_in(b))
        return load(a, common).to(opmath(common)).compare(relation, load(b, common))


@lowers("isnan")
def _isnan(c: Context, x: Tensor) -> Expr:
    return load(x).compare("ne", load(x))


def _stand_in(value: Operand) -> Any:
    """Something that takes part in type promotion as `value` does."""
    if isinstance(value, Tensor):
        return torch.empty([1] * min(value.rank, 1), dtype=value.dtype, device="meta")
    return value if isinstance(value, int | float) else 0


for _names, _formula in _SIMPLE.items():
    register_simple(_names, _formula)
for _name in ("sqrt", "exp", "log", "tanh", "erf", "sin", "cos"):
    _register_function(_name)
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _register_comparison(_name)


@lowers("pow.Tensor_Scalar")
def _pow(c: Context, base: Tensor, exponent: float) -> Expr:
    x = c.load(base)
    require(exponent in (-2, -1, -0.5, 0.5, 1, 2, 3))
    power = (
        x.math("sqrt") if abs(exponent) == 0.5 else math.prod([x] * int(abs(exponent) - 1), start=x)
    )
    return power if exponent > 0 else 1 / power


@lowers("where.self")
def _where(c: Context, condition: Tensor, a: Operand, b: Operand) -> Expr:
    return where(load(condition, torch.bool), c.load(a), c.load(b))


@lowers("masked_fill.Scalar masked_fill.Tensor")
def _masked_fill(c: Context, x: Tensor, mask: Tensor, value: Operand) -> Expr:
    return _where(c, mask, value, x)


@lowers("tril")
def _tril(c: Context, x: Tensor, diagonal: Size) -> Expr:
    return where(position((-1, 1)) <= diagonal, c.load(x), 0)


@lowers("triu")
def _triu(c: Context, x: Tensor, diagonal: Size) -> Expr:
    return where(position((-1, 1)) >= diagonal, c.load(x), 0)


@lowers("eye eye.m")
def _eye(c: Context, *_: object) -> Expr:
    """PyTorch's decomposition counts in unsigned types, which have no generated code."""
    return position((-1, 1)).compare("eq", 0)


@lowers("_to_copy clone lift_fresh_copy")
def _convert(c: Context, x: Tensor, *_: object) -> Expr:
    return load(x, c.result.dtype)


@lowers("copy fill.Scalar fill.Tensor full full_like")
def _second_argument(c: Context, _like: object, value: Operand, *_: object) -> Expr:
    return load(value, c.result.dtype)


@lowers("new_full")
def _new_full(c: Context, _like: Tensor, _sizes: object, value: Operand, *_: object) -> Expr:
    return load(value, c.result.dtype)


@lowers("scalar_tensor")
def _scalar_tensor(c: Context, value: Operand, *_: object) -> Expr:
    return load(value, c.result.dtype)


@lowers("zeros zeros_like new_zeros zero empty.memory_format empty_like new_empty")
def _zeros(c: Context, *_: object) -> Expr:
    return c.load(0)


@lowers("ones ones_like new_ones")
def _ones(c: Context, *_: object) -> Expr:
    return c.load(1)


@lowers("arange")
def _arange(c: Context, *_: object) -> Expr:
    return index(0, 1)


@lowers("arange.start")
def _arange_from(c: Context, start: Size, *_: object) -> Expr:
    return _arange_by(c, start, None, 1)


@lowers("arange.start_step")
def _arange_by(c: Context, start: Size, _end: object, step: Size, *_: object) -> Expr:
    require(not isinstance(start, float) and not isinstance(step, float))
    return position((step,), start)
