"""Stands between a caller and PyTorch's functions, with tensors that have no data."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from lowtide._torch import autograd


class _OnlyArithmetic(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace not in ("aten", "prim") or torch.Tag.nondeterministic_seeded in op.tags:
            raise NotImplementedError(f"{op} must run when it is called")
        if op is torch.ops.aten._local_scalar_dense.default:
            raise NotImplementedError(f"{op} needs a value")
        return op(*args, **(kwargs or {}))


_fake_mode = FakeTensorMode()


def make_fake(like: Tensor) -> Tensor:
    """A new leaf of the same layout."""
    with _fake_mode:
        fake = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)
    return fake.requires_grad_(like.requires_grad)


def run_fake(function: Callable[[], Any], fakes: list[Tensor]) -> Any:
    """Raises unless the function is plain arithmetic, which leaves its `fakes` as they are."""
    with _fake_mode, _OnlyArithmetic(), without_saved_hooks(None):
        result = function()
    if any(fake._version for fake in fakes):
        raise NotImplementedError("it changes an operand")
    return result


def make_hollow(kind: type[Tensor], like: Tensor) -> Any:
    """An instance of the subclass that has a layout and no storage."""
    return Tensor._make_wrapper_subclass(
        kind, like.shape, like.stride(), dtype=like.dtype, device=like.device
    )


def count_changes(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def without_overrides() -> contextlib.AbstractContextManager[Any]:
    return torch._C.DisableTorchFunction()


def is_plain_eager() -> bool:
    """Not within a custom function's forward, `inference_mode`, or a transform of `torch.func`."""
    return torch._C._is_fwd_grad_enabled() and not torch._C._are_functorch_transforms_active()


@contextlib.contextmanager
def without_function_modes(kind: type[TorchFunctionMode]) -> Iterator[None]:
    stack = [torch._C._pop_torch_function_stack() for _ in range(_count_modes())][::-1]
    for mode in stack:
        if not isinstance(mode, kind):
            torch._C._push_on_torch_function_stack(mode)
    try:
        yield
    finally:
        for _ in range(_count_modes()):
            torch._C._pop_torch_function_stack()
        for mode in stack:
            torch._C._push_on_torch_function_stack(mode)


def has_function_mode(kind: type[TorchFunctionMode]) -> bool:
    return any(isinstance(torch._C._get_function_stack_at(i), kind) for i in range(_count_modes()))


def _count_modes() -> int:
    return torch._C._len_torch_function_stack()


@contextlib.contextmanager
def without_saved_hooks(outer: Any) -> Iterator[None]:
    """Without the hooks of saved tensors that were pushed after the unpack hook `outer`."""
    popped = []
    while autograd.find_active_unpack_hook() not in (outer, None):
        popped.append(torch._C._autograd._top_saved_tensors_default_hooks(True))
        torch._C._autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(popped):
            torch._C._autograd._push_saved_tensors_default_hooks(*hooks)
