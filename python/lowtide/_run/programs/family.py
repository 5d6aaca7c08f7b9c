"""The programs compiled for one graph, and the choice among them."""

import contextlib
import hashlib
import itertools
import math
import threading
import weakref
from collections.abc import Callable, Hashable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lowtide import _native
from lowtide._emit.importer import is_generated, write_graph
from lowtide._errors import BudgetError, UnplannableError
from lowtide._explain.plan import Plan, describe_plan, record_plan
from lowtide._explain.report import Setting
from lowtide._explain.source import Source, attempt
from lowtide._ir.graph import Graph
from lowtide._ir.sizes import Room, Symbols, at_bounds
from lowtide._ops import operators
from lowtide._options import Options
from lowtide._rewrite.pipeline import Request, Rewritten, rewrite
from lowtide._run.account import host_room
from lowtide._run.account.room import coming_bytes, reserve_bytes
from lowtide._toolchain import blas
from lowtide._toolchain.compiler import compile_program
from lowtide._toolchain.targets import Target

if TYPE_CHECKING:
    from lowtide._runtime import Program

# How far a bound rises when a call outgrows it. A size as the budget would pay for so much room
# with recomputation, so its bounds only double.
_GROWTH = 4
_AMPLE = 8  # Free memory of this many times a step and its weights holds any optimizer's state.
_numbers = itertools.count()


class Compiled:
    """A graph at some bounds, with the program that a budget picks for it."""

    def __init__(
        self,
        family: "Programs",
        key: Hashable,
        rewritten: Rewritten,
        bounds: list[int],
        values: list[int],
    ) -> None:
        self.family, self.key, self.bounds = family, key, bounds
        self.rewritten, self.graph = rewritten, rewritten.as_eager
        gradients = self.graph.gradients.values()
        self.gradient_bytes = sum(at_bounds(tensor.nbytes, bounds) for tensor in gradients)
        self.number = next(_numbers)
        options = replace(family.options, host_budget=family.find_host_room())
        self._forms, self._retained = write_file(rewritten, bounds, values, options, family.target)
        if family.target.device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
            # Or the plan would split the ordinary segments that trials and eager code have left.
            torch.cuda.empty_cache()
        self._programs: dict[str, tuple[Program, Plan]] = {}
        self._listed: set[str] = set()
        self.budget = ""
        self.loaded = Plan(budget="")  # That of the program that `load` gave last.

    def choose(self, budget: str, *, must_fit: bool) -> None:
        """With `must_fit`, `auto` fails instead of giving up time to fit the device."""
        plan = self._compile(budget)[1]
        if budget == "auto" and not plan.fits:
            if must_fit:
                raise BudgetError(max(plan._room, 0), plan.peak_bytes)
            budget = self._reachable(max(plan._room, 0))
        self.budget = budget

    def lower(self, missing: int) -> bool:
        """Take a plan that is smaller by `missing` bytes, and fits now. Say if it is smaller."""
        with self.family.lock:
            before = self.plan
            free = self.family.describe_device(0, before.peak_bytes)
            assert free.capacity_bytes is not None
            room = min(before.peak_bytes - missing, free.capacity_bytes - free.reserve_bytes)
            self.budget = self._reachable(max(room, 0))
            return self.plan.peak_bytes < before.peak_bytes

    @property
    def plan(self) -> Plan:
        return self._programs[self.budget][1]

    def load(self, limit: int | None = None) -> "Program":
        """The program, or else the fastest within `limit` bytes, or else the smallest."""
        with self.family.lock:
            same = limit is None or limit == self.plan.peak_bytes
            budget = self.budget if same or limit is None else self._reachable(limit)
            program, self.loaded = self._programs[budget]
            if self.family.listed and budget not in self._listed:
                self._listed.add(budget)
                record_plan(self.loaded)
            return program

    def _reachable(self, limit: int) -> str:
        try:
            self._compile(str(limit))
        except BudgetError:
            self._programs[str(limit)] = self._compile("min")
        return str(limit)

    def _compile(self, budget: str) -> tuple["Program", Plan]:
        if budget not in self._programs:
            self._programs[budget] = attempt(self._forms, budget, self._compile_form)
        return self._programs[budget]

    def _compile_form(self, source: Source) -> tuple["Program", Plan]:
        options, target = self.family.options, self.family.target
        if options.save_graphs is not None:
            _save(source, Path(options.save_graphs))
        program = compile_program(source.text, source.budget, target, options.stream_limit)
        summary = program.summary
        setting = self.family.describe_device(summary.input_bytes, summary.peak_bytes)
        plan = describe_plan(summary, options.budget, source, self._retained, setting)
        kept = self.graph.why_kept if self.graph.gradients else None
        return program, replace(plan, keeps_gradients=kept)


