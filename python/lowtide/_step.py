"""A captured graph as a function: picks a program for each call, and runs it."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from lowtide import _cuda_graphs, _native, _operators, _tangents, _torch
from lowtide._capture import Captured
from lowtide._errors import UnplannableError
from lowtide._graph import Graph, Tensor
from lowtide._masks import Masks
from lowtide._options import Options
from lowtide._plan import Plan
from lowtide._programs import Programs, compile_graph
from lowtide._sizes import at_bounds
from lowtide._targets import Target


@dataclass
class Handover:
    """What becomes of the gradients once backward hands them over."""

    consumed: frozenset[int] = frozenset()  # The `id` of each weight that is updated at once.
    why_kept: str | None = "the optimizer runs after backward"


class Step:
    """Runs forward, and leaves backward to autograd.

    The plan depends on which outputs will be differentiated, which forward cannot know. It starts
    from a guess and then follows what backward has seen. A backward that goes beyond the plan is
    served by running the step again, with the same random numbers.
    """

    def __init__(
        self, captured: Captured, options: Options, target: Target, handover: Handover | None = None
    ) -> None:
        self._captured, self._options, self._target = captured, options, target
        self._handover = handover or Handover()
        self._programs = Programs(captured.symbols, options, target, listed=True)
        self._replays = Programs(captured.symbols, options, target, listed=False)
        self._probes = Programs(captured.symbols, Options(), Target(), listed=False)
        self._masks = Masks(captured.graph, reads_inputs=target.name == "host")
        self._probed: dict[tuple[int, ...], tuple[bool, ...]] = {}
        self._recorder = _cuda_graphs.find_recorder(target.device) if options.cuda_graphs else None
        self._guess = _tangents.guess(captured.graph)
        self._observed: frozenset[int] = frozenset()
        self._draws = any(_operators.effect(node) == "random" for node in captured.graph.forward)
        graph = _tangents.without_dead_nodes(replace(captured.graph, writes=[]))
        read = {tensor.storage for node in graph.forward + graph.backward for tensor in node.inputs}
        written = {target for target, _ in captured.graph.writes} | captured.graph.transient
        self._written = {i: t in read for i, t in graph.inputs.items() if t in written}

    def predict(self, args: list[Any]) -> Plan:
        """The plan of a first call. `args` may be fake."""
        self._add_extras(args)
        symbols = self._captured.symbols.values(args)
        graph = self._specialize(self._guess, self._probe(symbols, args), args)
        return compile_graph(graph, symbols, self._options, self._target)[1]

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        captured, runtime, device = self._captured, _native.runtime(), self._target.device
        self._add_extras(args)
        self._check_aliases(args)
        symbols = captured.symbols.values(args)
        # A checkpoint around this graph runs it twice, and needs the same plan both times.
        follows = self._observed and not _torch.saved_tensor_hooks_are_active()
        present = self._observed if follows else self._guess
        flags = self._probe(symbols, args)
        specialize = functools.partial(self._specialize, present, flags, args)
        program = self._programs.find(
            (present, flags, self._handover.why_kept, self._find_consumed(args)),
            specialize,
            symbols,
            args,
        )

        seed = (
            torch.empty((), dtype=torch.int64, device=device).random_()
            if program.uses_seed
            else None
        )
        checking = os.environ.get("LOWTIDE_CHECK") == "1"
        call = runtime.CallOptions(symbols, device, seed, checking, self._recorder)
        how = runtime.Differentiation()
        how.outputs, how.inputs = list(captured.graph.tangents), list(captured.graph.gradients)
        how.observe = self._observe
        if how.outputs and (present != captured.graph.tangents.keys() or program.saves_outputs):
            state = _get_random_states(device) if self._draws else []
            scalars = [None if isinstance(arg, torch.Tensor) else arg for arg in args]
            replay = functools.partial(self._replay, flags, scalars, symbols, call, state)
            how.set_replay(replay, self._preserve(args))

        outputs = iter(program.forward(args, call, how))
        return [
            next(outputs) if isinstance(v, Tensor) else _evaluate(v, symbols)
            for v in captured.returns
        ]

    def _add_extras(self, args: list[Any]) -> None:
        real = self._captured.symbols.real
        args += [
            extra
            if isinstance(extra, torch.Tensor)
            else torch.tensor(real(extra, args), dtype=torch.float64, device="cpu")
            for extra in self._captured.extras
        ]

    def _specialize(
        self, present: frozenset[int], flags: tuple[bool, ...], args: list[Any]
    ) -> Graph:
        whole = self._captured.graph
        graph = _tangents.specialize(self._masks.drop(whole, flags), present)
        return replace(
            graph,
            transient=graph.transient | _find_unsaved(whole, args),
            consumed=self._find_consumed(args),
            why_kept=self._handover.why_kept,
        )

    def _find_consumed(self, args: list[Any]) -> frozenset[int]:
        weights = self._handover.consumed
        inputs = self._captured.graph.gradients if weights else ()
        return frozenset(index for index in inputs if id(args[index]) in weights)

    def _probe(self, symbols: list[int], args: list[Any]) -> tuple[bool, ...]:
        if not self._masks.probe.outputs:
            return ()
        if (flags := self._probed.get(tuple(symbols))) is not None:
            return flags
        runtime = _native.runtime()
        program = self._probes.find(None, lambda: self._masks.probe, symbols, args)
        call = runtime.CallOptions(symbols, torch.device("cpu"), None, False, None)
        flags = tuple(map(bool, program.forward(list(args), call, runtime.Differentiation())))
        if not self._masks.probe.inputs:
            self._probed[tuple(symbols)] = flags
        return flags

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
        flags: tuple[bool, ...],
        scalars: list[Any],
        symbols: list[int],
        call: Any,
        state: list[torch.Tensor],
        tensors: list[torch.Tensor | None],
        tangents: dict[int, torch.Tensor],
    ) -> Any:
        args = [scalar if t is None else t for scalar, t in zip(scalars, tensors, strict=True)]

        def specialize() -> Graph:
            graph = replace(self._captured.graph, writes=[], transient=frozenset())
            return _tangents.specialize(self._masks.drop(graph, flags), tangents)

        program = self._replays.find((frozenset(tangents), flags), specialize, symbols, args)
        device = self._target.device
        later = _get_random_states(device) if state else []
        _set_random_states(device, state)
        try:
            return program.gradients(args, call, tangents)
        finally:
            _set_random_states(device, later)


def _get_random_states(device: torch.device) -> list[torch.Tensor]:
    on_gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return [torch.get_rng_state(), *on_gpu]


def _set_random_states(device: torch.device, states: list[torch.Tensor]) -> None:
    if states:
        torch.set_rng_state(states[0])
    if states[1:]:
        torch.cuda.set_rng_state(states[1], device)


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
