"""The tensor that a loss holds in place of a value that has not been computed."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lowtide import _torch
from lowtide._torch import function_modes
from lowtide._trainers.deferred.values import Value, refuse_watcher

if TYPE_CHECKING:
    from lowtide._trainers.deferred.session import Session


class Deferred(Tensor):
    """Its session serves every function of PyTorch's that is given one.

    It also has a history, for a custom autograd function, which no session is shown.
    """

    value: Value
    session: "Session"
    # If it is `x[mask]`: its value then, `x` with zeros in the other rows, and the mask's places.
    picked: tuple[Value, Tensor, tuple[Tensor, ...]] | None = None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return list_deferred((args, kwargs))[0].session.call(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Reached from C++, below autograd, where a value that is computed would get no history."""

        writes = func.namespace == "c10d" or _torch.schema(func).is_mutable
        if writes and any(t.value.step and t.requires_grad for t in list_deferred(args[:1])):
            raise RuntimeError(
                f"Native code calls {func} on a part of the loss that is not computed yet. "
                "Give it a detach() of that tensor."
            )

        def read(each: Any) -> Any:
            return each.session.peek(each.value) if isinstance(each, Deferred) else each

        return func(*_torch.tree_map(read, args), **_torch.tree_map(read, kwargs or {}))


def list_tensors(value: Any) -> list[Tensor]:
    """Those in the arguments of one of PyTorch's functions."""
    if isinstance(value, dict):
        value = [*value.values()]
    elif isinstance(value, slice):
        value = [value.start, value.stop]
    if isinstance(value, tuple | list):
        return [tensor for part in value for tensor in list_tensors(part)]
    return [value] if isinstance(value, Tensor) else []


def list_deferred(value: Any) -> list[Deferred]:
    return [tensor for tensor in list_tensors(value) if isinstance(tensor, Deferred)]


def stand_for(
    session: "Session", value: Value, operands: list[Tensor], changed: Deferred | None = None
) -> Deferred:
    """A tensor for the `value` that a step makes from `operands`: a new one, or one `changed`."""
    tensor = function_modes.make_hollow(Deferred, value.like) if changed is None else changed
    tensor.value, tensor.session = value, session
    if value.like.requires_grad:
        with function_modes.without_overrides(), torch.enable_grad():
            _History.apply([tensor], *operands)
    return tensor


class _History(torch.autograd.Function):
    """Runs one step again in eager, for a gradient that has come to the stand-in itself."""

    @staticmethod
    def forward(ctx: Any, made: list[Deferred], *operands: Tensor) -> Tensor:
        [tensor] = made
        ctx.session, ctx.step, ctx.position = (
            tensor.session,
            tensor.value.step,
            tensor.value.position,
        )
        ctx.watchers = tensor.value.watchers
        ctx.set_materialize_grads(False)
        if any(operand is tensor for operand in operands):
            ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        needs = ctx.needs_input_grad[1:]
        if gradient is None:
            return None, *(None for _ in needs)
        if ctx.step is None:  # The value is real, and the last operand.
            return None, None, gradient
        if ctx.watchers:  # They watch the real tensor, which this gradient passes by.
            refuse_watcher(ctx.watchers[0])
        pairs = zip(ctx.step.operands, needs, strict=True)
        operands = [ctx.session.peek(value).requires_grad_(need) for value, need in pairs]
        result = ctx.step.operation.run(operands)[ctx.position]
        trained = [operand for operand in operands if operand.requires_grad]
        found = iter(torch.autograd.grad(result, trained, gradient, allow_unused=True))
        return None, *(next(found) if need else None for need in needs)
