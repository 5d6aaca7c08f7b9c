"""Gradients from a call's inputs alone: the step runs again, with the same random numbers."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from lowtide._ir.graph import Graph
from lowtide._ops import operators
from lowtide._rewrite.ignored_rows import Skip
from lowtide._rewrite.masks import Flags, Masks
from lowtide._rewrite.pipeline import Request
from lowtide._rewrite.tangents import without_dead_nodes
from lowtide._run import random_state
from lowtide._run.programs.family import Programs

if TYPE_CHECKING:
    from lowtide._runtime import CallOptions, Differentiation, Program, Run


class Specialization(NamedTuple):
    """What a call was planned for, and the program that ran it."""

    program: "Program"
    present: frozenset[int]
    flags: Flags
    skip: Skip | None
    pinned: frozenset[int]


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
        symbols: list[int],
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
        rerun = functools.partial(self._run, shown, scalars, symbols, call, state, get_limit)
        differentiation.weights = {
            i for i, a in enumerate(args) if isinstance(a, torch.nn.Parameter)
        }
        differentiation.set_rerun(rerun, kept)

    def _run(
        self,
        shown: Specialization,
        scalars: list[Any],
        symbols: list[int],
        call: "CallOptions",
        state: list[torch.Tensor],
        get_limit: Callable[[], int | None],
        tensors: list[torch.Tensor | None],
        outputs: list[int],
    ) -> "Run":
        args = [scalar if t is None else t for scalar, t in zip(scalars, tensors, strict=True)]

        def make_request() -> Request:
            graph = replace(self._graph, writes=[], transient=frozenset(), pinned=shown.pinned)
            return Request(graph, present, self._masks, shown.flags, shown.skip)

        limit, present = get_limit(), frozenset(outputs)
        if limit is None and present == shown.present:
            program = shown.program
            for index in self.written:
                args[index] = args[index].clone()
        else:
            key, overshoots = (present, shown.flags), limit is not None
            compiled = self._programs.find(key, make_request, symbols, args, overshoots=overshoots)
            program = compiled.load(limit)
        later = random_state.get(self._device) if state else []
        random_state.put(self._device, state)
        try:
            return program.start(args, call)
        finally:
            random_state.put(self._device, later)
