"""A captured graph as a function: picks a program for each call, and runs it."""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch

from lowtide import _native
from lowtide._errors import BudgetError, UnplannableError, describe_bytes
from lowtide._ir.graph import Tensor
from lowtide._ir.sizes import at_bounds
from lowtide._options import Options
from lowtide._rewrite import tangents
from lowtide._rewrite.ignored_rows import Skip
from lowtide._rewrite.masks import Flags, Masks
from lowtide._rewrite.pipeline import Request
from lowtide._run.account import host_room, outside
from lowtide._run.account.ledger import Call, Ledger, find_ledger
from lowtide._run.account.overshoot import Overshoots
from lowtide._run.account.recovery import Attempt, Recovery
from lowtide._run.programs import cuda_graphs
from lowtide._run.programs.expectation import Expectation
from lowtide._run.programs.family import Compiled, Programs
from lowtide._run.programs.label_counts import LabelCounter
from lowtide._run.programs.mask_flags import MaskReader
from lowtide._run.programs.rerun import Reruns, Specialization
from lowtide._run.programs.unsaved import Unsaved
from lowtide._run.updates import readers
from lowtide._toolchain.targets import Target
from lowtide._torch import autograd, dynamo
from lowtide._trace.capture import Captured

if TYPE_CHECKING:
    from lowtide._runtime import Pause

_MANY_LOSSES = 4
_LEAST_GAIN = 16  # The bytes that an eviction must free, for each that it makes every call copy.


@dataclass
class Handover:
    """What the caller knows of the step, and mainly what becomes of the gradients."""

    consumed: frozenset[int] = frozenset()  # The `id` of each weight that is updated at once.
    why_kept: str | None = "the optimizer runs after backward"
    is_pinned: Callable[[torch.Tensor], bool] | None = None  # Tells the weights on the host.
    offloaded_bytes: int = 0
    trained_rank: int = 0  # That of the output that the loss will be made from.
    may_repeat_backward: bool = False  # Whether the caller may run it twice, within the budget.
    make_room: Callable[[], None] | None = None  # Consumes more, if the step does not fit.


