"""What a call of one of PyTorch's functions is, as far as deferring it goes."""

import re
from typing import Any

import torch
from torch import Tensor

from lowtide._torch import distributed
from lowtide._trainers.deferred.tensor import list_tensors
from lowtide._trainers.deferred.values import Operation, take_tensors

# By name, the position among its tensors of the operand that has the rows.
PRODUCTS = {"linear": 0, "matmul": 0, "__matmul__": 0, "mm": 0, "bmm": 0, "einsum": 0, "addmm": 1}
OF_LAYOUT = {
    *("shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "nbytes"),
    *("stride", "is_contiguous", "layout", "is_sparse", "is_nested", "is_quantized"),
    *("dtype", "element_size", "itemsize", "is_floating_point", "is_complex", "requires_grad"),
    *("device", "get_device", "is_cuda", "is_cpu", "is_meta"),
}
# They act on autograd's graph, or give out the memory.
_OF_IDENTITY = {"backward", "grad", "register_hook", "retain_grad", "requires_grad_", "detach_"}
_OF_MEMORY = {"untyped_storage", "storage", "data_ptr", "numpy", "__array__", "__dlpack__"}
_ASSIGNMENT = re.compile(r"__(set|setitem|i(add|sub|mul|\w*div|mod|pow|and|x?or|.shift))__")
_TRANSPOSES = {"T": ("t", ()), "mT": ("transpose", (-2, -1))}


def find_name(function: Any) -> str:
    """That of the property, for its getter."""
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", name) if name == "__get__" else name


def is_in_place(name: str, kwargs: dict[str, Any]) -> bool:
    is_marked = name.endswith("_") and not name.endswith("__")
    return is_marked or bool(_ASSIGNMENT.fullmatch(name) or kwargs.get("inplace"))


def list_changed(function: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that the call may write, or let others write."""
    if _is_collective(getattr(function, "__module__", None)):
        return list_tensors([args, kwargs])
    name = find_name(function)
    changes = is_in_place(name, kwargs) or name in _OF_MEMORY
    return list_tensors([args[:1] if changes else (), kwargs.get("out")])


def list_watched(name: str, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors whose own gradient the call asks for."""
    if name == "retain_grad" or (name == "register_hook" and not distributed.is_own_hook(args[1])):
        return list_tensors(args[0])
    if name in ("grad", "backward"):
        return list_tensors([args[1:2] if name == "grad" else (), kwargs.get("inputs")])
    return []


def describe(function: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Operation, list[Tensor]]:
    """The call, and its tensors. Raises for one that must run at once."""
    name, tensors = find_name(function), list[Tensor]()
    if name in _OF_IDENTITY or name in _OF_MEMORY or name == "__set__" or "out" in kwargs:
        raise NotImplementedError(name)
    if name in _TRANSPOSES:
        function, args = _TRANSPOSES[name][0], (*args, *_TRANSPOSES[name][1])
    elif function.__name__ == "__get__":
        if name != "data":
            raise NotImplementedError(name)
        function = "detach"
    elif getattr(Tensor, name, None) == function:
        function = name
    elif not _is_arithmetic(getattr(function, "__module__", None) or ""):
        raise NotImplementedError(name)
    if name == "__getitem__":
        args = args[0], _read_positions(args[1])
    slotted = take_tensors(args, tensors)
    named = {key: take_tensors(value, tensors) for key, value in kwargs.items()}
    device = next((t.device.type for t in tensors if t.device.type != "cpu"), "cpu")
    autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    modes = torch.is_grad_enabled(), device, autocast
    return Operation(function, slotted, named, is_in_place(name, kwargs), *modes), tensors


def _is_arithmetic(module: str) -> bool:
    return module.partition(".")[0] == "torch" and not _is_collective(module)


def _is_collective(module: str | None) -> bool:
    return (module or "").startswith("torch.distributed")


def _read_positions(index: Any) -> Any:
    """Indexing takes a tensor of one integer as that number."""
    if isinstance(index, tuple):
        return tuple(map(_read_positions, index))
    is_number = type(index) is Tensor and index.dim() == 0 and index.dtype is torch.int64
    return int(index) if is_number else index
