"""Holds all the graphs of a step to one budget.

The first graph runs before the second is even traced. So the first step plans as it goes: a call
that needs room evicts earlier ones, which then rerun their forward when backward reaches them.
When backward starts, all the calls are known, and `sharing` plans the steps that follow.
"""

import functools
import math
import threading
from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from lowtide import _native, _torch
from lowtide._errors import BudgetError
from lowtide._ir.sizes import at_bounds
from lowtide._options import Options
from lowtide._run.account import sharing
from lowtide._run.account.sharing import Choice, Demand
from lowtide._run.programs.family import Compiled
from lowtide._torch import distributed

if TYPE_CHECKING:
    from lowtide._runtime import Pause

_FORWARD_SHARE = 1 / 3  # Of a step's time.
_NEGLIGIBLE_BYTES = 2**16  # Of eager code between the graphs.
_MAX_PROGRAMS = 6  # That one graph is compiled to, however often a step calls it.


class Call:
    """A call of one graph, from its forward until its backward. It keeps no tensor alive."""

    def __init__(
        self, compiled: Compiled, symbols: list[int], args: list[Any], pause: "Pause", reruns: bool
    ) -> None:
        self.compiled, self.symbols, self.can_rerun = compiled, symbols, reruns
        self.pause = pause
        graph = compiled.graph
        tensors = {index: args[index] for index in graph.inputs if args[index] is not None}
        computed = (t for t in tensors.values() if not t.is_leaf)
        self.activations = _follow(t for t in computed if not isinstance(t, torch.nn.Parameter))
        # By storage for an activation, and by `id` for a weight.
        self.gradients = {
            (id(t) if t.is_leaf else _torch.StorageWeakRef(t.untyped_storage())): t.nbytes
            for t in map(tensors.__getitem__, graph.gradients)
        }
        self.consumed = {id(args[index]) for index in graph.consumed}
        self.changeable = [i for i, t in graph.inputs.items() if t in graph.transient]
        self.alive: dict[Any, int] = {}  # The activations that existed as it began.
        self.position = 0  # Among the calls that were waiting for backward.
        self.choice = self.default = _describe_default(compiled)
        self.is_evicted = self.is_prepared = False

    @property
    def place(self) -> Hashable:
        return self.position, self.compiled.number

    @functools.cached_property
    def choices(self) -> list[Choice]:
        return _list_choices(self.compiled, self.changeable, self.can_rerun)

    @property
    def saved(self) -> int:
        return self.choices[-1].saved if self.is_evicted else self.choice.saved

    def evict(self) -> None:
        gains = self.choice.reruns or self.choices[-1].saved < self.saved
        if self.can_rerun and gains and not self.is_evicted:
            self.is_evicted = self.pause.evict(self.changeable)

    def fit(self, room: float, reruns: bool) -> None:
        """Take the fastest choice within `room`, or else the smallest."""
        choices = [choice for choice in self.choices if choice.reruns == reruns]
        self.choice = next((choice for choice in choices if choice.peak <= room), choices[-1])


