"""Activation functions, dropout, and their backwards."""

import math
from collections.abc import Callable

from lowtide._emit.lowerings.movement import concatenate
from lowtide._emit.lowerings.pointwise import clamp, register_simple
from lowtide._emit.lowerings.registry import Context, lowers
from lowtide._emit.scalars import Expr, load, require, uniform, where
from lowtide._ir.dtypes import HALVES
from lowtide._ir.graph import Tensor

_LEAST_COARSE_RATE = 2**-5
_TANH_SCALE, _TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _sigmoid(x: Expr) -> Expr:
    return 1 / (1 + (-x).math("exp"))


def _normal_cdf(x: Expr) -> Expr:
    return 0.5 * (1 + (x * math.sqrt(0.5)).math("erf"))


def _gelu_tanh(x: Expr) -> Expr:
    return (_TANH_SCALE * (x + _TANH_CUBIC * x * x * x)).math("tanh")


def _gelu(x: Expr, approximate: str) -> Expr:
    return 0.5 * x * (1 + _gelu_tanh(x)) if approximate == "tanh" else x * _normal_cdf(x)


def _gelu_backward(g: Expr, x: Expr, approximate: str) -> Expr:
    if approximate != "tanh":
        return g * (_normal_cdf(x) + x * (x * x * -0.5).math("exp") * math.sqrt(0.5 / math.pi))
    t = _gelu_tanh(x)
    return g * 0.5 * (1 + t + x * (1 - t * t) * _TANH_SCALE * (1 + 3 * _TANH_CUBIC * x * x))


def _silu_backward(g: Expr, x: Expr) -> Expr:
    s = _sigmoid(x)
    return g * s * (1 + x * (1 - s))


def _mish_parts(x: Expr) -> tuple[Expr, Expr]:
    """`tanh(softplus(x))` and `sigmoid(x)`, from one exponential. Beyond 20 both round to one."""
    power = clamp(x, None, 20).math("exp")
    excess = power * (power + 2)
    return excess / (excess + 2), power / (power + 1)


def _mish_backward(g: Expr, x: Expr) -> Expr:
    gate, slope = _mish_parts(x)
    return g * (gate + x * slope * (1 - gate * gate))


_FORWARDS: dict[str, Callable[..., Expr]] = {
    "relu": lambda x: where(x < 0, 0, x),
    "leaky_relu": lambda x, slope: where(x > 0, x, x * slope),
    "hardtanh": clamp,
    "hardsigmoid": lambda x: clamp(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * clamp(x + 3, 0, 6) / 6,
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "mish": lambda x: x * _mish_parts(x)[0],
    "gelu": _gelu,
}

# These take the gradient, and then forward's input or its output.
_BACKWARDS: dict[str, Callable[..., Expr]] = {
    "threshold_backward": lambda g, x, threshold: where(x <= threshold, 0, g),
    "leaky_relu_backward": lambda g, x, slope, _: where(x > 0, g, g * slope),
    "hardsigmoid_backward": lambda g, x: where((x > -3) & (x < 3), g / 6, 0),
    "sigmoid_backward": lambda g, y: g * (1 - y) * y,
    "tanh_backward": lambda g, y: g * (1 - y * y),
    "silu_backward": _silu_backward,
    "mish_backward": _mish_backward,
    "gelu_backward": _gelu_backward,
    "native_dropout_backward": lambda g, mask, scale: g * (mask * scale),
}


def _register_backward(name: str, formula: Callable[..., Expr]) -> None:
    lowers(name)(lambda c, g, x, *rest: formula(c.load(g), c.load(x), *rest))


for _name, _formula in _FORWARDS.items():
    register_simple(_name, _formula)
for _name, _formula in _BACKWARDS.items():
    _register_backward(_name, _formula)


# At a NaN, PyTorch's CPU and CUDA kernels for these two take different branches.
@lowers("hardtanh_backward")
def _hardtanh_backward(c: Context, g: Tensor, source: Tensor, low: float, high: float) -> Expr:
    x = c.load(source)
    is_flat = (x <= low) | (x >= high) if c.builder.device == "cuda" else ~((x > low) & (x < high))
    return where(is_flat, 0, c.load(g))


@lowers("hardswish_backward")
def _hardswish_backward(c: Context, tangent: Tensor, source: Tensor) -> Expr:
    g, x = c.load(tangent), c.load(source)
    is_linear = ~(x < 3) if c.builder.device == "cuda" else x >= 3
    return where(x <= -3, 0, where(is_linear, g, g * (x / 3 + 0.5)))


def _halves(c: Context, x: Tensor, dim: int, half: Tensor) -> tuple[Expr, Expr]:
    dim %= x.rank
    length = half.sizes[dim]
    return c.load(x.narrow(dim, 0, length)), _sigmoid(c.load(x.narrow(dim, length, length)))


@lowers("glu")
def _glu(c: Context, x: Tensor, dim: int) -> Expr:
    value, gate = _halves(c, x, dim, c.result)
    return value * gate


@lowers("glu_backward")
def _glu_backward(c: Context, g: Tensor, x: Tensor, dim: int) -> Expr:
    value, gate = _halves(c, x, dim, g)
    parts = (gate * g, gate * g * (1 - gate) * value)
    return concatenate(c, [c.builder.keep(part, g) for part in parts], dim)


@lowers("native_dropout")
def _dropout(c: Context, x: Tensor, p: float, train: bool | None) -> tuple[Expr, Tensor]:
    require(isinstance(p, int | float) and train is not False)
    mask = c.results[1]
    # Sixteen bits give a rate more finely than a half can tell, and eight of them share a draw.
    # No size has a say, or a symbolic graph would draw another mask than a static one.
    is_coarse = x.dtype in HALVES and _LEAST_COARSE_RATE <= p <= 1 - _LEAST_COARSE_RATE
    c.builder.store(uniform(c.sequence, mask.strides, is_coarse) >= p, mask)
    return c.load(x) * where(load(mask), c.load(1 / (1 - p) if p < 1 else 0), 0), mask