class Programs:
    """One for each specialization of the graph, and each range of sizes."""

    def __init__(self, symbols: Symbols, options: Options, target: Target, *, listed: bool) -> None:
        self.options, self.target = options, target
        self.listed = listed  # Whether they appear in lowtide.plans().
        self.offloaded_bytes = 0  # What the caller keeps on the host, for the plans to say.
        self.lock = threading.RLock()
        self._symbols = symbols
        self._compiled: dict[Hashable, list[Compiled]] = {}
        self._too_roomy: list[tuple[Hashable, list[int]]] = []
        self._room: Room = {}
        self._refusal: str | None = None
        self._trained: list[weakref.ref[Tensor]] = []

    def describe_device(self, input_bytes: int, peak_bytes: int) -> Setting:
        """What is free now, less what optimizers will take, for a graph with these figures."""
        target, trained = self.target, [w for each in self._trained if (w := each()) is not None]
        free, reserve = target.available_bytes(input_bytes), reserve_bytes(target)
        # Looking for optimizers takes a moment, which is spent only if it could matter.
        is_ample = _AMPLE * (peak_bytes + sum(weight.nbytes for weight in trained)) < free - reserve
        if trained and not is_ample:
            free -= coming_bytes(trained, target.device)
        capacity = max(free, 0) + input_bytes
        return Setting(capacity, reserve_bytes=reserve, host_bytes=self.offloaded_bytes)

    def find_host_room(self) -> int:
        return host_room.find_left(self.options.host_budget)

    def find(
        self,
        key: Hashable,
        make_request: Callable[[], Request],
        values: list[int],
        args: list[Any],
        *,
        overshoots: bool = False,
        repeats: bool = False,
    ) -> Compiled:
        """For a call whose symbols have `values`. `key` names the specialization.

        With `overshoots`, a budget that cannot be met gives the smallest plan and no error. With
        `repeats`, the same call gets the same answer whatever is compiled in between.
        """
        with self.lock:
            known = self._compiled.setdefault(key, [])
            for compiled in sorted(known, key=lambda each: each.number) if repeats else known:
                covers = all(n <= bound for n, bound in zip(values, compiled.bounds, strict=True))
                if covers and (
                    repeats
                    or compiled.plan.host_bytes - self.offloaded_bytes <= self.find_host_room()
                ):
                    return compiled
            if self._refusal is not None:
                raise UnplannableError(self._refusal)
            graph = prepare(make_request(), self.options, self.target)
            trained = (args[index] for index in graph.as_eager.gradients)
            self._trained = [weakref.ref(tensor) for tensor in trained if tensor.is_leaf]
            growth = _GROWTH if self.options.budget_bytes is None else 1
            for room, bounds in self._symbols.propose_bounds(args, self._room, growth):
                if bounds != values and (key, bounds) not in self._too_roomy:
                    with contextlib.suppress(BudgetError, UnplannableError):
                        compiled = self.add(key, graph, bounds, values=values, must_fit=True)
                        self._room = room
                        return compiled
                    self._too_roomy.append((key, bounds))
                elif bounds == values:
                    self._room = room
                    break
            try:
                return self.add(key, graph, values, overshoots=overshoots)
            except UnplannableError as error:
                self._refusal = str(error)
                raise

    def add(
        self,
        key: Hashable,
        graph: Rewritten,
        bounds: list[int],
        *,
        values: list[int] | None = None,
        must_fit: bool = False,
        overshoots: bool = False,
    ) -> Compiled:
        with self.lock:
            compiled = Compiled(self, key, graph, bounds, values or bounds)
            size = self.options.budget_bytes
            try:
                compiled.choose(
                    self.options.budget if size is None else str(size), must_fit=must_fit
                )
            except BudgetError:
                if not overshoots:
                    raise
                compiled.choose("min", must_fit=False)
            self._compiled[key].append(compiled)
            self._compiled[key].sort(key=lambda each: math.prod(each.bounds))
            return compiled


def run_probe(
    programs: Programs, probe: Graph, symbols: list[int], args: list[Any]
) -> list[Tensor]:
    """The outputs of a small graph that looks at a call's arguments ahead of it."""
    runtime = _native.runtime()
    program = programs.find(id(probe), lambda: Request(probe), symbols, args).load()
    call = runtime.CallOptions(symbols, programs.target.device, None, False, None)
    return list(program.forward(list(args), call, runtime.Differentiation()))


def prepare(request: Request, options: Options, target: Target) -> Rewritten:
    may_reorder = options.rng == "counter"
    return rewrite(request, target, lambda node: is_generated(node, options), may_reorder)


def write_file(
    rewritten: Rewritten,
    bounds: list[int],
    values: list[int] | None,
    options: Options,
    target: Target,
) -> tuple[list[Source], int]:
    """The forms of the graph file, and the bytes that libraries keep beside its plan."""
    graph = rewritten.as_eager
    if (rows := rewritten.most_kept_rows) is not None:
        bounds = [*bounds, at_bounds(rows, bounds)]
        values = values if values is None else [*values, at_bounds(rows, values)]
    largest = operators.largest_product(graph.forward + graph.backward, bounds)
    retained = blas.retained_bytes(largest, target, options.cuda_graphs)
    forms = write_graph(rewritten, bounds, values, options, target, retained)
    return list(map(Source.of, forms)), retained


def _save(source: Source, folder: Path) -> None:
    """Ahead of the compile, so that one that fails can be reproduced too."""
    folder.mkdir(parents=True, exist_ok=True)
    source.save(
        folder / f"{hashlib.sha256(source.compressed).hexdigest()[:12]}-{source.budget}.mlir"
    )
