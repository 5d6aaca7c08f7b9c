"""Runs PyTorch's own decompositions on fake tensors, down to a given core of operators."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

aten, prims = torch.ops.aten, torch.ops.prims

_MOST_CALLS = 64


class Call(NamedTuple):
    """One operator that a decomposition ran."""

    op: OpOverload
    args: Sequence[Any]
    kwargs: dict[str, Any]
    result: Any


class _OutsideCoreError(Exception):
    """The decomposition needs an operator that neither is in the core nor decomposes to it."""


class _Recorder(TorchDispatchMode):
    """Notes the calls of the core, and decomposes all others."""

    def __init__(self, is_core: Callable[[OpOverload], bool]) -> None:
        super().__init__()
        self.is_core = is_core
        self.calls: list[Call] = []

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if op is prims.convert_element_type.default:
            op, args, kwargs = aten._to_copy.default, args[:1], {"dtype": args[1]}
        if op.namespace == "prim":  # It only asks for a device or a layout.
            return op(*args, **kwargs)
        if len(self.calls) == _MOST_CALLS or op._schema.is_mutable:
            raise _OutsideCoreError
        if self.is_core(op):
            self.calls.append(Call(op, args, kwargs, op(*args, **kwargs)))
            return self.calls[-1].result
        with self:
            result = decomposition_table.get(op, op.decompose)(*args, **kwargs)
        if result is NotImplemented:
            raise _OutsideCoreError
        return result


def decompose(
    op: OpOverload,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    is_core: Callable[[OpOverload], bool],
    like: torch.Tensor,
) -> tuple[list[Call], Any] | None:
    """The calls that stand for `op`, and what they return. `like` is one of its fake results."""
    mode, recorder = detect_fake_mode([like]), _Recorder(is_core)
    if op not in decomposition_table or mode is None:
        return None
    no_casts = torch.autocast(like.device.type, enabled=False)
    try:
        with mode, enable_python_dispatcher(), torch.no_grad(), no_casts, recorder:
            result = decomposition_table[op](*args, **kwargs)
    # A decomposition may refuse arguments that the library's kernel takes.
    except (_OutsideCoreError, AssertionError, RuntimeError, TypeError, ValueError):
        return None
    return None if result is NotImplemented else (recorder.calls, result)
