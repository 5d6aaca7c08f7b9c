"""The programs compiled for one graph, and the choice among them."""

import contextlib
import threading
import zlib
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

from lowtide import _blas, _operators, _plan
from lowtide._compiler import compile_program
from lowtide._errors import BudgetError, UnplannableError
from lowtide._graph import Graph
from lowtide._importer import write_graph
from lowtide._options import Options
from lowtide._sizes import Symbols
from lowtide._targets import Target


class Programs:
    """One for each specialization of the graph, and each range of sizes."""

    def __init__(self, symbols: Symbols, options: Options, target: Target, *, listed: bool) -> None:
        self._symbols = symbols
        self._options = options
        self._target = target
        self._listed = listed  # Whether they appear in lowtide.plans().
        self._compiled: dict[Hashable, list[tuple[list[int], Any]]] = {}
        self._refusal: str | None = None
        self._lock = threading.RLock()

    def find(
        self, key: Hashable, specialize: Callable[[], Graph], values: list[int], args: list[Any]
    ) -> Any:
        """The program for a call whose symbols have `values`. `key` names the specialization."""
        with self._lock:
            for bounds, program in self._compiled.setdefault(key, []):
                if all(value <= bound for value, bound in zip(values, bounds, strict=True)):
                    return program
            if self._refusal is not None:
                raise UnplannableError(self._refusal)
            graph, bounds = specialize(), self._symbols.roomy_bounds(args)
            if bounds != values:
                with contextlib.suppress(BudgetError, UnplannableError):
                    return self._add(key, graph, bounds)
            try:
                return self._add(key, graph, values)
            except UnplannableError as error:
                self._refusal = str(error)
                raise

    def _add(self, key: Hashable, graph: Graph, bounds: list[int]) -> Any:
        program, plan = compile_graph(graph, bounds, self._options, self._target)
        if self._listed:
            _plan.record(plan)
        self._compiled[key].append((bounds, program))
        return program


def compile_graph(
    graph: Graph, bounds: list[int], options: Options, target: Target
) -> tuple[Any, _plan.Plan]:
    largest = _operators.largest_product(graph.forward + graph.backward, bounds)
    retained = _blas.retained_bytes(largest, target, options.cuda_graphs)
    text = write_graph(graph, bounds, options, target, retained)
    size = options.budget_bytes
    program = compile_program(text, options.budget if size is None else str(size), target)
    if options.budget == "auto":
        room = max(target.available_bytes(program.summary.input_bytes), 0)
        if program.summary.peak_bytes + retained > room:
            try:
                program = compile_program(text, str(room), target)
            except BudgetError:
                program = compile_program(text, "min", target)
    plan = _describe(program.summary, options.budget, text, retained)
    return program, replace(plan, keeps_gradients=graph.why_kept if graph.gradients else None)


def _describe(summary: Any, budget: str, text: str, retained: int) -> _plan.Plan:
    return _plan.Plan(
        budget=budget,
        peak_bytes=summary.peak_bytes + retained,
        library_bytes=retained,
        total_bytes=summary.peak_bytes + retained + summary.input_bytes,
        arena_bytes=summary.arena_bytes,
        adopted_share=summary.adopted_bytes / max(summary.adopted_bytes + summary.placed_bytes, 1),
        seconds=summary.seconds,
        frontier=tuple(map(_plan.Point, summary.frontier_bytes, summary.frontier_seconds)),
        _graph=zlib.compress(text.encode()),
    )
