"""Decides, while one loss is computed, which calls are noted and when the notes run."""

import contextlib
import gc
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lowtide import _torch
from lowtide._errors import describe_bytes
from lowtide._torch import autograd, distributed, dynamo, function_modes
from lowtide._trainers.deferred import calls, rows
from lowtide._trainers.deferred.replay import Replays, Tie
from lowtide._trainers.deferred.shortcuts import Shortcuts
from lowtide._trainers.deferred.tensor import Deferred, list_deferred, list_tensors, stand_for
from lowtide._trainers.deferred.values import Operation, Step, Value, walk

_LEAST_ELEMENTS, _LEAST_GROWTH = 2**18, 4  # Of a product that is deferred, and over its input.
_MOST_RUNS = 8  # Of one product in a loss. It is then kept.
_MUCH_BYTES = 2**24  # Less is not worth a warning.


class _Mode(TorchFunctionMode):
    """Shows a session the calls that take no deferred tensor."""

    def __init__(self, session: "Session") -> None:
        super().__init__()
        self._session = session

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        return self._session.call(func, args, kwargs or {})


def suspended() -> contextlib.AbstractContextManager[None]:
    """Nothing begins to be deferred within this."""
    return function_modes.without_function_modes(_Mode)


def is_deferring() -> bool:
    return function_modes.has_function_mode(_Mode)