class Ledger:
    """The calls that are waiting for backward under one budget, and what was planned for them."""

    def __init__(self, options: Options) -> None:
        self._name, self._bytes = options.budget, options.budget_bytes
        self._calls: list[Call] = []
        self._planned: dict[Hashable, Choice] = {}  # By place in the step.
        self._steps: dict[Hashable, tuple[list[int], Sequence[Choice]]] = {}
        self._outside: dict[Hashable, int] = {}  # The room for eager code, by place.
        self._last: tuple[list[Call], list[int]] = [], []  # The latest step, as `_plan` takes it.

    def is_in_step(self) -> bool:
        self._calls = [call for call in self._calls if call.pause.is_held()]
        return bool(self._calls)

    def begin(self, call: Call, outside: int) -> None:
        """Choose the call's program, and make room for it. Eager code holds `outside` bytes."""
        self.is_in_step()
        for each in (*self._calls, call):
            call.alive |= {ref: n for ref, n in each.activations.items() if not ref.expired()}
        call.position = len(self._calls)
        call.choice = self._planned.get(call.place, call.default)
        if outside > self._outside.get(call.place, _NEGLIGIBLE_BYTES):
            self._outside[call.place] = outside
            self._steps.clear()
        if self._bytes is None:
            is_new = call.compiled.graph.tangents and call.place not in self._planned
            for earlier in self._calls if is_new else ():
                earlier.evict()
        elif self._calls:
            beside = sum(call.alive.values()) + self._outside.get(call.place, 0)
            room = _make_room(self._calls, self._bytes - beside, call.choice.peak)
            if call.choice.peak > room:
                call.fit(room, reruns=False)

    def end(self, call: Call, outputs: Sequence[torch.Tensor]) -> None:
        call.activations |= _follow(outputs)
        if call.choice.reruns:
            call.evict()
        self._calls.append(call)

    def prepare(self, call: Call) -> None:
        """Backward has reached `call`. If it is the first, settle how all of them run."""
        if call.is_prepared:
            return
        held = [each for each in self._calls if each.pause.is_held()]
        calls = [each for each in held if each is call or each.pause.is_awaited()]
        if not calls:
            return
        beside = count_beside(calls)
        self._last = calls, beside
        choices = self._plan(calls, beside)
        earlier = [each for each in held if each not in calls]
        for each, bytes_beside, choice in zip(calls, beside, choices, strict=True):
            self._planned[each.place], each.is_prepared = choice, True
            if self._bytes is not None:
                room = self._bytes - bytes_beside - self._outside.get(each.place, 0)
                self._enforce(each, earlier, room)
            earlier.append(each)

    def can_meet_budget(self) -> bool:
        """Whether the calls that wait for backward can. If not, they run as forward left them."""
        if self._bytes is None or not self.is_in_step():
            return True
        try:
            self._plan(self._calls, count_beside(self._calls))
        except BudgetError:
            for call in self._calls:
                call.is_prepared = True
            return False
        return True

    def leave_room(self, missing: int) -> bool:
        """The latest step passed the budget by `missing` bytes. Say if the next will hold less."""
        calls, beside = self._last
        before = [self._planned[call.place] for call in calls]
        for call in calls:
            self._outside[call.place] = self._outside.get(call.place, 0) + missing
        self._steps.clear()
        after = list(self._plan(calls, beside))
        self._planned.update(zip((call.place for call in calls), after, strict=True))
        return after != before

    def _enforce(self, call: Call, earlier: list[Call], room: int) -> None:
        """The forward has run already, so only eviction and a rerun can still save memory."""
        if not call.is_evicted and call.choice.peak > _make_room(earlier, room, call.choice.peak):
            call.is_evicted = call.can_rerun and call.pause.evict(call.changeable)
        if call.is_evicted:
            left = _make_room(earlier, room, call.choices[-1].peak)
            if not call.choice.reruns or call.choice.peak > left:
                call.fit(left, reruns=True)

    def _plan(self, calls: list[Call], beside: list[int]) -> Sequence[Choice]:
        first = calls[0]
        if len(calls) == 1 and first.default.peak + self._outside.get(first.place, 0) <= (
            math.inf if self._bytes is None else self._bytes
        ):
            return [first.default]
        known, choices = self._steps.get(tuple(call.place for call in calls), (beside, ()))
        most = list(map(max, known, beside))
        if not choices or most != known:
            choices = self._divide(calls, most)
            self._steps[tuple(call.place for call in calls)] = most, choices
        return choices

    def _divide(self, calls: list[Call], beside: list[int]) -> Sequence[Choice]:
        demands = [Demand(call.choices, n) for call, n in zip(calls, beside, strict=True)]
        if self._bytes is None:
            eager = sum(call.compiled.plan.eager_seconds for call in calls)
            return sharing.smallest(
                demands,
                _native.runtime().LEAN_SLOWDOWN * eager if self._name == "lean" else math.inf,
            )
        # What eager code holds is no reason to refuse a budget. It gets the smallest plans.
        if sharing.fastest(demands, self._bytes):
            pairs = zip(calls, demands, strict=True)
            demands = [Demand(c, n + self._outside.get(call.place, 0)) for call, (c, n) in pairs]
            choices = sharing.fastest(demands, self._bytes)
            return choices or sharing.smallest(demands, math.inf)
        roomy = [call for call in calls if call.compiled.bounds != call.symbols]
        if not roomy:
            error = BudgetError(self._bytes, sharing.least_budget(demands), graphs=len(calls))
            largest = max(calls, key=lambda call: min(choice.peak for choice in call.choices))
            raise largest.compiled.plan._require_source().explained(error)
        exact: dict[Compiled, Compiled] = {}
        for call in roomy:
            old = call.compiled
            if old not in exact or exact[old].bounds != call.symbols:
                exact[old] = old.family.add(old.key, old.rewritten, call.symbols, overshoots=True)
            call.compiled = exact[old]
            del call.choices
        return self._divide(calls, beside)


