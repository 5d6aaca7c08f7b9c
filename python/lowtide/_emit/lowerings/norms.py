"""Layer, batch and group norm. Each standardizes over some dimensions, then scales and shifts."""

from collections.abc import Sequence

from lowtide._emit.lowerings.reductions import Rows
from lowtide._emit.lowerings.registry import Context, lowers
from lowtide._emit.scalars import Expr, load, opmath, require
from lowtide._ir.graph import Tensor
from lowtide._ir.sizes import Shape, Size, normal, product

Maybe = Tensor | None
Gradients = tuple[Expr | Tensor | None, Expr | Tensor | None, Expr | Tensor | None]


def _statistics(c: Context, rows: Rows, x: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the variance and the reciprocal of the standard deviation."""
    mean = rows.mean(c.load(x))
    centered = c.load(x) - rows.spread(mean)
    variance = rows.mean(centered * centered)
    return mean, variance, rows.per_row(1 / (load(variance) + eps).math("sqrt"))


def _row_statistics(c: Context, rows: Rows, x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The mean and the reciprocal of the standard deviation, for layer and group norm.

    Where the square of the mean overflows, PyTorch's CPU kernels give NaN. A row of zeros in its
    place would hide that a run has diverged.
    """
    mean, _, rstd = _statistics(c, rows, x, eps)
    if c.builder.device == "cuda":
        return mean, rstd
    return mean, rows.per_row(load(rstd) + load(mean) * mean * 0)


def _save(c: Context, mean: Tensor, rstd: Tensor) -> None:
    """On a CPU, the tracer gives these the type of the input. The real kernels do not round them
    if the weights are in fp32, and a mean in 16 bits would spoil every gradient.
    """
    for traced, exact in zip(c.results[1:], (mean, rstd), strict=False):
        if traced is not None and traced.dtype != exact.dtype:
            c.builder.unrounded[traced] = exact


def _restore(c: Context, traced: Tensor) -> Tensor:
    exact = c.builder.unrounded.get(traced.storage)
    is_whole = (
        exact and exact.is_contiguous and traced.is_contiguous and exact.numel == traced.numel
    )
    return exact.reshape(traced.sizes) if exact and is_whole else traced


def _standardize(c: Context, rows: Rows, x: Tensor, mean: Tensor, rstd: Tensor) -> Expr:
    return (c.load(x) - rows.spread(mean)) * rows.spread(rstd)


def _affine(value: Expr, weight: Maybe, bias: Maybe) -> Expr:
    value = value if weight is None else value * weight
    return value if bias is None else value + bias


def _input_gradient(rows: Rows, g: Expr, unit: Expr, rstd: Tensor) -> Expr:
    """Through the standardization, given the gradient `g` of its result `unit`."""
    shift, tilt = rows.spread(rows.mean(g)), rows.spread(rows.mean(g * unit))
    return (g - shift - unit * tilt) * rows.spread(rstd)


def _backward_context(c: Context, x: Tensor) -> Context:
    """Any result of a backward may be absent, so its input sets the type to compute in."""
    return Context(c.builder, [x])


@lowers("native_layer_norm")
def _layer_norm(
    c: Context, x: Tensor, shape: Shape, weight: Maybe, bias: Maybe, eps: float
) -> tuple[Expr, Expr, Expr]:
    rows = Rows(c, x, range(x.rank - len(shape), x.rank))
    mean, rstd = _row_statistics(c, rows, x, eps)
    _save(c, mean, rstd)
    value = _affine(_standardize(c, rows, x, mean, rstd), weight, bias)
    return value, rows.spread(mean), rows.spread(rstd)


@lowers("native_layer_norm_backward")
def _layer_norm_backward(
    c: Context,
    g: Tensor,
    x: Tensor,
    shape: Shape,
    mean: Tensor,
    rstd: Tensor,
    weight: Maybe,
    *_: object,
) -> Gradients:
    c, outer = _backward_context(c, x), x.rank - len(shape)
    rows = Rows(c, x, range(outer, x.rank))
    saved = _restore(c, mean), _restore(c, rstd)
    mean, rstd = (t.view(t.sizes[:outer], t.strides[:outer]) for t in saved)
    unit = _standardize(c, rows, x, mean, rstd)
    return (
        _input_gradient(rows, _affine(c.load(g), weight, None), unit, rstd),
        c.builder.reduce("add", c.load(g) * unit, x, range(outer)),
        c.builder.reduce("add", c.load(g), x, range(outer)),
    )


def _channels(c: Context, x: Tensor) -> Rows:
    return Rows(c, x, [0, *range(2, x.rank)])


def _along(rows: Rows, *vectors: Maybe) -> list[Maybe]:
    return [vector and vector.unsqueeze(*rows.dims) for vector in vectors]


def _train_batch_norm(
    c: Context, x: Tensor, weight: Maybe, bias: Maybe, eps: float
) -> tuple[Expr, Tensor, Tensor, Expr]:
    rows = _channels(c, x)
    mean, variance, rstd = _statistics(c, rows, x, eps)
    _save(c, mean, rstd)
    value = _affine(_standardize(c, rows, x, mean, rstd), *_along(rows, weight, bias))
    return value, mean, rstd, load(variance) * rows.length / normal(rows.length - 1)


@lowers("_native_batch_norm_legit.no_stats")
def _batch_norm_without_statistics(
    c: Context, x: Tensor, weight: Maybe, bias: Maybe, training: bool, _momentum: float, eps: float
) -> tuple[Expr, Tensor, Tensor]:
    require(training)
    return _train_batch_norm(c, x, weight, bias, eps)[:3]


@lowers("_native_batch_norm_legit_functional")
def _batch_norm(
    c: Context,
    x: Tensor,
    weight: Maybe,
    bias: Maybe,
    old_mean: Tensor,
    old_variance: Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Expr | Tensor, ...]:
    require(training)
    value, mean, rstd, variance = _train_batch_norm(c, x, weight, bias, eps)
    new_mean = load(mean) * momentum + c.load(old_mean) * (1 - momentum)
    return value, mean, rstd, new_mean, variance * momentum + c.load(old_variance) * (1 - momentum)


@lowers("_native_batch_norm_legit_no_training")
def _frozen_batch_norm(
    c: Context,
    x: Tensor,
    weight: Maybe,
    bias: Maybe,
    mean: Tensor,
    variance: Tensor,
    _momentum: float,
    eps: float,
) -> tuple[Expr, int, int]:
    rows = _channels(c, x)
    rstd = rows.per_row(1 / (c.load(variance) + eps).math("sqrt"))
    return _affine(_standardize(c, rows, x, mean, rstd), *_along(rows, weight, bias)), 0, 0


@lowers("native_batch_norm_backward")
def _batch_norm_backward(
    c: Context,
    g: Tensor,
    x: Tensor,
    weight: Maybe,
    running_mean: Tensor,
    running_variance: Tensor,
    mean: Tensor,
    rstd: Tensor,
    training: bool,
    eps: float,
    _wanted: Sequence[bool],
) -> Gradients:
    c = _backward_context(c, x)
    rows = _channels(c, x)
    if training:
        mean, rstd = _restore(c, mean), _restore(c, rstd)
    else:
        mean, rstd = running_mean, rows.per_row(1 / (c.load(running_variance) + eps).math("sqrt"))
    unit = _standardize(c, rows, x, mean, rstd)
    tilt, shift = rows.collapse("add", c.load(g) * unit), rows.collapse("add", c.load(g))
    value = c.load(g)
    if training:
        value = value - rows.spread(rows.per_row(load(shift) / rows.length))
        value = value - unit * rows.spread(rows.per_row(load(tilt) / rows.length))
    return _affine(value * rows.spread(rstd), *_along(rows, weight, None)), tilt, shift


class _Groups(Rows):
    """A row for each group of each sample, summed one channel at a time.

    No loop over the whole tensor then knows of the groups. Where channels lie side by side, a
    group's few would not fill a vector.
    """

    def __init__(self, c: Context, like: Tensor, groups: int) -> None:
        require(like.numel != 0)
        self.builder, self.like, self.dims = c.builder, like, list(range(2, like.rank))
        self.channels = Tensor.dense(opmath(like.dtype), like.sizes[:2])
        require(isinstance(like.sizes[1], int))
        self.grouped = self.channels.reshape((like.sizes[0], groups, like.sizes[1] // groups))
        self.length = normal(product(like.sizes[2:]) * self.grouped.sizes[2])

    def along(self, vector: Maybe) -> Maybe:
        return vector and vector.unsqueeze(*range(1, self.like.rank - 1))

    def by_channel(self, value: Expr) -> Tensor:
        return self.builder.reduce("add", value, self.like, self.dims)

    def average(self, by_channel: Expr) -> Tensor:
        sums = self.builder.keep(by_channel, self.channels).reshape(self.grouped.sizes)
        return self.per_row(load(self.builder.reduce("add", load(sums), sums, [2])) / self.length)

    def mean(self, value: Expr) -> Tensor:
        return self.average(load(self.by_channel(value)))

    def per_row(self, value: Expr) -> Tensor:
        return self.builder.store(value, Tensor.dense(value.dtype, self.grouped.sizes[:2]))

    def spread(self, per_row: Tensor) -> Expr:
        value = load(per_row.unsqueeze(2))
        repeated = self.builder.store(value, Tensor.dense(value.dtype, self.grouped.sizes))
        return super().spread(repeated.reshape(self.channels.sizes))


@lowers("native_group_norm")
def _group_norm(
    c: Context,
    x: Tensor,
    weight: Maybe,
    bias: Maybe,
    _n: Size,
    _c: Size,
    _area: Size,
    groups: int,
    eps: float,
) -> tuple[Expr | Tensor, Tensor, Tensor]:
    rows = _Groups(c, x, groups)
    mean, rstd = _row_statistics(c, rows, x, eps)
    _save(c, mean, rstd)
    unit = _standardize(c, rows, x, mean, rstd)
    return _affine(unit, rows.along(weight), rows.along(bias)), mean, rstd


@lowers("native_group_norm_backward")
def _group_norm_backward(
    c: Context,
    g: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Maybe,
    _n: Size,
    _c: Size,
    _area: Size,
    groups: int,
    _wanted: Sequence[bool],
) -> Gradients:
    """Every gradient follows from two sums over each channel of each sample."""
    c = _backward_context(c, x)
    rows, mean, rstd = _Groups(c, x, groups), _restore(c, mean), _restore(c, rstd)
    unit = _standardize(c, rows, x, mean, rstd)
    sums = [rows.by_channel(value) for value in (c.load(g) * unit, c.load(g))]
    tilt, shift = (rows.spread(rows.average(_affine(load(s), weight, None))) for s in sums)
    scaled = _affine(c.load(g), rows.along(weight), None)
    of_weight, of_bias = (c.builder.reduce("add", load(s), s, [0]) for s in sums)
    return (scaled - shift - unit * tilt) * rows.spread(rstd), of_weight, of_bias
