"""Measures what an optimizer holds, by letting a copy of it take a step on meta tensors."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim

from lowtide import _torch
from lowtide._torch import optimizers

_LATER_STEPS = 1000  # An optimizer may do less while it warms up.


class Usage(NamedTuple):
    """In bytes."""

    state: int = 0
    temporaries: int = 0  # Of a step over all the weights.


class _Meter(_torch.TorchDispatchMode):
    """Follows the meta tensors that are made, and answers for their values."""

    def __init__(self, given: Sequence[Tensor]) -> None:
        super().__init__()
        self.held = self.peak = 0
        self.takes_lists = False
        self._known = weakref.WeakSet(tensor.untyped_storage() for tensor in given)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return 1.0 if args[0].is_floating_point() else 1
        self.takes_lists |= "_foreach_" in op.name()
        results = op(*args, **kwargs or {})
        for result in filter(torch.is_tensor, _torch.tree_leaves(results)):
            if result.is_meta and (storage := result.untyped_storage()) not in self._known:
                self._known.add(storage)
                self.held += storage.nbytes()
                weakref.finalize(storage, self._release, storage.nbytes())
        self.peak = max(self.peak, self.held)
        return results

    def _release(self, size: int) -> None:
        self.held -= size


def measure(optimizer: optim.Optimizer, on_gpu: bool, only: Collection[int] = ()) -> Usage:
    """For all its weights, or for those with these `id`s. One stands for all of its shape."""
    counts, kinds = Counter[Any](), {}

    def stand_in(group: int, weight: Tensor) -> Tensor | None:
        if not weight.requires_grad or (only and id(weight) not in only):
            return None
        counts[kind := (group, weight.shape, weight.dtype)] += 1
        if counts[kind] > 1:
            return None
        own = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
        kinds[own], own.grad = kind, torch.empty_like(own)
        return own

    try:
        with _torch.without_modes(), torch.device("cpu"):  # For its counters.
            twin, _ = optimizers.make_twin(optimizer, stand_in)
            for group in twin.param_groups:
                # This is PyTorch's choice on a GPU, which it does not make for meta tensors.
                if group.get("foreach", False) is None and not isinstance(twin, optim.Adafactor):
                    group["foreach"] = on_gpu
            with _Meter([t for own in kinds for t in (own, own.grad) if t is not None]) as meter:
                optimizers.step_without_hooks(twin)
                meter.peak = meter.held  # The second step has all the state from its start.
                optimizers.step_without_hooks(twin)
                for own in (each for each in kinds if "step" in twin.state.get(each, ())):
                    twin.state[own]["step"] += _LATER_STEPS
                optimizers.step_without_hooks(twin)
    except Exception as error:
        name = type(optimizer).__name__
        raise TypeError(f"cannot tell the state of {name}, whose step failed: {error}") from error

    state = sum(counts[kind] * _count(twin.state.get(own, {})) for own, kind in kinds.items())
    is_fused = all(group.get("fused") for group in optimizer.param_groups)
    spare = 0 if is_fused or not kinds else meter.peak - meter.held
    if not meter.takes_lists:
        return Usage(state, spare)
    distinct = max(sum(own.nbytes for own in kinds), 1)
    total = sum(counts[kind] * own.nbytes for own, kind in kinds.items())
    return Usage(state, spare * total // distinct)


def guess_state(optimizer: optim.Optimizer | None, weights: Sequence[Tensor]) -> int:
    """That of `weights`. If it cannot be measured, it is taken to be Adam's."""
    if optimizer is not None and weights:
        with contextlib.suppress(TypeError):
            return measure(optimizer, False, set(map(id, weights))).state
    return 2 * sum(weight.nbytes for weight in weights)


def _count(state: dict[str, Any]) -> int:
    tensors = (value for value in _torch.tree_leaves(state) if torch.is_tensor(value))
    return sum(tensor.nbytes for tensor in tensors if tensor.dim())
