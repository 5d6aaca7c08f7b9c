"""Every private name of PyTorch's that Lowtide uses, so that a new release has one place to check.

This module has those of operators, symbols and tensors. Its submodules have the rest.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence

import sympy
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils._sympy.functions import Max, Mod, PythonMod

__all__ = ["OpOverload", "StorageWeakRef", "TorchDispatchMode", "tree_leaves", "tree_map"]

MAXIMA = (sympy.Max, Max)
REMAINDERS = (sympy.Mod, Mod, PythonMod)


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def expression(value: torch.SymInt | torch.SymFloat) -> sympy.Expr:
    return value.node.expr


def traced_value(value: torch.SymInt) -> int:
    return int(value.node.hint or 0)


def declared_bound(value: torch.SymInt) -> int | None:
    """The upper bound that `mark_dynamic` or a guard puts on a symbol."""
    assert value.node.shape_env is not None
    upper = value.node.shape_env.bound_sympy(value.node.expr).upper
    return int(upper) if isinstance(upper, sympy.Integer) else None


def list_guards(value: torch.SymInt) -> list[sympy.Basic]:
    """All that PyTorch has assumed of the sizes in the trace that `value` belongs to."""
    assert value.node.shape_env is not None
    return [guard.expr for guard in value.node.shape_env.guards]


def onednn_supports(dtype: torch.dtype) -> bool:
    if dtype is torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    if dtype is torch.float16:
        return bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())
    return dtype is torch.float32


def identify_memory(tensor: Tensor) -> int:
    """The same for tensors on one storage, also if that is a meta one and has no address."""
    storage = tensor.untyped_storage()
    return int(storage._cdata) if storage.device.type == "meta" else storage.data_ptr()


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def choose_attention(
    query: Tensor, key: Tensor, value: Tensor, dropout: float, is_causal: bool, is_grouped: bool
) -> SDPBackend:
    """The kernel that PyTorch would run with no mask, under its current settings."""
    with contextlib.suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
        return SDPBackend(
            torch._fused_sdp_choice(
                query, key, value, None, dropout, is_causal, enable_gqa=is_grouped
            )
        )
    return SDPBackend.ERROR


def back_up(tensors: Sequence[Tensor]) -> Callable[[], None]:
    """Copy them in one go for each type. The function that is returned puts them back."""
    groups: dict[tuple[torch.dtype, torch.device], list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault((tensor.dtype, tensor.device), []).append(tensor)
    with torch.no_grad():
        copies = [torch._utils._flatten_dense_tensors(group).clone() for group in groups.values()]

    def restore() -> None:
        with torch.no_grad():
            for group, copy in zip(groups.values(), copies, strict=True):
                torch._foreach_copy_(group, torch._utils._unflatten_dense_tensors(copy, group))

    return restore