class Session:
    """Those of a trainer's losses, one after another."""

    def __init__(self, replays: Replays) -> None:
        self._replays, self._shortcuts = replays, Shortcuts()
        self._steps = weakref.WeakSet[Step]()
        self._tensors = weakref.WeakValueDictionary[int, Deferred]()
        self._hook: Any = None  # That of saved tensors, around the whole loss.
        self._is_open, self._collects = False, True

    def run(self, loss: Callable[[], Any]) -> Any:
        """Whatever outlives the loss is computed, since the weights are about to change."""
        self._is_open, self._hook = True, autograd.find_active_unpack_hook()
        try:
            with _Mode(self):
                result = loss()
            if self._collects and self._holds_large():  # Tracing leaves frames in cycles.
                gc.collect()
                self._collects = not self._holds_large()
            self._settle(self._list_pending(), "It is kept after the loss")
            return self.resolve(result)
        finally:
            self._is_open, self._shortcuts = False, Shortcuts()
            self._steps.clear()
            self._tensors.clear()

    def resolve(self, tree: Any, reader: str = "a model") -> Any:
        """The same with real tensors."""
        if not (found := [t for t in _torch.tree_leaves(tree) if isinstance(t, Deferred)]):
            return tree
        self._settle([tensor.value for tensor in found], f"It is needed whole by {reader}")
        self._shortcuts.make_final(tensor.value for tensor in found)
        return _torch.tree_map(lambda t: t.value.real if isinstance(t, Deferred) else t, tree)

    def peek(self, value: Value) -> Tensor:
        """Its elements alone, without a history."""
        if value.step and not value.like.requires_grad:
            with suspended():
                self._compute([value], "It is needed whole by native code", plans=False)
        if value.real is not None:
            return value.real.detach()
        with suspended():
            return self._replays.compute([value], plans=False)[0].detach()

    def hide(self, search: Callable[[Any], Any], outputs: Any) -> Any:
        """Lets DDP `search` a model's outputs, with a token for each that is deferred."""
        tensors = [each for each in _torch.tree_leaves(outputs) if _is_pending(each)]

        def conceal(each: Any) -> Any:
            return self._find_token(each) if _is_pending(each) else each

        def reveal(own: Any, found: Any) -> Any:
            if not _is_pending(own):
                return found
            own.value.token = found if found.requires_grad else None
            return own

        if not tensors:
            return search(self.resolve(outputs))
        return _torch.tree_map(reveal, outputs, search(_torch.tree_map(conceal, outputs)))

    @dynamo.without_dynamo
    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, deferred = calls.find_name(function), list_deferred((args, kwargs))
        if name in calls.OF_LAYOUT and args and isinstance(args[0], Deferred):
            return function(args[0].value.like, *args[1:], **kwargs)
        watched = calls.list_watched(name, args, kwargs)
        self._shortcuts.undo((tensor.value for tensor in list_deferred(watched)), name)
        pending = [tensor for tensor in deferred if tensor.value.step]
        if pending and name == "_base" and args[0].value.base is None:  # FSDP asks.
            return None
        if pending and name == "register_hook" and distributed.is_own_hook(args[1]):
            return self._find_token(args[0]).register_hook(args[1])
        if (pending or name in calls.PRODUCTS) and self._can_defer():
            with suspended():
                result = rows.rewrite(name, args, kwargs, self._start) if pending else None
                result = self._defer(function, args, kwargs) if result is None else result
            if result is not None:
                return None if name == "__setitem__" else result
        if deferred:
            small = [tensor.value for tensor in pending if not tensor.value.is_large]
            if name == "__getitem__" and 0 < len(small) < len(pending):  # The index may be a mask.
                self._settle(small, "")
                return self.call(function, (args[0], _unwrap(args[1])), kwargs)
            values = [tensor.value for tensor in pending]
            self._settle(values, f"It is needed whole by {name}", in_turn=bool(watched))
        for tensor in list_deferred(watched):
            if not tensor.value.watchers:  # A custom function must now reach the real one.
                tensor.value.watchers.append(name)
                with suspended():
                    stand_for(self, tensor.value, [tensor, tensor.value.like], tensor)
        result = self._run_now(function, args, kwargs, deferred)
        if deferred:
            changed = list_deferred(calls.list_changed(function, args, kwargs))
            is_built_on = any(tensor.requires_grad for tensor in list_tensors(result))
            final = deferred if is_built_on else [*changed, *list_deferred(watched)]
            self._shortcuts.make_final(tensor.value for tensor in final)
        return result

    def _start(self, operation: Operation, operands: list[Tensor]) -> Tensor:
        with _Mode(self):
            return operation.run(operands)[0]

    def _can_defer(self) -> bool:
        """A checkpoint must see the same operations when it runs its function again."""
        is_plain = function_modes.is_plain_eager()
        return self._is_open and is_plain and autograd.find_active_unpack_hook() is self._hook

    def _defer(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The deferred result, or None if the call must run now."""
        try:
            operation, tensors = calls.describe(function, args, kwargs)
            operands = [t.value if isinstance(t, Deferred) else _read(t) for t in tensors]
            fakes = [function_modes.make_fake(operand.like) for operand in operands]
            result = function_modes.run_fake(lambda: operation.call(fakes), fakes)
        except Exception:  # If it is the caller's error, the real call raises it.
            return None
        results = [result] if isinstance(result, Tensor) else result
        if not isinstance(results, tuple | list) or not all(map(torch.is_tensor, results)):
            return None
        most_small = max(operand.most_small if operand.step else 0 for operand in operands)
        if (first := calls.PRODUCTS.get(calls.find_name(function))) is not None:
            size, given = result.numel(), operands[first].like.numel()
            if size >= _LEAST_ELEMENTS and size > _LEAST_GROWTH * given:
                most_small = max(most_small, given)
        if not most_small or any(each.device.type != operation.device for each in results):
            return None
        if operation.is_in_place and not self._is_free_to_change(tensors[0], result):
            return None
        if same := [t for t, fake in zip(tensors, fakes, strict=True) if fake is result]:
            return same[0]
        for index, operand in enumerate(operands):
            if operand.real is not None and _may_change_unseen(operand.real):
                operands[index] = _copy(operand)
                tensors[index] = operands[index].like
        step, made = Step(operation, operands), []
        self._steps.add(step)
        for position, fake in enumerate(results):
            shared = (o for o, f in zip(operands, fakes, strict=True) if _shares(f, fake))
            base = next((operand.owner for operand in shared), None)
            value = Value(fake, None, step, position, base, most_small)
            changed: Any = tensors[0] if operation.is_in_place else None
            made.append(stand_for(self, value, tensors, changed))
            self._tensors[id(made[-1])] = made[-1]
        return made[0] if isinstance(result, Tensor) else type(result)(made)

    def _is_free_to_change(self, tensor: Any, result: Tensor) -> bool:
        """Whether nobody could tell a changed copy from the tensor itself, changed."""
        if not _is_pending(tensor) or tensor.value.owner.step is None:
            return False
        like, others = tensor.value.like, (t for t in self._tensors.values() if t is not tensor)
        if result.shape != like.shape or (like.requires_grad and not torch.is_grad_enabled()):
            return False
        return all(other.value.owner is not tensor.value.owner for other in others)

    def _run_now(
        self, function: Any, args: Any, kwargs: dict[str, Any], deferred: list[Deferred]
    ) -> Any:
        if deferred:
            args, kwargs = _unwrap(args), {key: _unwrap(each) for key, each in kwargs.items()}
        changed = calls.list_changed(function, args, kwargs)
        if not changed or not (self._steps or self._tensors):
            return function(*args, **kwargs)
        with suspended():
            for step in self._steps:  # Each keeps the values that it was given.
                step.operands = [_copy(v) if _is_among(v, changed) else v for v in step.operands]
            result = function(*args, **kwargs)
            for tensor in list(self._tensors.values()):
                if _is_among(tensor.value, changed) and torch.is_grad_enabled():
                    stand_for(self, tensor.value, [tensor, tensor.value.like], tensor)
        return result

    def _settle(self, wanted: Sequence[Value], reason: str, in_turn: bool = False) -> None:
        """Compute them. Unless that is `in_turn`, what else is small comes from the same graph."""
        with suspended(), function_modes.without_saved_hooks(self._hook):
            products = (v for v in walk(wanted) if v.step and v.step.runs >= _MOST_RUNS)
            if worn := [value for value in products if value.is_large]:
                first = min(worn, key=_find_number)
                self._compute(
                    [first], f"The loss asks for over {_MOST_RUNS} numbers from it in turn"
                )
            # In order, so that a later one has an earlier one in its history.
            for value in sorted((each for each in wanted if each.step), key=_find_number):
                if value.step and (value.is_large or in_turn):
                    self._compute([value], reason)
            if any(value.step for value in wanted):
                steps = {each.step for each in walk(wanted) if each.step and each.is_large}
                small = (value for value in self._list_pending() if not value.is_large)
                near = [v for v in small if steps & {each.step for each in walk([v])}]
                self._compute([*(value for value in wanted if value.step), *near], reason)

    def _compute(self, values: list[Value], reason: str, plans: bool = True) -> None:
        """With every view of the same memory that somebody holds."""
        owners = {value.owner for value in values}
        values = [*values, *(each for each in self._list_pending() if each.owner in owners)]
        values = sorted(set(values), key=lambda value: (_find_number(value), value.position))
        size = max(value.owner.like.nbytes if value.is_large else 0 for value in values)
        if size >= _MUCH_BYTES:
            self._replays.tell_once(
                f"A loss holds a tensor of {describe_bytes(size)}, outside the budget.",
                f"{reason}.",
            )
        self._shortcuts.note(values)
        for value, real in zip(values, self._replays.compute(values, plans=plans), strict=True):
            value.become(real)

    def _find_token(self, tensor: Deferred) -> Tensor:
        """A tensor without elements that backward reaches if it reaches this one."""
        if tensor.value.token is None:
            empty = torch.empty(0, device=tensor.value.like.device)
            with function_modes.without_overrides():
                tensor.value.token = Tie.apply(empty, tensor)
        return tensor.value.token

    def _list_pending(self) -> list[Value]:
        return [tensor.value for tensor in self._tensors.values() if tensor.value.step]

    def _holds_large(self) -> bool:
        return any(value.is_large for value in self._list_pending())


def _is_pending(tensor: Any) -> bool:
    return isinstance(tensor, Deferred) and tensor.value.step is not None


def _find_number(value: Value) -> int:
    return value.step.number if value.step else -1


def _read(tensor: Tensor) -> Value:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
        raise NotImplementedError("a subclass has rules of its own")
    return Value.of(tensor)


def _may_change_unseen(tensor: Tensor) -> bool:
    """FSDP frees a weight that it has gathered. Memory that NumPy shares cannot be resized."""
    is_data = not tensor.requires_grad and not isinstance(tensor, nn.Parameter)
    return distributed.is_gathered(tensor) or (is_data and not tensor.untyped_storage().resizable())


def _copy(value: Value) -> Value:
    with torch.enable_grad():
        return Value.of(value.like.clone())


def _unwrap(value: Any) -> Any:
    if isinstance(value, slice):
        return slice(*_unwrap([value.start, value.stop, value.step]))
    if isinstance(value, tuple | list) and list_deferred(value):
        return (list if isinstance(value, list) else tuple)(map(_unwrap, value))
    return value.value.real if isinstance(value, Deferred) else value


def _shares(one: Tensor, other: Tensor) -> bool:
    return one.untyped_storage() is other.untyped_storage()


def _is_among(value: Value, tensors: list[Tensor]) -> bool:
    dense = (tensor for tensor in tensors if tensor.layout == torch.strided)
    return value.real is not None and any(_shares(value.real, tensor) for tensor in dense)
