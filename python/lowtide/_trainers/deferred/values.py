"""Operations that have been asked for and have not run, and their results."""

import itertools
import numbers
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from lowtide._torch import function_modes

_counter = itertools.count()
_CONSTANTS = (bool, str, torch.dtype, torch.device, torch.memory_format, torch.layout)


@dataclass(frozen=True)
class Slot:
    """The place of a tensor among an operation's arguments."""

    index: int


class Operation(NamedTuple):
    """A call without its tensors, under the modes in which it was made."""

    function: Callable[..., Any] | str  # A name is that of a method of the first argument.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_in_place: bool  # If so, it runs on a copy of its first argument, and gives that.
    has_grad: bool
    device: str
    autocast: torch.dtype | None

    def run(self, operands: Sequence[Tensor]) -> list[Tensor]:
        result = self.call(operands)
        return [result] if isinstance(result, Tensor) else list(result)

    def call(self, operands: Sequence[Tensor]) -> Any:
        args = _fill(self.args, operands)
        kwargs = {name: _fill(value, operands) for name, value in self.kwargs.items()}
        casts = torch.autocast(self.device, self.autocast, enabled=self.autocast is not None)
        with torch.set_grad_enabled(self.has_grad), casts:
            if self.is_in_place:
                args = (args[0].clone(), *args[1:])
            if self.function == "__getitem__":
                return args[0][args[1]]
            if self.function == "__setitem__":
                args[0][args[1]] = args[2]
                return args[0]
            if isinstance(self.function, str):
                return getattr(args[0], self.function)(*args[1:], **kwargs)
            return self.function(*args, **kwargs)

    @property
    def outline(self) -> Any:
        """The same for calls that differ only in their numbers."""
        return self.function, _outline((self.args, *self.kwargs.items())), *self[3:]


def take_tensors(value: Any, tensors: list[Tensor]) -> Any:
    """A copy of an argument with a slot for each tensor, which is added to `tensors`."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return Slot(len(tensors) - 1)
    if isinstance(value, tuple | list):
        parts = [take_tensors(part, tensors) for part in value]
        return parts if isinstance(value, list) else tuple(parts)
    if isinstance(value, slice):
        ends = value.start, value.stop, value.step
        return slice(*(end if end is None else operator.index(end) for end in ends))
    if value is None or value is ... or type(value) in _CONSTANTS:
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    raise NotImplementedError(f"a {type(value).__name__} may change before it is read")


def _fill(value: Any, operands: Sequence[Tensor]) -> Any:
    if isinstance(value, Slot):
        return operands[value.index]
    if isinstance(value, (tuple, list)):
        parts = [_fill(part, operands) for part in value]
        return parts if isinstance(value, list) else tuple(parts)
    return value


def _outline(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_outline, value))
    return type(value) if type(value) in (int, float, slice) else value


@dataclass(eq=False)
class Step:
    """An operation on its operands."""

    operation: Operation
    operands: list["Value"]
    number: int = field(default_factory=_counter.__next__)
    runs: int = 0


@dataclass(eq=False)
class Value:
    """A tensor as it is at one moment. It is either `real`, or the result of a `step`."""

    like: Tensor  # It has the layout, and may be fake.
    real: Tensor | None = None
    step: Step | None = None
    position: int = 0  # Among the results of the step.
    base: "Value | None" = None  # Whose memory it is a view of.
    most_small: int = 0  # The elements of the input of the product that it comes from.
    token: Tensor | None = None  # Backward must reach this if it goes through the value.
    changes: int | None = None  # Those that a tensor of the caller's had seen when it was given.
    watchers: list[str] = field(default_factory=list)  # The calls that have asked for its gradient.

    @classmethod
    def of(cls, tensor: Tensor) -> "Value":
        return cls(tensor, tensor, changes=function_modes.count_changes(tensor))

    @property
    def owner(self) -> "Value":
        return self.base or self

    @property
    def is_large(self) -> bool:
        return self.owner.like.numel() > self.most_small

    def check(self) -> None:
        if self.changes not in (None, function_modes.count_changes(self.like)):
            raise RuntimeError(
                f"Compiled or native code has changed a tensor of shape {list(self.like.shape)} "
                "that the logits are computed with. Lowtide computes them when the loss needs a "
                "number, so give that code a clone()."
            )

    def become(self, real: Tensor) -> None:
        self.like, self.real, self.step, self.token = real, real, None, None


def refuse_watcher(name: str) -> NoReturn:
    raise RuntimeError(
        f"The loss calls {name} for a tensor that Lowtide has already computed past, so its "
        "gradient would be missed. Call register_hook or retain_grad on that tensor as soon as it "
        "is made."
    )


def walk(values: Iterable[Value]) -> Iterator[Value]:
    """Each of `values`, and all that must be computed or read for them."""
    pending, seen = list(values), set[Value]()
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            pending += value.step.operands if value.step else ()
            yield value
