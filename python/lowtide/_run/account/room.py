"""What a step must leave free on its device, beside its own peak."""

import contextlib
import gc
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor, optim

from lowtide._optimizers.usage import measure
from lowtide._toolchain.targets import Target

_RESERVE_SHARE, _MOST_RESERVE = 0.03, 3 * 2**29
_LEAST_UNSPENT = 1 / 3  # Of the reserve, however much lies outside PyTorch's allocator already.

_staging: weakref.WeakKeyDictionary[optim.Optimizer, tuple[int, bool]] = weakref.WeakKeyDictionary()


def reserve_bytes(target: Target) -> int:
    """For CUDA's context, libraries that load late, NCCL, and the allocator's partly used pages.

    On a GPU that is present, the context has taken its part, and is missing from what is free.
    """
    if target.device.type != "cuda" or target.gpu is None:
        return 0
    if not target.is_present:
        return _reserve_of(target.gpu.memory_bytes)
    free, total = torch.cuda.mem_get_info(target.device)
    spent = total - free - torch.cuda.memory_reserved(target.device)
    return max(_reserve_of(total) - spent, int(_LEAST_UNSPENT * _reserve_of(total)))


def _reserve_of(capacity: int) -> int:
    return min(int(_RESERVE_SHARE * capacity), _MOST_RESERVE)


def note_staging(optimizer: optim.Optimizer, size: int, moves_state: bool) -> None:
    """Its updates will take `size` bytes on the device, and perhaps nothing for their state."""
    _staging[optimizer] = size, moves_state


def coming_bytes(trained: Sequence[Tensor], device: torch.device) -> int:
    """The state that optimizers have yet to make, which most do in their first step.

    A backend is told of no optimizer, so this looks for those that exist. Weights that have none
    yet are taken to get Adam.
    """
    optimizers = [each for each in gc.get_objects() if issubclass(type(each), optim.Optimizer)]
    unclaimed, seen, total = {id(weight): weight for weight in trained}, set[int](), 0
    for optimizer in optimizers:
        # A trainer's wrapper is an optimizer too, and one under construction has no groups.
        groups = vars(optimizer).get("param_groups", [])
        weights = [w for group in groups for w in group["params"] if id(w) not in seen]
        if not any(id(weight) in unclaimed for weight in weights):
            continue
        seen.update(map(id, weights))
        for weight in weights:
            unclaimed.pop(id(weight), None)
        due = [w for w in weights if w.device == device and not optimizer.state.get(w)]
        staging, moves_state = _staging.get(optimizer, (0, False))
        due = [weight for weight in due if weight.requires_grad and not moves_state]
        total += staging + _count_state(optimizer, due)
    return total + _count_adam(list(unclaimed.values()))


def _count_state(optimizer: optim.Optimizer, weights: list[Tensor]) -> int:
    only = set(map(id, weights))
    with contextlib.suppress(TypeError):
        return measure(optimizer, False, only).state if weights else 0
    return _count_adam(weights)


def _count_adam(weights: list[Tensor]) -> int:
    return 2 * sum(weight.nbytes for weight in weights)
