"""Runs a call in eager PyTorch on fake tensors, to learn the sizes of what it makes."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowtide import _torch
from lowtide._toolchain.targets import Target
from lowtide._trace import absent_gpu
from lowtide._trace.fake_copy import Copied, fake_copy
from lowtide._trace.known_values import KnownValues


class Ran(NamedTuple):
    """The bytes leave out the weights and the arguments."""

    result: Any
    peak_bytes: int
    held_bytes: int  # By the result.


@contextlib.contextmanager
def faking(
    target: Target,
    call: Any,
    autocast: torch.dtype | None,
    sizes: dict[int, int],
    reads_floats: bool,
) -> Iterator[tuple[Copied, KnownValues]]:
    """A fake copy of `call` on the target, whose rules hold within.

    The values of its real tensors are known. Floats are so only if it `reads_floats`, since an
    example is often made of any.
    """
    with (
        absent_gpu.following(target.gpu) if target.gpu else contextlib.nullcontext(),
        KnownValues().active() as values,
        torch.autocast(target.device.type, autocast, enabled=autocast is not None),
    ):
        copied = fake_copy(call, target.device, sizes)
        for fake in copied.fakes.values():
            real = copied.real.get(id(fake))
            if real is not None and (reads_floats or not real.is_floating_point()):
                values.learn(fake, real)
        yield copied, values


def run(
    target: Target, function: Callable[..., Any], args: Any, autocast: torch.dtype | None = None
) -> Ran:
    """Without gradients."""
    with faking(target, args, autocast, {}, True) as (copied, _), torch.no_grad():
        with _Meter() as meter:
            result = function(*copied.call)
        return Ran(result, meter.peak, meter.held)


class _Meter(_torch.TorchDispatchMode):
    """Counts each storage from the operator that makes it until nothing refers to it."""

    def __init__(self) -> None:
        super().__init__()
        self.held = self.peak = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = op(*args, **kwargs or {})
        given = _list_storages((args, kwargs))
        for key, storage in _list_storages(results).items():
            if key not in given:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return results

    def _add(self, size: int) -> None:
        self.held += size
        self.peak = max(self.peak, self.held)


def _list_storages(value: Any) -> dict[int, torch.UntypedStorage]:
    tensors = (leaf for leaf in _torch.tree_leaves(value) if isinstance(leaf, Tensor))
    return {id(storage): storage for storage in map(Tensor.untyped_storage, tensors)}
