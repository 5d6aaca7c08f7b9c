"""A stack of recurrent layers as two pure operators, which work in stretches of time.

The library's own kernels save a dozen values for each step. Forward here runs them on one stretch
after another, and keeps only the states at the borders. Backward makes each stretch again from its
border, last first, and differentiates that alone.

Time is dimension 0 and the samples are dimension 1. A state has the layers in dimension 0, and its
borders are stacked ahead of those, in the order in which they are reached. They have the samples
in groups, so that a loop over samples cuts only between those.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowtide._torch import recurrent

_SETTINGS = "str mode, bool has_biases, bool reverse, int stretch, int group"


class Settings(NamedTuple):
    """The last arguments of both operators."""

    mode: str  # A key of `recurrent.KERNELS`.
    has_biases: bool
    reverse: bool  # Whether it runs from the last step to the first.
    stretch: int  # In steps.
    group: int  # In samples. It divides their number.

    def list_stretches(self, steps: int) -> list[slice]:
        stretches = [slice(start, start + self.stretch) for start in range(0, steps, self.stretch)]
        return stretches[::-1] if self.reverse else stretches

    def orient(self, sequence: Tensor) -> Tensor:
        return sequence.flip(0) if self.reverse else sequence.contiguous()

    def prepare(self, weights: Sequence[Tensor], states: Sequence[Tensor]) -> list[Tensor]:
        if not recurrent.uses_cudnn(weights[0]):
            return [weight.detach() for weight in weights]
        layers, width, hidden = states[0].shape[0], states[0].shape[-1], states[-1].shape[-1]
        projected = width if width != hidden else 0
        return recurrent.flatten_weights(self.mode, weights, layers, hidden, projected)

    def run(self, source: Tensor, states: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
        """The output, and then the states."""
        hidden, layers = states if self.mode == "lstm" else states[0], len(states[0])
        options = self.has_biases, layers, 0.0, torch.is_grad_enabled(), False, False
        return list(recurrent.KERNELS[self.mode](source, hidden, weights, *options))


def _allocate_results(
    source: Tensor, states: list[Tensor], weights: list[Tensor], keeps: bool, *rest: Any
) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    # With the last border too, their number is never 1, which PyTorch would specialize on.
    settings = Settings(*rest)
    count = (source.shape[0] + 2 * settings.stretch - 1) // settings.stretch
    groups = source.shape[1] // settings.group, settings.group
    return (
        source.new_empty(*source.shape[:2], states[0].shape[-1]),
        [state.new_empty(state.shape) for state in states],
        [s.new_empty(count, s.shape[0], *groups, s.shape[2]) for s in states if keeps],
    )


def _forward(
    source: Tensor, states: list[Tensor], weights: list[Tensor], keeps: bool, *rest: Any
) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    settings = Settings(*rest)
    output, finals, borders = _allocate_results(source, states, weights, keeps, *rest)
    with torch.no_grad(), torch.autocast(source.device.type, enabled=False):
        weights, states = settings.prepare(weights, states), [s.contiguous() for s in states]
        for index, stretch in enumerate(settings.list_stretches(len(source))):
            _copy(_get_states(borders, index), states)
            piece, *states = settings.run(settings.orient(source[stretch]), states, weights)
            output[stretch] = settings.orient(piece)
            del piece
        _copy(_get_states(borders, -1), states)
        _copy(finals, states)
    return output, finals, borders


def _get_states(borders: list[Tensor], index: int) -> list[Tensor]:
    return [border[index].flatten(1, 2) for border in borders]


def _copy(targets: list[Tensor], values: list[Tensor]) -> None:
    for target, value in zip(targets, values, strict=False):
        target.copy_(value)


def _allocate_gradients(
    of_output: Tensor | None,
    of_finals: list[Tensor | None],
    source: Tensor,
    borders: list[Tensor],
    weights: list[Tensor],
    wanted: list[bool],
    *rest: Any,
) -> list[Tensor]:
    states = ((border.shape[1], source.shape[1], border.shape[4]) for border in borders)
    shapes = [source.shape, *states, *(w.shape for w in weights)]
    return [source.new_empty(shape) for shape in _select(shapes, wanted)]


def _backward(
    of_output: Tensor | None,
    of_finals: list[Tensor | None],
    source: Tensor,
    borders: list[Tensor],
    weights: list[Tensor],
    wanted: list[bool],
    *rest: Any,
) -> list[Tensor]:
    """The `wanted` ones among the gradients of the source, the first states and the weights."""
    settings, count = Settings(*rest), len(borders)
    wide = torch.promote_types(source.dtype, torch.float32)
    # These are made after the first stretch, so that a short sequence holds no more than in eager.
    of_source: list[Tensor] = []
    sums: list[Tensor] = []
    weights = settings.prepare(weights, _get_states(borders, 0))

    def differentiate(index: int, stretch: slice, of_states: list[Any]) -> list[Tensor]:
        with recurrent.with_autograd(), torch.autocast(source.device.type, enabled=False):
            piece = settings.orient(source[stretch]).detach().requires_grad_(wanted[0])
            states = [s.contiguous().detach().requires_grad_() for s in _get_states(borders, index)]
            trained = [w.requires_grad_() for w in _select(weights, wanted[1 + count :])]
            results = settings.run(piece, states, weights)
            tangents = [of_output if of_output is None else settings.orient(of_output[stretch])]
            tangents += of_states
            given = [tangent is not None for tangent in tangents]
            roots, leaves = _select(results, given), [*states, *trained, *[piece] * wanted[0]]
            found = list(
                torch.autograd.grad(roots, leaves, _select(tangents, given), materialize_grads=True)
            )
        if wanted[0]:
            of_source[:] = of_source or [source.new_empty(source.shape)]
            of_source[0][stretch] = settings.orient(found.pop())
        for place in range(len(trained)):
            if place == len(sums):
                sums.append(source.new_zeros(trained[place].shape, dtype=wide))
            sums[place].add_(found.pop(count))
        return found

    of_states: list[Any] = of_finals
    with torch.no_grad():
        for index, stretch in reversed([*enumerate(settings.list_stretches(len(source)))]):
            of_states = differentiate(index, stretch, of_states)
        of_states = [state.contiguous() for state in _select(of_states, wanted[1 : 1 + count])]
        return [*of_source, *of_states, *(total.to(source.dtype) for total in sums)]


def _select(values: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    return [value for value, flag in zip(values, flags, strict=True) if flag]


def _define(name: str, schema: str, function: Any, fake: Any) -> Any:
    torch.library.define(f"lowtide::{name}", schema)
    torch.library.impl(f"lowtide::{name}", "default", function)
    torch.library.register_fake(f"lowtide::{name}", fake)
    return getattr(torch.ops.lowtide, name).default


FORWARD = _define(
    "recurrence",
    f"(Tensor source, Tensor[] states, Tensor[] weights, bool keeps_borders, {_SETTINGS})"
    " -> (Tensor, Tensor[], Tensor[])",
    _forward,
    _allocate_results,
)
BACKWARD = _define(
    "recurrence_backward",
    "(Tensor? of_output, Tensor?[] of_finals, Tensor source, Tensor[] borders, Tensor[] weights,"
    f" bool[] wanted, {_SETTINGS}) -> Tensor[]",
    _backward,
    _allocate_gradients,
)
OPERATORS = FORWARD, BACKWARD
