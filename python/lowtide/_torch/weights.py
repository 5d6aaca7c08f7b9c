"""Finds the tensors inside a weight, such as the scales beside its packed values."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn


def is_wrapper(tensor: object) -> bool:
    """Whether it is a subclass that has no memory but that of the tensors inside."""
    return hasattr(tensor, "__tensor_flatten__")


def list_parts(holder: Any) -> Iterator[tuple[Any, str]]:
    """Where a weight keeps further plain tensors: in itself, or in a record of its packing."""
    for name, value in vars(holder).items():
        if isinstance(value, Tensor) and not is_wrapper(value):
            yield holder, name
        elif isinstance(value, Tensor) or _is_record(value):
            yield from list_parts(value)


def _is_record(value: object) -> bool:
    is_own = type(value).__module__.partition(".")[0] not in ("torch", "builtins")
    return is_own and hasattr(value, "__dict__") and not callable(value)


def list_pieces(weight: Tensor) -> list[Tensor]:
    parts = [getattr(holder, name) for holder, name in list_parts(weight)]
    return parts if is_wrapper(weight) else [weight, *parts]


def rebuild(wrapper: Any, convert: Callable[[Tensor], Tensor]) -> Tensor:
    """The same subclass around other tensors."""
    names, context = wrapper.__tensor_flatten__()
    parts = {name: getattr(wrapper, name) for name in names}
    for name, part in parts.items():
        if isinstance(part, Tensor):
            parts[name] = rebuild(part, convert) if is_wrapper(part) else convert(part)
    built: Tensor = wrapper.__tensor_unflatten__(parts, context, wrapper.shape, wrapper.stride())
    return (
        nn.Parameter(built, wrapper.requires_grad) if isinstance(wrapper, nn.Parameter) else built
    )
