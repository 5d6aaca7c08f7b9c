"""Finds out whether an optimizer treats its weights apart, so that each can be updated alone.

No list of optimizers could be complete. So copies of the optimizer train tiny weights, one copy
all at once and another one weight at a time, and the two must end up the same.
"""

import inspect
import numbers
import types
import weakref
from collections import Counter
from typing import Any

import torch
from torch import Tensor, optim

from lowtide._ops import trials
from lowtide._torch import optimizers

_SCALES = (1.0, 1e4, 1e-4)  # Of the gradients in each step, so that any clipping shows.
_OF_EACH_KIND = 2
_HARMLESS = (types.ModuleType, type, numbers.Number, str, bytes, tuple, frozenset, type(None))

_verdicts: weakref.WeakKeyDictionary[optim.Optimizer, tuple[int, str | None]]
_verdicts = weakref.WeakKeyDictionary()


def find_coupling(optimizer: optim.Optimizer) -> str | None:
    """Why the optimizer needs all the gradients at once, if it does."""
    groups = len(optimizer.param_groups)
    if _verdicts.get(optimizer, (None,))[0] != groups:
        _verdicts[optimizer] = groups, _judge(optimizer)
    return _verdicts[optimizer][1]


def _judge(optimizer: optim.Optimizer) -> str | None:
    name = f"the optimizer {type(optimizer).__name__}"
    if outside := _find_outside_object(type(optimizer)):
        return f"{name} uses {outside!r} in its step, which must therefore run only once"
    try:
        with trials.apart(torch.device("cpu")), torch.device("cpu"):
            together, alone = (_train(optimizer, one_by_one) for one_by_one in (False, True))
    except Exception as error:
        return f"{name} could not be tried on other weights: {error!r}"
    try:
        torch.testing.assert_close(alone, together, rtol=1e-5, atol=1e-7, equal_nan=True)
    except AssertionError:
        return f"{name} does not treat its weights apart"
    return None


def _find_outside_object(kind: type) -> str | None:
    """A variable through which a step could act beyond the optimizer, as on a log or a model."""
    for owner in kind.__mro__:
        step = inspect.unwrap(vars(owner).get("step", print))
        if inspect.isfunction(step) and not owner.__module__.startswith("torch."):
            found = inspect.getclosurevars(step)
            for name, value in {**found.nonlocals, **found.globals}.items():
                is_function = callable(value) and not isinstance(value, torch.nn.Module)
                if not isinstance(value, _HARMLESS) and not is_function:
                    return name
    return None


def _train(optimizer: optim.Optimizer, one_by_one: bool) -> list[Any]:
    """The weights after a few steps, and whatever the optimizer counts."""
    generator, seen = torch.Generator().manual_seed(0), Counter[Any]()

    def shrink(group: int, weight: Tensor) -> Tensor | None:
        seen[kind := (group, weight.dim())] += 1
        if seen[kind] > _OF_EACH_KIND:
            return None
        sizes = [3 + dim + seen[kind] for dim in range(weight.dim())]
        return torch.randn(sizes, generator=generator, dtype=torch.float32)

    twin, pairs = optimizers.make_twin(optimizer, shrink)
    for scale in _SCALES:
        torch.manual_seed(0)
        for tiny in pairs:
            tiny.grad = scale * torch.randn(tiny.shape, generator=generator)
        # As in a real step: the last weights come first, and the optimizer's own step ends it.
        for tiny in list(pairs)[:0:-1] if one_by_one else ():
            optimizers.step_alone(twin, tiny)
            tiny.grad = None
        optimizers.step_without_hooks(twin)
    values = [value for owner in (vars(twin), *twin.param_groups) for value in owner.values()]
    counts = [
        len(v) if isinstance(v, list) else v for v in values if isinstance(v, int | float | list)
    ]
    return [*pairs, *counts]
