"""Gradients from a call's inputs alone: the step runs again, with the same random numbers."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from lowtide._ir.graph import Graph
from lowtide._ops import operators
from lowtide._rewrite.masks import Masks
from lowtide._rewrite.pipeline import Request
from lowtide._rewrite.tangents import without_dead_nodes
from lowtide._run import random_state
from lowtide._run.programs.family import Programs
from lowtide._run.programs.prologue import Reading

if TYPE_CHECKING:
    from lowtide._runtime import CallOptions, Differentiation, Program, Run


class Specialization(NamedTuple):
    """What a call was planned for, and the program that ran it."""

    program: "Program"
    limit: int  # The budget that gets it.
    graph: Graph
    reading: Reading


class Reruns:
    """Serves the backward of a call that was evicted, or that reaches unplanned outputs."""

    def __init__(self, graph: Graph, masks: Masks, programs: Programs) -> None:
        self._graph, self._masks, self._programs = graph, masks, programs
        self._device = programs.target.device
        self._draws = any(operators.effect(node) == "random" for node in graph.forward)
        self.are_possible = not any(map(operators.acts_outside, graph.forward))
        """An effect must happen once, and the other ranks would not take part in a second run."""
        live = without_dead_nodes(replace(graph, writes=[]))
        read = {tensor.storage for node in live.forward + live.backward for tensor in node.inputs}
        written = {target for target, _ in graph.writes} | graph.transient
        self.written = {i: t in read for i, t in graph.inputs.items() if t in written}
        """For each input that the call changes, whether a rerun reads it."""

    def count_copied_bytes(self, args: list[Any]) -> int:
        return sum(args[index].nbytes for index, is_read in self.written.items() if is_read)

    def allow(
        self,
        differentiation: "Differentiation",
        args: list[Any],
        shown: Specialization,
        call: "CallOptions",
        get_limit: Callable[[], int | None],
    ) -> None:
        """`.data` hides the call's own updates from the version check."""
        state = random_state.get(self._device) if self._draws else []
        scalars = [None if isinstance(arg, torch.Tensor) else arg for arg in args]
        # Autograd refuses to save what inference mode made.
        kept = [a.clone() if isinstance(a, torch.Tensor) and a.is_inference() else a for a in args]
        for index, is_read in self.written.items():
            kept[index] = args[index].detach().clone() if is_read else args[index].data
        rerun = functools.partial(self._run, shown, scalars, call, state, get_limit)
        differentiation.weights = {
            i for i, a in enumerate(args) if isinstance(a, torch.nn.Parameter)
        }
        differentiation.set_rerun(rerun, kept)

    def _run(
        self,
        shown: Specialization,
        scalars: list[Any],
        call: "CallOptions",
        state: list[torch.Tensor],
        get_limit: Callable[[], int | None],
        tensors: list[torch.Tensor | None],
        outputs: list[int],
    ) -> "Run":
        args = [scalar if t is None else t for scalar, t in zip(scalars, tensors, strict=True)]

        limit, present, reading = get_limit(), frozenset(outputs), shown.reading

        def make_request() -> Request:
            # The caller has the outputs. Each that needs no tangent gives way to one that does.
            own = self._graph.outputs
            graph = replace(
                self._graph,
                outputs=[own[i if i in present else outputs[0]] for i in range(len(own))],
                writes=[],
                transient=frozenset(),
                pinned=shown.graph.pinned,
                consumed=shown.graph.consumed,
            )
            return Request(graph, present, self._masks, reading.flags, reading.skip)

        is_same = limit is None or (limit == shown.limit and not self.written)
        if is_same and present == shown.graph.tangents.keys():
            program = shown.program
            for index in self.written:
                args[index] = args[index].clone()
        else:
            key = present, reading.flags, frozenset(shown.graph.consumed)
            program = self._programs.find(key, make_request, reading.symbols, args).load(limit)
        later = random_state.get(self._device) if state else []
        random_state.put(self._device, state)
        try:
            return program.start(args, call)
        finally:
            random_state.put(self._device, later)
