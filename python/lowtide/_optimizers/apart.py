"""Finds out whether an optimizer's next step treats its weights apart, so each can go alone.

For a few libraries, their source says so. Any other optimizer must keep to itself, and pass a trial
before each step, since it may start to couple its weights at any count or learning rate. Two copies
of it, with its counters and tiny weights, take that step: one all at once, and the other one weight
at a time. They must end up the same to the last bit. The first trial also has a few large weights.
"""

import heapq
import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn, optim

from lowtide._ops import trials
from lowtide._optimizers import confinement
from lowtide._torch import optimizers, tree_leaves, tree_map

_KNOWN = frozenset(
    getattr(optim, name)
    for name in """
        Adadelta Adafactor Adagrad Adam Adamax AdamW ASGD Muon NAdam RAdam RMSprop Rprop SGD
    """.split()  # noqa: SIM905
)
_KNOWN_MODULES = ("bitsandbytes.optim.", "torchao.optim.adam")
# Of every other gradient. Clipping, a floor or a check for overflow shows at one of these.
_SCALES = (1e6, 1e-6, math.inf)
_OF_EACH_KIND, _FIRST_STEPS, _SOME_RATE = 2, 3, 1e-2
_LARGE_WEIGHTS, _LARGE_SIZE = 4, 1024


class Trials:
    """What the trials of one optimizer have shown so far."""

    def __init__(self, optimizer: optim.Optimizer) -> None:
        self._optimizer, self._coupling = optimizer, ""
        self._count = 0  # Of its weights, when it passed with large ones.

    def find_coupling(self) -> str | None:
        """Why the optimizer needs all the gradients at once, if it does now or ever did."""
        kind = type(self._optimizer)
        if kind in _KNOWN or kind.__module__.startswith(_KNOWN_MODULES):
            return None
        self._coupling = self._coupling or self.judge() or ""
        return f"the optimizer {kind.__name__} {self._coupling}" if self._coupling else None

    def judge(self) -> str | None:
        optimizer = self._optimizer
        try:
            if outside := confinement.find_outside_object(optimizer):
                return f"uses {outside!r} in its step, which must therefore run only once"
            with trials.apart(torch.device("cpu")), torch.device("cpu"):
                is_apart = all(_agrees(optimizer, scale, set()) for scale in _SCALES)
                weights = [weight for group in optimizer.param_groups for weight in group["params"]]
                if is_apart and self._count != len(weights):
                    large = heapq.nlargest(_LARGE_WEIGHTS, weights, Tensor.numel)
                    is_apart = _agrees(optimizer, _SCALES[0], set(large))
                    self._count = len(weights) if is_apart else 0
        except Exception as error:
            return f"could not be tried on other weights: {error!r}"
        return None if is_apart else "does not treat its weights apart"


def _agrees(optimizer: optim.Optimizer, scale: float, large: set[Tensor]) -> bool:
    try:
        together = _train(optimizer, scale, large, one_by_one=False)
    except RuntimeError:
        if scale == math.inf:  # A decomposition refuses infinities, and would in a real step too.
            return True
        raise
    alone = _train(optimizer, scale, large, one_by_one=True)
    return len(alone) == len(together) and all(map(_is_same, alone, together))


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.shape == second.shape and first.allclose(second, 0, 0, equal_nan=True)
    if isinstance(first, set):
        return len(first) == len(second)
    return bool(first == second or first != first) or callable(first)


def _train(
    optimizer: optim.Optimizer, scale: float, large: set[Tensor], one_by_one: bool
) -> list[Any]:
    """The weights after the step, and all that the optimizer then holds."""
    generator = torch.Generator().manual_seed(0)
    twin, tiny = _make_twin(optimizer, large, generator)
    for _ in range(1 if optimizer.state or large else _FIRST_STEPS):
        torch.default_generator.manual_seed(0)
        for position, weight in enumerate(tiny):
            weight.grad = torch.randn(weight.shape, generator=generator).to(weight.dtype)
            weight.grad *= 1 if position % 2 else scale
        # As in a real step: the last weights come first, and the optimizer's own step ends it.
        for weight in tiny[:0:-1] if one_by_one else ():
            optimizers.step_alone(twin, weight)
            weight.grad = None
        optimizers.step_without_hooks(twin)
    states = [twin.state.pop(weight, None) for weight in tiny]
    return list(tree_leaves([states, vars(twin)]))


def _make_twin(
    optimizer: optim.Optimizer, large: set[Tensor], generator: torch.Generator
) -> tuple[optim.Optimizer, list[Tensor]]:
    """Frozen weights are in it too. A learning rate of zero would hide everything."""
    seen = Counter[Any]()

    def draw(like: Tensor, sizes: list[int]) -> Tensor:
        dtype = torch.float32 if like.is_floating_point() else like.dtype
        return (0.5 + torch.rand(sizes, generator=generator)).to(dtype)

    def shrink_size(weight: Tensor, size: int) -> int:
        if weight in large:
            return min(size, _LARGE_SIZE)
        return size if size < 5 else 5 + size % 7

    def shrink(group: int, weight: Tensor) -> Tensor | None:
        seen[kind := (group, weight.dim(), bool(optimizer.state.get(weight)))] += 1
        is_spare = seen[kind] > _OF_EACH_KIND and weight not in large
        if is_spare or not (weight.is_floating_point() or weight.is_complex()):
            return None
        own = nn.Parameter(draw(weight, [shrink_size(weight, n) for n in weight.shape]))
        vars(own).update(vars(weight))
        return own

    def shrink_state(own: Tensor, weight: Tensor) -> Any:
        def convert(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            if value.numel() == 1:
                return value.detach().to("cpu", copy=True)
            sizes = (
                own.numel() if n == weight.numel() else shrink_size(weight, n) for n in value.shape
            )
            return draw(value, [*sizes])

        return tree_map(convert, optimizer.state[weight])

    twin, originals = optimizers.make_twin(optimizer, shrink)
    for own, weight in originals.items():
        if weight in optimizer.state:
            twin.state[own] = shrink_state(own, weight)
    for group in twin.param_groups:
        if group.get("lr") == 0:
            group["lr"] += _SOME_RATE
    return twin, list(originals)