_threads = threading.local()


def find_ledger(options: Options) -> Ledger:
    """The graphs that one thread runs with one budget share it."""
    ledgers: dict[int | str, Ledger] = vars(_threads).setdefault("ledgers", {})
    key = options.budget_bytes or options.budget
    if key not in ledgers:
        ledgers[key] = Ledger(options)
    return ledgers[key]


def _follow(tensors: Iterable[torch.Tensor]) -> dict[Any, int]:
    storages = (tensor.untyped_storage() for tensor in tensors)
    return {_torch.StorageWeakRef(storage): storage.nbytes() for storage in storages}


def _make_room(earlier: Sequence[Call], room: int, wanted: int) -> int:
    """Evict the oldest calls until `wanted` bytes are left beside them. Return how many are."""
    room -= sum(call.saved for call in earlier)
    for call in earlier:
        if room < wanted:
            room += call.saved
            call.evict()
            room -= call.saved
    return room


def count_beside(calls: list[Call]) -> list[int]:
    """For each call, the activations between graphs and the gradients that later calls leave."""
    own = {ref for call in calls for ref in call.activations}
    shards = distributed.find_shard_bytes() if len(calls) > 1 else {}
    first_use = {
        key: index for index, call in reversed(list(enumerate(calls))) for key in call.gradients
    }
    beside, finished = [], 0
    pending: dict[
        Any, int
    ] = {}  # Gradients to which an earlier call will add, or that it will take.
    for index, call in reversed(list(enumerate(calls))):
        waiting = sum(n for key, n in pending.items() if isinstance(key, int) or key in call.alive)
        beside.append(finished + waiting + sum(n for ref, n in call.alive.items() if ref in own))
        for key, size in call.gradients.items():
            pending[key] = size
            if isinstance(key, int) and first_use[key] == index:
                del pending[key]
                finished += 0 if key in call.consumed else shards.get(key, size)
    return beside[::-1]


def _describe_default(compiled: Compiled) -> Choice:
    plan = compiled.plan
    return Choice(plan.peak_bytes, _with_idle(plan.saved_bytes), plan.seconds, plan.peak_bytes)


def _with_idle(saved: int) -> int:
    return saved + _native.runtime().slack_while_paused(saved)


def _list_choices(compiled: Compiled, changeable: list[int], can_rerun: bool) -> list[Choice]:
    """Fastest first, and those that rerun last."""
    plan, graph = compiled.plan, compiled.graph
    points = sharing.spread(list(zip(plan.frontier, plan._saved, strict=True)), _MAX_PROGRAMS)
    kept = {Choice(p.peak_bytes, _with_idle(saved), p.seconds, p.peak_bytes) for p, saved in points}
    choices = sorted({*kept, _describe_default(compiled)}, reverse=True)
    if not can_rerun:
        return choices

    def count(tensors: Iterable[Any]) -> int:
        return sum(at_bounds(tensor.nbytes, compiled.bounds) for tensor in tensors)

    # A rerun holds its tangents and copies throughout, and returns all its gradients at once.
    copies = count(graph.inputs[index] for index in changeable)
    extra = copies + count(graph.tangents.values())
    extra += count(graph.inputs[index] for index in graph.consumed)
    again = _FORWARD_SHARE * choices[0].seconds
    return choices + [
        Choice(c.peak + extra, copies, c.seconds + again, c.limit, True) for c in choices
    ]
