"""A captured graph as a function: picks a program for each call, and runs it."""

import contextlib
import functools
import os
import re
import threading
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from lowtide import _native, _operators, _plan, _tangents, _torch
from lowtide._capture import Captured
from lowtide._compiler import compile_program
from lowtide._errors import BudgetError, UnplannableError
from lowtide._graph import Graph, Tensor
from lowtide._importer import write_graph
from lowtide._options import Options
from lowtide._sizes import at_bounds


@dataclass(frozen=True)
class _Variant:
    """A program for one set of differentiated outputs, and sizes up to `bounds`."""

    present: frozenset[int]
    replays: bool  # Whether it is only run for its gradients, and so changes no input.
    bounds: list[int]
    program: Any


class Step:
    """Runs forward, and leaves backward to autograd.

    The plan depends on which outputs will be differentiated, which forward cannot know. It starts
    from a guess and then follows what backward has seen. A backward that goes beyond the plan is
    served by running the step again, with the same random numbers.
    """

    def __init__(self, captured: Captured, options: Options) -> None:
        self._captured = captured
        self._options = options
        self._variants: list[_Variant] = []
        self._refusal: str | None = None
        self._lock = threading.RLock()
        self._guess = _tangents.guess(captured.graph)
        self._observed: frozenset[int] = frozenset()
        self._draws = any(_operators.effect(node) == "random" for node in captured.graph.forward)
        graph = _tangents.without_dead_nodes(replace(captured.graph, writes=[]))
        read = {tensor.storage for node in graph.forward + graph.backward for tensor in node.inputs}
        written = {target for target, _ in captured.graph.writes} | captured.graph.transient
        self._written = {i: t in read for i, t in graph.inputs.items() if t in written}

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        captured, runtime = self._captured, _native.runtime()
        args += [
            extra
            if isinstance(extra, torch.Tensor)
            else torch.tensor(captured.symbols.real(extra, args), dtype=torch.float64, device="cpu")
            for extra in captured.extras
        ]
        self._check_aliases(args)
        symbols = captured.symbols.values(args)
        # A checkpoint around this graph runs it twice, and needs the same plan both times.
        follows = self._observed and not _torch.saved_tensor_hooks_are_active()
        present = self._observed if follows else self._guess
        program = self._find(present, False, symbols, args)

        seed = (
            int(torch.empty((), dtype=torch.int64, device="cpu").random_())
            if program.uses_seed
            else 0
        )
        call = runtime.CallOptions(symbols, seed, os.environ.get("LOWTIDE_CHECK") == "1")
        how = runtime.Differentiation()
        how.outputs, how.inputs = list(captured.graph.tangents), list(captured.graph.gradients)
        how.observe = self._observe
        if how.outputs and (present != captured.graph.tangents.keys() or program.saves_outputs):
            state = torch.get_rng_state() if self._draws else None
            scalars = [None if isinstance(arg, torch.Tensor) else arg for arg in args]
            replay = functools.partial(self._replay, scalars, symbols, call, state)
            how.set_replay(replay, self._preserve(args))

        outputs = iter(program.forward(args, call, how))
        return [
            next(outputs) if isinstance(v, Tensor) else _evaluate(v, symbols)
            for v in captured.returns
        ]

    def _check_aliases(self, args: list[Any]) -> None:
        """Tracing assumed that a changed input overlaps no other, and no guard holds it to that."""
        if not self._written:
            return
        owners: dict[int, int] = {}
        for index in self._captured.graph.inputs:
            other = owners.setdefault(args[index].untyped_storage().data_ptr(), index)
            if other != index and args[index].numel() and {index, other} & self._written.keys():
                raise UnplannableError("it changes an input that shares its storage with another")

    def _preserve(self, args: list[Any]) -> list[Any]:
        """The inputs as a replay needs them. `.data` hides later updates from the version check."""
        kept = list(args)
        for index, is_read in self._written.items():
            kept[index] = args[index].detach().clone() if is_read else args[index].data
        return kept

    def _observe(self, present: list[int]) -> None:
        self._observed |= frozenset(present)

    def _replay(
        self,
        scalars: list[Any],
        symbols: list[int],
        call: Any,
        state: torch.Tensor | None,
        tensors: list[torch.Tensor | None],
        tangents: dict[int, torch.Tensor],
    ) -> Any:
        args = [scalar if t is None else t for scalar, t in zip(scalars, tensors, strict=True)]
        program = self._find(frozenset(tangents), True, symbols, args)
        with torch.random.fork_rng(devices=[], enabled=state is not None):
            if state is not None:
                torch.set_rng_state(state)
            return program.gradients(args, call, tangents)

    def _find(
        self, present: frozenset[int], replays: bool, symbols: list[int], args: list[Any]
    ) -> Any:
        with self._lock:
            for variant in self._variants:
                fits = all(
                    value <= bound for value, bound in zip(symbols, variant.bounds, strict=True)
                )
                if (variant.present, variant.replays) == (present, replays) and fits:
                    return variant.program
            if self._refusal is not None:
                raise UnplannableError(self._refusal)
            bounds, program = self._captured.symbols.roomy_bounds(args), None
            if bounds != symbols:
                with contextlib.suppress(BudgetError, UnplannableError):
                    program = self._compile(present, replays, bounds, args)
            if program is None:
                bounds = symbols
                try:
                    program = self._compile(present, replays, bounds, args)
                except UnplannableError as error:
                    self._refusal = str(error)
                    raise
            self._variants.append(_Variant(present, replays, bounds, program))
            return program

    def _compile(
        self, present: frozenset[int], replays: bool, bounds: list[int], args: list[Any]
    ) -> Any:
        graph, budget = self._captured.graph, self._options.budget
        if replays:
            graph = _tangents.specialize(replace(graph, writes=[], transient=frozenset()), present)
        else:
            graph = _tangents.specialize(graph, present)
            graph = replace(graph, transient=graph.transient | _find_unsaved(graph, args))
        text = write_graph(graph, bounds, self._options)
        program = compile_program(text, budget)
        if budget == "auto" and program.summary.peak_bytes > (room := _available_bytes()):
            try:
                program = compile_program(text, str(room))
            except BudgetError:
                program = compile_program(text, "min")
        if not replays:
            _plan.record(_describe(program.summary, budget, text))
        return program


def _find_unsaved(graph: Graph, args: list[Any]) -> set[Tensor]:
    """The inputs that eager would let the caller change before backward, weights aside."""
    saving = [*graph.backward, *(node for node in graph.forward if node.checkpoint is not None)]
    saved = {tensor.storage for node in saving for tensor in node.inputs}
    return {
        tensor
        for index, tensor in graph.inputs.items()
        if tensor not in saved and not isinstance(args[index], torch.nn.Parameter)
    }


def _evaluate(value: Any, symbols: list[int]) -> Any:
    return at_bounds(value, symbols) if hasattr(value, "free_symbols") else value


def _available_bytes() -> int:
    found = re.search(r"MemAvailable: *(\d+) kB", Path("/proc/meminfo").read_text())
    return int(found[1]) * 1024 if found else 2**62


def _describe(summary: Any, budget: str, text: str) -> _plan.Plan:
    return _plan.Plan(
        budget=budget,
        peak_bytes=summary.peak_bytes,
        total_bytes=summary.peak_bytes + summary.input_bytes,
        arena_bytes=summary.arena_bytes,
        adopted_share=summary.adopted_bytes / max(summary.adopted_bytes + summary.placed_bytes, 1),
        _graph=zlib.compress(text.encode()),
    )