class Step:
    """Runs forward, and leaves backward to autograd.

    The plan is for the outputs that are expected to be differentiated. A backward from others is
    served by running the step again, with the same random numbers.
    """

    def __init__(
        self,
        captured: Captured,
        options: Options,
        target: Target,
        handover: Handover | None = None,
        *,
        is_part: bool = False,
        grad_mode: bool = True,
    ) -> None:
        """`is_part` says that other graphs will follow this one in each step.

        `grad_mode` is that of the caller, for which Dynamo has compiled it.
        """
        self._grad_mode = grad_mode
        self._captured, self._options, self._target = captured, options, target
        self._handover, self._is_part = handover or Handover(), is_part
        graph, symbols = captured.graph, captured.symbols
        self._programs = Programs(symbols, options, target, listed=True)
        self._programs.offloaded_bytes = self._handover.offloaded_bytes
        self._masks = Masks(graph, target)
        self._mask_reader = MaskReader(self._masks, symbols, target)
        self._label_counter = LabelCounter(graph, symbols, target)
        targets = {tensor for tensor, _ in graph.writes}
        written = [index for index, tensor in graph.inputs.items() if tensor in targets]
        self._reruns = Reruns(graph, self._masks, Programs(symbols, options, target, listed=False))
        self._overshoots = Overshoots(options)
        self._recovery = Recovery(options, target, written, self._reruns.are_possible)
        self._unsaved = Unsaved(graph)
        self._recorder = cuda_graphs.find_recorder(target.device) if options.cuda_graphs else None
        guess = tangents.guess(graph, self._handover.trained_rank)
        self._expected = Expectation(
            guess if self._reruns.are_possible else frozenset(graph.tangents)
        )
        self._reached = tangents.group_by_reach(graph)
        self._losses: list[Pause] | None = (
            [] if any(t.rank == 0 for t in graph.tangents.values()) else None
        )

    def predict(self, args: list[Any], real: dict[int, torch.Tensor]) -> tuple[Request, list[int]]:
        """The graph of a first call, and its symbols. `real` has, by `id`, what fakes stand for."""
        self._add_extras(args)
        symbols = self._captured.symbols.values(args)
        flags = self._mask_reader.predict(symbols, args, real)
        skip = self._label_counter.predict(symbols, args, real)
        return self._make_request(self._expected.guess, flags, skip, args), symbols

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        self._add_extras(args)
        self._check_aliases(args)
        readers.announce_call(self._captured.graph, self._reached, args)
        return self._recovery.run(self._call, args)

    def _call(self, args: list[Any], attempt: Attempt | None) -> Sequence[Any]:
        captured, runtime, device = self._captured, _native.runtime(), self._target.device
        symbols = captured.symbols.values(args)
        hook, pause = autograd.find_active_unpack_hook(), runtime.Pause()
        is_free = hook is None  # A hook may run the graph again, and need the same plan.
        present = self._expected.find(pause, is_hooked=not is_free)
        flags = self._mask_reader.read(symbols, args)
        skip, all_symbols = self._label_counter.read(symbols, args)
        ledger = find_ledger(self._options) if is_free and self._options.budget != "auto" else None
        # Backward then raises the error, with the figure for the whole step.
        overshoots = bool(ledger and present and (self._is_part or ledger.is_in_step()))
        compiled = self._find_within_room(
            lambda: self._programs.find(
                (present, flags, self._handover.why_kept, self._find_consumed(args)),
                functools.partial(self._make_request, present, flags, skip, args),
                symbols,
                args,
                overshoots=overshoots,
                repeats=not is_free,
            )
        )
        shortage = attempt.begin(compiled, symbols) if attempt else None
        differentiation = runtime.Differentiation()
        differentiation.outputs, differentiation.reached = [*captured.graph.tangents], self._reached
        differentiation.spends_state = self._handover.may_repeat_backward
        if autograd.is_of_checkpoint(hook):
            differentiation.is_checkpointed = True
            dynamo.keep_order_of_graphs()
        differentiation.unsaved, fetched = self._unsaved.find_watched(args, compiled.graph.pinned)
        has_choice = len(captured.graph.tangents) > 1
        if has_choice:
            differentiation.observe = self._expected.observe
        differentiation.pause = pause
        watch = outside.find_watch(compiled, symbols, self._grad_mode) if is_free else None
        held_outside = watch.begin_call(pause) if watch else 0
        entry = None
        if ledger:
            reruns = self._is_worth_evicting(compiled, args)
            entry = Call(compiled, symbols, args, pause, reruns)
            ledger.begin(entry, held_outside)
        elif is_free:
            self._watch_losses(pause, compiled)
        if ledger or watch:
            differentiation.prepare = functools.partial(_prepare, ledger, entry, watch)
        program = compiled.load(entry.choice.limit if entry else None)

        seed = (
            torch.empty((), dtype=torch.int64, device=device).random_()
            if program.uses_seed
            else None
        )
        checking = os.environ.get("LOWTIDE_CHECK") == "1"
        call = runtime.CallOptions(all_symbols, device, seed, checking, self._recorder)
        call.shortage, call.fetched = shortage, fetched
        call.limit = self._overshoots.find_limit(program, compiled.plan, symbols)
        may_rerun = has_choice or program.saves_outputs or self._handover.may_repeat_backward
        if present and self._reruns.are_possible and (may_rerun or (entry and entry.can_rerun)):
            self._reruns.allow(
                differentiation,
                args,
                Specialization(program, present, flags, skip, compiled.graph.pinned),
                symbols,
                call,
                lambda: entry.choice.limit if entry and entry.is_evicted else None,
            )

        outputs = program.forward(args, call, differentiation)
        call.limit = None  # It is this program's, and a rerun runs another.
        if ledger and entry:
            ledger.end(entry, outputs)
        host_room.claim(pause, compiled.loaded.host_bytes - self._handover.offloaded_bytes)
        if watch:
            watch.end_call(compiled, symbols, outputs)
        remaining = iter(outputs)
        return [
            next(remaining) if isinstance(v, Tensor) else _evaluate(v, symbols)
            for v in captured.returns
        ]

    def _find_within_room(self, find: Callable[[], Compiled]) -> Compiled:
        if make_room := self._handover.make_room:
            with contextlib.suppress(BudgetError):
                compiled = find()
                if self._options.budget != "auto" or compiled.plan.fits:
                    return compiled
            make_room()
        return find()

    def _is_worth_evicting(self, compiled: Compiled, args: list[Any]) -> bool:
        """A rerun needs a copy of each input that the call reads and then changes."""
        copied = self._reruns.count_copied_bytes(args)
        return self._reruns.are_possible and _LEAST_GAIN * copied < compiled.plan.saved_bytes

    def _watch_losses(self, pause: "Pause", compiled: Compiled) -> None:
        if self._losses is None:
            return
        self._losses = [*(each for each in self._losses if each.is_held()), pause]
        if len(self._losses) == _MANY_LOSSES:
            self._losses = None
            warnings.warn(
                f"{_MANY_LOSSES} losses of one graph are waiting for backward, as in a summed "
                f"loss, and each keeps {describe_bytes(compiled.plan.saved_bytes)} alive. Call "
                "backward() on each in turn, detach() those that are only logged, or give Lowtide "
                "a budget other than 'auto', under which they run in sequence.",
                stacklevel=2,
            )

    def _add_extras(self, args: list[Any]) -> None:
        real = self._captured.symbols.real
        args += [
            extra
            if isinstance(extra, torch.Tensor)
            else torch.tensor(real(extra, args), dtype=torch.float64, device="cpu")
            for extra in self._captured.extras
        ]

    def _make_request(
        self, present: frozenset[int], flags: Flags, skip: Skip | None, args: list[Any]
    ) -> Request:
        graph = replace(
            self._captured.graph,
            transient=self._captured.graph.transient | self._unsaved.find_transient(args),
            consumed=self._find_consumed(args),
            why_kept=self._handover.why_kept,
            pinned=self._find_pinned(args),
        )
        return Request(graph, present, self._masks, flags, skip)

    def _find_pinned(self, args: list[Any]) -> frozenset[int]:
        is_pinned, inputs = self._handover.is_pinned, self._captured.graph.inputs
        return frozenset(i for i in inputs if is_pinned(args[i])) if is_pinned else frozenset()

    def _find_consumed(self, args: list[Any]) -> frozenset[int]:
        weights = self._handover.consumed
        inputs = self._captured.graph.gradients if weights else ()
        return frozenset(index for index in inputs if id(args[index]) in weights)

    def _check_aliases(self, args: list[Any]) -> None:
        """Tracing assumed that a changed input overlaps no other, and no guard holds it to that."""
        if not self._reruns.written:
            return
        owners: dict[int, int] = {}
        for index in self._captured.graph.inputs:
            other = owners.setdefault(args[index].untyped_storage().data_ptr(), index)
            if (
                other != index
                and args[index].numel()
                and {index, other} & self._reruns.written.keys()
            ):
                raise UnplannableError("it changes an input that shares its storage with another")


def _prepare(ledger: Ledger | None, entry: Call | None, watch: outside.Watch | None) -> None:
    """Backward has reached a call."""
    if ledger and entry:
        ledger.prepare(entry)
    if watch:
        watch.follow_backward(ledger.leave_room if ledger else None)


def _evaluate(value: Any, symbols: list[int]) -> Any:
    return at_bounds(value, symbols) if hasattr(value, "free_symbols") else value
