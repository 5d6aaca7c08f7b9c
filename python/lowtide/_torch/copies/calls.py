"""Decides, for each call of a module in Dynamo's trace, whether to trace it or to copy another.

A call is copied only on this evidence:

- Two earlier calls from the same place, on like arguments, have left equal records.
- They changed nothing, and nothing that a layer can reach has changed since.
- The layer is built as they are, and agrees with them in all that Dynamo has read or guards on.
- They had no part of it within reach.

It then gets the same guards, so a later change to it is noticed as if it had been traced.
"""

import contextlib
import functools
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NoReturn
from unittest import mock

import torch
from torch._dynamo import config, exc, variables
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.higher_order_ops import CheckpointHigherOrderVariable

from lowtide._torch import aside, tracer
from lowtide._torch.copies.operands import UnlikeError
from lowtide._torch.copies.recorder import Call, Recorder
from lowtide._torch.copies.template import Copy, Template
from lowtide._torch.copies.watch import Watch

_MOST_KINDS = 8  # Of the layers that one line calls in turn.
_BANNED = "_lowtide_copies_no_layers"


class _Layers:
    """The calls of modules in one trace."""

    def __init__(self, output: Any) -> None:
        self.watch, self.recorders, self.has_copied = Watch(output), list[Recorder](), False
        self.passed: list[Any] = []  # The sources of the values that running gaps were handed.
        self._templates: dict[Hashable, deque[Template]] = defaultdict(
            functools.partial(deque, maxlen=_MOST_KINDS)
        )

    def call(self, tx: Any, layer: Any, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        if not _may_copy(tx, layer):
            return run()
        try:
            call = Call(self.watch, tx, layer, [*args, *kwargs.values()])
        except UnlikeError:
            return run()
        templates = self._templates[call.key, tuple(kwargs)]
        like = next((each for each in templates if each.suits(call)), None)
        if like and like.is_proven_for(call):
            try:
                inputs = like.read_layer(call)
            except UnlikeError:
                return run()
            self.has_copied = True
            try:
                return Copy(like, call, inputs).make()
            except (UnlikeError, exc.ObservedException):
                self.start_again(tx, "a layer's call went another way than the one before")
        self.recorders.append(recorder := Recorder(call))
        try:
            returned = run()
        finally:
            self.recorders.pop()
        with contextlib.suppress(UnlikeError):
            record = recorder.finish(returned)
            agrees = like and like.record == record and recorder.has_made_only_nodes()
            templates.appendleft(Template(call, record, like.record if like and agrees else None))
        return returned

    def call_method(self, tx: Any, method: Any, args: Any, kwargs: Any, run: Any) -> Any:
        if not (owners := [each for each in self.recorders if each.owns(*method.self_args())]):
            return run(args, kwargs)
        # The method gets variables of its own, so that the layer's stay unread.
        fresh = [*map(_renew, args)], {name: _renew(value) for name, value in kwargs.items()}
        run = functools.partial(run, *fresh)
        for recorder in owners:
            run = functools.partial(recorder.follow_gap, tx, method, args, kwargs, run)
        before = self.passed
        self.passed = [each.source for each in (*args, *kwargs.values()) if not each.is_realized()]
        try:
            return run()
        finally:
            self.passed = before

    def start_again(self, tx: Any, reason: str) -> NoReturn:
        tx.output.frame_state[_BANNED] = True
        aside.restart(tx, reason)


def _may_copy(tx: Any, layer: Any) -> bool:
    output = tx.output
    return (
        isinstance(layer, variables.UnspecializedNNModuleVariable)
        and layer.source is not None
        and output.current_tracer.parent is None
        and not output.frame_state.get(_BANNED)
        and not getattr(output.tracing_context.guards_context, "skip_install", False)
        and not (config.trace_autograd_ops or config.nested_graph_breaks)
        and not aside.is_transformed()
        and tracer.is_tracing()
    )


def _renew(variable: Any) -> Any:
    if variable.is_realized() or variable.source is None:
        return variable
    return variables.LazyVariableTracker.create(variable.peek_value(), variable.source)


@contextlib.contextmanager
def copying_layers() -> Iterator[None]:
    traces: dict[int, _Layers] = {}  # A frame has several if Dynamo starts again.

    def find(output: Any) -> _Layers:
        return traces.get(id(output)) or traces.setdefault(id(output), _Layers(output))

    def call_module(self: Any, original: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        run = functools.partial(original, self, tx, args, kwargs)
        return find(tx.output).call(tx, self, args, kwargs, run)

    def call_checkpoint(self: Any, original: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        run = functools.partial(original, self, tx, args, dict(kwargs))
        return find(tx.output).call(tx, args[0].realize(), args[1:], kwargs, run) if args else run()

    def call_method(self: Any, original: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        run = functools.partial(original, self, tx)
        return find(tx.output).call_method(tx, self, args, kwargs, run)

    def differentiate(original: Any, self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
        if (layers := find(tx.output)).has_copied:
            layers.start_again(tx, "autograd cannot see through the copy of a layer")
        return original(self, tx, *args, **kwargs)

    def read(self: Any, original: Any, value: Any) -> Any:
        layers = find(self.tx.output)
        layers.watch.note_route(self.source, value)
        if self.source not in layers.passed:
            layers.watch.reads.add(self.source)
        return original(self, value)

    def push(self: Any, original: Any, variable: Any) -> None:
        if (layers := find(self.output)).recorders and variable is not None:
            layers.watch.touched.append(variable)
        original(self, variable)

    def change(self: Any, original: Any, variable: Any, is_of_contents: bool) -> Any:
        find(self.output_graph_weakref()).watch.note_change(variable, is_of_contents)
        return original(self, variable)

    def look(self: Any, original: Any, variable: Any, *args: Any, **kwargs: Any) -> Any:
        if is_stored := original(self, variable, *args, **kwargs):
            find(self.output_graph_weakref()).watch.note_look(variable)
        return is_stored

    handlers = variables.TorchInGraphFunctionVariable._get_handlers()
    with contextlib.ExitStack() as stack:
        for owner, name, wrapper in (
            (variables.UnspecializedNNModuleVariable, "call_function", call_module),
            (CheckpointHigherOrderVariable, "call_function", call_checkpoint),
            (variables.UserMethodVariable, "call_function", call_method),
            (VariableBuilder, "__call__", read),
            (InstructionTranslatorBase, "push", push),
            (
                SideEffects,
                "check_allowed_side_effect",
                functools.partial(change, is_of_contents=False),
            ),
            (SideEffects, "mutation", functools.partial(change, is_of_contents=True)),
            (SideEffects, "has_pending_mutation_of_attr", look),
        ):
            patch = functools.partialmethod(wrapper, getattr(owner, name))
            stack.enter_context(mock.patch.object(owner, name, patch))
        if derive := handlers.get(torch.autograd.grad):
            wrapped = {torch.autograd.grad: functools.partial(differentiate, derive)}
            stack.enter_context(mock.patch.dict(handlers, wrapped))
        yield
