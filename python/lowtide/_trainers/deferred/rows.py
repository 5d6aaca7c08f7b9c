"""Serves `x[mask]` and `x[:, :-1]`, with which a loss picks the tokens that count.

Rows that are picked from a large value could lie anywhere in it, so it could not be made in tiles.
Where each step works row by row, the rows are picked ahead of the product instead, which also saves
the work on the others. Otherwise a sum of the picked rows is taken as a masked sum of them all.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lowtide._trainers.deferred import calls
from lowtide._trainers.deferred.tensor import Deferred
from lowtide._trainers.deferred.values import Operation, Step, Value, walk

_RESHAPES = {"view", "reshape", "flatten"}
_MOVES = {"getitem", *_RESHAPES}
_ALONG_A_DIMENSION = {"softmax", "log_softmax"}
_POINTWISE = {
    *("to", "float", "type_as", "contiguous", "clone", "detach", "where", "masked_fill", "clamp"),
    *("add", "sub", "rsub", "mul", "div", "truediv", "neg", "pow", "square", "exp", "log", "tanh"),
}

Start = Callable[[Operation, list[Tensor]], Tensor]  # Runs or defers a product of real tensors.


def rewrite(name: str, args: Any, kwargs: dict[str, Any], start: Start) -> Tensor | None:
    """The result of the call, if it picks rows or adds up those that were picked."""
    if not args or not isinstance(source := args[0], Deferred):
        return None
    if name == "__getitem__" and (mask := _find_mask(source, args[1])) is not None:
        return _pick(source, mask, start)
    if source.picked is None or source.picked[0] is not source.value or name not in ("sum", "mean"):
        return None
    _, masked, places = source.picked
    dims = [*args[1:], *kwargs.values()]
    if not dims:
        total = masked.sum() if name == "sum" else masked.float().sum() / source.numel()
        return total if name == "sum" else total.to(source.dtype)
    is_last = dims in ([-1], [source.dim() - 1]) and source.dim() > 1
    return getattr(masked, name)(-1)[places] if is_last else None


def _find_mask(source: Tensor, index: Any) -> Tensor | None:
    mask, *rest = index if isinstance(index, tuple) and index else (index,)
    if type(mask) is not Tensor or mask.dtype is not torch.bool or len(rest) > 1:
        return None
    is_whole = all(each is ... or (type(each) is slice and each == slice(None)) for each in rest)
    is_of_rows = 0 < mask.dim() < source.dim() and mask.shape == source.shape[: mask.dim()]
    return mask if is_whole and is_of_rows and mask.device == source.device else None


def _pick(source: Deferred, mask: Tensor, start: Start) -> Tensor:
    has_token = any(value.token is not None for value in walk([source.value]))
    if mask.dim() == source.dim() - 1 and not has_token and _is_by_rows(source.value):
        return _take(source.value, mask.flatten().nonzero()[:, 0], start).clone()
    places = mask.nonzero(as_tuple=True)
    picked = source[places]
    if isinstance(picked, Deferred) and source.is_floating_point():
        spread = mask.reshape(*mask.shape, *(1,) * (source.dim() - mask.dim()))
        picked.picked = picked.value, source.masked_fill(~spread, 0), places
    return picked


def find_early_slices(steps: list[Step], wanted: Sequence[Value]) -> dict[Step, list[Step]]:
    """For each product of which only one slice of rows is read, the steps that take that slice."""
    readers = Counter([*wanted, *(operand for step in steps for operand in step.operands)])
    slices: dict[Value, list[Step]] = {}
    for step in filter(_slices_rows, steps):
        slices.setdefault(step.operands[0], []).append(step)
    found = {}
    for value, (step, *repeats) in slices.items():
        same = [step, *(each for each in repeats if each.operation == step.operation)]
        readers[value] -= len(same) - 1
        while value.step and readers[value] == 1 and _keeps_rows(value):
            operation, (first, *others) = value.step.operation, value.step.operands
            cuts_gradient = value.like.requires_grad and not step.operation.has_grad
            if cuts_gradient or _name(operation) in _MOVES:
                break
            if _name(operation) == "linear":
                found[value.step] = same
            if _name(operation) == "linear" or any(other.like.dim() > 1 for other in others):
                break
            value = first
    return found


def _slices_rows(step: Step) -> bool:
    """Whether it indexes by numbers and slices, and leaves the last dimension whole."""
    if _name(step.operation) != "getitem":
        return False
    index = step.operation.args[1]
    index = index if isinstance(index, tuple) else (index,)
    if not all(each is ... or type(each) in (int, slice) for each in index):
        return False
    is_short = ... not in index and len(index) < step.operands[0].like.dim()
    return is_short or index[-1] in (..., slice(None))


def _keeps_rows(value: Value) -> bool:
    """Whether each of its rows comes from one row of each operand that has rows."""
    assert value.step is not None
    operation, operands = value.step.operation, value.step.operands
    name, shape, first = _name(operation), value.like.shape, operands[0].like
    if operation.is_in_place or len(shape) < 2:
        return False
    if name == "linear":
        return not any(operand.step for operand in operands[1:]) and not operation.kwargs
    if name in _ALONG_A_DIMENSION:
        return bool(operation.kwargs.get("dim", operation.args[-1]) == -1)
    if name in _RESHAPES:
        return shape[-1] == first.shape[-1] and value.like.dtype is first.dtype
    return _slices_rows(value.step) or (
        name in _POINTWISE
        and all(o.like.shape == shape or (o.like.dim() < 2 and not o.step) for o in operands)
    )


def _is_by_rows(value: Value, depth: int = 12) -> bool:
    """Whether that holds of each step since the product, and those are few."""
    if value.step is None:
        return True
    is_kept = depth > 0 and _keeps_rows(value)
    return is_kept and all(_is_by_rows(operand, depth - 1) for operand in value.step.operands)


def _take(value: Value, rows: Tensor, start: Start) -> Tensor:
    """Those rows of the value, counted through all its dimensions but the last."""
    if value.step is None:
        with torch.enable_grad():
            return value.like.flatten(0, -2)[rows] if value.like.dim() > 1 else value.like
    operation, (first, *others) = value.step.operation, value.step.operands
    name = _name(operation)
    if name == "linear":
        return start(operation, [_take(first, rows, start), *(other.like for other in others)])
    if name == "getitem":
        shape = first.like.shape
        numbers = torch.arange(shape[:-1].numel(), device=rows.device).view(*shape[:-1], 1)
        rows = operation.call([numbers.expand(shape)])[..., 0].flatten()[rows]
    if name in _MOVES:
        taken = _take(first, rows, start)
        return taken if operation.has_grad else taken.detach()
    return operation.run([_take(operand, rows, start) for operand in (first, *others)])[0]


def _name(operation: Operation) -> str:
    function = operation.function
    return (function if isinstance(function, str) else calls.find_name(function)).strip("_")
