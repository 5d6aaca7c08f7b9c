"""Finds a model's stacks of like layers, and shortens them so that a trace takes less time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from lowtide._torch import weights

KEPT = 4  # The first and the last round may differ from the rest, and two between must agree.
_LEAST_DROPPED = 2


@dataclass(frozen=True)
class Stack:
    """A round is the run of layers that repeats: one, or a few where kinds alternate."""

    period: int  # The layers in a round.
    kept: list[list[Tensor]]  # The tensors of each round, in one order.
    dropped: list[list[Tensor]]


def shorten(module: nn.Module) -> Iterator[Stack]:
    """Drop rounds from each outermost list of layers that has enough of them."""
    if isinstance(module, nn.ModuleList) and (found := _find_rounds(module)):
        first, period = found
        end = first + KEPT * period + (len(module) - first) % period
        layers = list(module)

        def list_round(start: int) -> list[Tensor]:
            places = sorted(range(start, start + period), key=lambda at: (at - first) % period)
            return [tensor for at in places for tensor in _list_tensors(layers[at])]

        kept = [list_round(first + index * period) for index in range(KEPT)]
        dropped = list(map(list_round, range(end, len(layers), period)))
        del module[end:]
        yield Stack(period, kept, dropped)
        return
    for child in module.children():
        yield from shorten(child)


def _list_tensors(layer: nn.Module) -> list[Tensor]:
    pieces = (piece for weight in layer.parameters() for piece in weights.list_pieces(weight))
    return [*pieces, *layer.buffers()]


def _find_rounds(layers: Sequence[nn.Module] | nn.ModuleList) -> tuple[int, int] | None:
    """The first layer from which they repeat, and the period, that leave the fewest to trace."""
    count, described = len(layers), list(map(_describe, layers))
    for key in {key for each in described for key in each}:
        if all(each.get(key, index) == index for index, each in enumerate(described)):
            described = [each | {key: None} if key in each else each for each in described]
    options = []
    for period in range(1, count // (KEPT + _LEAST_DROPPED) + 1):
        unlike = (i for i in range(count - period) if described[i] != described[i + period])
        first = max(unlike, default=-1) + 1
        if (count - first) // period >= KEPT + _LEAST_DROPPED:
            options.append((first, period))
    return min(options, key=lambda option: option[0] + KEPT * option[1], default=None)


def _describe(layer: nn.Module) -> dict[str, Any]:
    """All that may tell it from another but its values. Its own number is in there too."""
    found: dict[str, Any] = {}
    for path, module in layer.named_modules():
        plain = (p for p in vars(module).items() if isinstance(p[1], int | float | str | None))
        found |= {path: type(module)} | {f"{path}:{name}": value for name, value in plain}
    return found | {":": [(t.shape, t.dtype, t.requires_grad) for t in _list_tensors(layer)]}
