"""One call of a graph as the account sees it, and the ways in which it can run."""

import functools
import math
import operator
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lowtide import _torch
from lowtide._run.account import sharing
from lowtide._run.account.sharing import Choice
from lowtide._torch import distributed

if TYPE_CHECKING:
    from lowtide._run.programs.compiled import Compiled
    from lowtide._runtime import Pause

FORWARD_SHARE = 1 / 3  # Of a step's time.
_MAX_PROGRAMS = 6  # That one graph is compiled to, however often a step calls it.


@dataclass
class Record:
    """What one model has been told of one budget, and cannot be taken back."""

    # The shapes of the arguments for which it was accepted: by one graph, and by a whole step.
    accepted: set[torch.Size] = field(default_factory=set)
    settled: set[torch.Size] = field(default_factory=set)
    has_warned: bool = False


def covers(known: set[torch.Size], shapes: Iterable[torch.Size]) -> bool:
    """Whether each of `shapes` is no larger than one that is `known`."""

    def is_within(shape: torch.Size, other: torch.Size) -> bool:
        return len(shape) == len(other) and all(map(operator.le, shape, other))

    return bool(known) and all(any(is_within(each, k) for k in known) for each in shapes)


class Call:
    """From its forward until its backward. It keeps no tensor alive."""

    def __init__(
        self,
        compiled: "Compiled",
        symbols: list[int],
        pause: "Pause",
        record: Record,
        can_rerun: bool,
    ) -> None:
        self.compiled, self.symbols, self.pause = compiled, symbols, pause
        self.record, self.can_rerun = record, can_rerun
        self.shapes: set[torch.Size] = set()  # Of the arguments that are no weights.
        self.activations: dict[Any, int] = {}  # Its computed inputs and outputs, by storage.
        self.gradients: dict[Any, int] = {}  # By storage for an activation, by `id` for a weight.
        self.consumed: set[int] = set()
        self.output_bytes: list[int] = []
        self.position = 0  # Among the calls that were waiting for backward.
        self.between = 0  # The activations between the graphs, as it began.
        self.beside: int | None = None  # What others hold in its backward, once that is known.
        self.choice = self.default = compiled.choice
        self.is_evicted = self.is_prepared = False
        self.is_overstated = False  # Whether it will hold less than its plans say.

    def follow(self, args: list[Any]) -> None:
        """Note what it shares with other calls, which only the division of a budget needs."""
        graph = self.compiled.graph
        batch = {i: args[i] for i in graph.inputs if not isinstance(args[i], torch.nn.Parameter)}
        self.shapes = {torch.Size(), *(tensor.shape for tensor in batch.values())}
        computed = {index: tensor for index, tensor in batch.items() if not tensor.is_leaf}
        self.activations = _follow(computed.values())
        self.gradients = {
            _torch.StorageWeakRef(t.untyped_storage()) if i in computed else id(t): t.nbytes
            for i, t in ((index, args[index]) for index in graph.gradients)
        }
        self.consumed = {id(args[index]) for index in graph.consumed}

    @property
    def place(self) -> Hashable:
        return self.position, self.compiled.number

    @property
    def limit(self) -> int | None:
        """That of its program, unless that is the graph's usual one."""
        return None if self.choice.limit == self.default.limit else self.choice.limit

    @property
    def saved(self) -> int:
        return self.choices[-1].saved if self.is_evicted else self.choice.saved

    @functools.cached_property
    def choices(self) -> list[Choice]:
        """Fastest first, and those that rerun last."""
        compiled, plan, graph = self.compiled, self.compiled.plan, self.compiled.graph
        points = [Choice.of(*point, n) for point, n in zip(plan.frontier, plan._saved, strict=True)]
        # Beside a spread of them, it takes the fastest that saves no more than eager does.
        light = [choice for choice in points if choice.saved <= compiled.predict_eager().saved]
        spread = sharing.spread(points, _MAX_PROGRAMS)
        choices = sorted({*spread, *light[:1], compiled.choice}, reverse=True)
        if not self.can_rerun:
            return choices
        # A rerun holds its tangents and copies throughout, and makes no output that is kept.
        copies = compiled.count(*(graph.inputs[index].nbytes for index in compiled.changeable))
        extra = copies + compiled.count(*(tangent.nbytes for tangent in graph.tangents.values()))
        again, kept = FORWARD_SHARE * choices[0].seconds, compiled.kept_bytes
        return choices + [
            Choice(c.peak + extra, copies, c.seconds + again, c.limit - kept, True) for c in choices
        ]

    def get_rerun_limit(self) -> int | None:
        return self.choice.limit if self.is_evicted else None

    def end(self, outputs: Sequence[Tensor]) -> None:
        """Its forward has run."""
        self.output_bytes = [output.untyped_storage().nbytes() for output in outputs]
        self.activations |= _follow(outputs) if self.shapes else {}
        if self.choice.reruns:
            self.evict()

    def evict(self) -> None:
        if self.can_rerun and not self.is_evicted:
            self.is_evicted = self.pause.evict(self.compiled.changeable)

    def fit(self, room: float, reruns: bool, saved: float = math.inf) -> None:
        """Take the fastest choice within `room` and `saved`, or else the nearest."""
        self.choice = min(
            (choice for choice in self.choices if choice.reruns == reruns),
            key=lambda c: (max(c.peak - room, 0) + max(c.saved - saved, 0), c.seconds),
        )


def _follow(tensors: Iterable[Tensor]) -> dict[Any, int]:
    storages = (tensor.untyped_storage() for tensor in tensors)
    return {_torch.StorageWeakRef(storage): storage.nbytes() for storage in storages}


def count_beside(calls: Sequence[Call]) -> list[int]:
    """For each call, the activations between graphs and the gradients that later calls leave."""
    if len(calls) == 1:
        return [0]
    shards = distributed.find_shard_bytes()
    first_use: dict[Any, int] = {}
    for index, call in enumerate(calls):
        for key in (*call.gradients, *call.activations):
            first_use.setdefault(key, index)
    beside, held, pending = [], 0, set[Any]()
    for index, call in reversed(list(enumerate(calls))):
        # The gradient of an activation waits for the call that has made it, or first taken it.
        for key in pending.intersection(call.activations):
            held -= call.activations[key] if first_use[key] == index else 0
        beside.append(held + call.between)
        for key, size in call.gradients.items():
            if first_use[key] < index and key not in pending:
                pending.add(key)
                held += size
            elif first_use[key] == index and isinstance(key, int):
                held -= size if key in pending else 0
                held += 0 if key in call.consumed else shards.get(key, size)
    return beside[::-1]
