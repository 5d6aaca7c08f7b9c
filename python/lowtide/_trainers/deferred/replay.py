"""Runs the steps that some values need, as one planned graph."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lowtide._errors import UnplannedWarning, warn_at_user
from lowtide._trainers.deferred import rows
from lowtide._trainers.deferred.values import Operation, Step, Value, walk

_MOST_PROGRAMS = 16

Place = tuple[int, int]  # Row 0 has the inputs, and row n the results of the nth operation.
Program = list[tuple[Operation, list[Place]]]


class Tie(torch.autograd.Function):
    """The first tensor again. Its backward also reaches the others, and gives them nothing."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, *others: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient, *(None for _ in ctx.needs_input_grad[1:])


class Replays:
    """A trainer's planned functions, one for each sequence of operations that it has asked for."""

    def __init__(self, compile: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
        self._compile = compile
        self._functions: dict[Hashable, Callable[..., Any]] = {}
        self._told: set[str] = set()

    def compute(self, wanted: Sequence[Value], *, plans: bool = True) -> list[Tensor]:
        values = list(walk(wanted))
        steps = sorted({v.step for v in values if v.step}, key=lambda step: step.number)
        for value in values:
            value.check()
        for step in steps:
            step.runs += 1
        # Where a large value is wanted whole, a plan has nothing to save.
        is_small = not any(value.is_large for value in wanted)
        early = rows.find_early_slices(steps, wanted) if is_small else {}
        program, inputs, outputs = _write(steps, wanted, early)
        is_planned = plans and is_small and any(value.step and value.is_large for value in values)
        function = self._find(program, outputs) if is_planned else _run
        tokens = [value.token for value in values if value.token is not None]
        with torch.enable_grad():
            return function(program, _tie(inputs, tokens), outputs)

    def tell_once(self, finding: str, reason: str) -> None:
        if reason not in self._told:
            self._told.add(reason)
            warn_at_user(f"{finding} {reason}", UnplannedWarning)

    def _find(self, program: Program, outputs: list[Place]) -> Callable[..., Any]:
        key = *((operation.outline, *places) for operation, places in program), *outputs
        if key not in self._functions and len(self._functions) < _MOST_PROGRAMS:
            self._functions[key] = self._compile(_run)
        if key not in self._functions:
            self.tell_once(
                "A loss runs in eager, outside the budget.",
                f"It has asked for {_MOST_PROGRAMS} different sequences of operations already, "
                "as a loop over a varying count does.",
            )
        return self._functions.get(key, _run)


def _write(
    steps: list[Step], wanted: Sequence[Value], early: dict[Step, list[Step]]
) -> tuple[Program, list[Tensor], list[Place]]:
    """The program, its inputs and its outputs. An `early` slice is taken of its product's input."""
    inputs = {id(v.real): v.real for step in steps for v in step.operands if v.real is not None}
    columns = {key: column for column, key in enumerate(inputs)}
    program: Program = []
    made: dict[Step, int] = {}

    def locate(value: Value) -> Place:
        return (made[value.step], value.position) if value.step else (0, columns[id(value.real)])

    for step in steps:
        places = [*map(locate, step.operands)]
        if step in early:
            program.append((early[step][0].operation, places[:1]))
            places[0] = len(program), 0
        if any(step in slices for slices in early.values()):
            made[step] = places[0][0]
        else:
            program.append((step.operation, places))
            made[step] = len(program)
    return program, [*inputs.values()], [*map(locate, wanted)]


def _tie(inputs: list[Tensor], tokens: list[Tensor]) -> list[Tensor]:
    """A weight is tied only if nothing else needs a gradient, since plans treat weights apart."""
    trained = [tensor for tensor in inputs if tensor.requires_grad]
    if not tokens or not trained:
        return inputs
    tied = min(trained, key=lambda tensor: isinstance(tensor, nn.Parameter))
    return [Tie.apply(tensor, *tokens) if tensor is tied else tensor for tensor in inputs]


def _run(program: Program, inputs: list[Tensor], outputs: list[Place]) -> list[Tensor]:
    last_reads = {row: index for index, (_, places) in enumerate(program) for row, _ in places}
    kept, results = [row for row, _ in outputs], [inputs]
    for index, (operation, places) in enumerate(program):
        results.append(operation.run([results[row][column] for row, column in places]))
        for row, _ in places:
            if last_reads[row] == index and row not in kept:
                results[row] = []
    return [results[row][column] for row, column in outputs]
