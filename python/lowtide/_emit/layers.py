"""Finds the stretches of a graph that repeat, so that the graph file has each of them only once.

The paths of modules only suggest where a layer starts and ends. Two stretches are runs of one layer
if they agree in all that the importer reads, so either would be written as the other is.
"""

import dataclasses
import functools
import itertools
import operator
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from lowtide._ir.graph import Graph, Node, Tensor
from lowtide._ops import collectives

_LEAST_NODES = 4
_NUMBERED = re.compile(r"\.\d+(?!\w)|\[\W?\d+\W?\]")
_DROPOUT = torch.ops.aten.native_dropout.default
# The first four are compared in their own ways, and only eager's figures depend on the others.
_APART = {"args", "results", "origin", "sequence", "checkpoint", "formula", "parts"}
_get_facts = operator.attrgetter(
    *(f.name for f in dataclasses.fields(Node) if f.name not in _APART)
)


@dataclass(eq=False)
class Run:
    """A stretch of nodes, with the storages that enter and leave it."""

    path: str  # Of the module that it runs in.
    nodes: list[Node]
    inputs: list[Tensor]
    outputs: list[Tensor]
    first_sequence: int  # The lowest of its dropouts.
    layer: int = 0  # The number that it shares with the like ones.

    def list_body(self) -> list[Node]:
        """Its nodes, with sequences that start from 0."""
        return [replace(node, sequence=self.count_sequence(node)) for node in self.nodes]

    def count_sequence(self, node: Node) -> int:
        return node.sequence - self.first_sequence if node.op is _DROPOUT else 0


class Layers:
    """Of one graph. `leaving` are the storages that something other than a node reads."""

    def __init__(self, graph: Graph, leaving: Collection[Tensor]) -> None:
        self._given, self._absent = set(graph.inputs.values()), graph.absent
        self._reads = Counter(leaving) + _count_reads(graph.forward + graph.backward)
        self._numbers = itertools.count()

    def divide(self, nodes: list[Node]) -> list[Node | Run]:
        """Forward or backward, with a `Run` for each outermost stretch that repeats."""
        runs: dict[Node, Run] = {}
        stretches, depth = [nodes], 0
        while parts := [part for each in stretches for part in _cut(each, depth)]:
            alike: dict[Hashable, list[Run]] = defaultdict(list)
            for path, part in parts:
                if not any(map(self._is_bound_to_its_place, part)):
                    key, run = self._describe(path, part)
                    alike[key].append(run)
            for group in (group for group in alike.values() if len(group) > 1):
                number = next(self._numbers)
                for run in group:
                    run.layer = number
                    runs.update(dict.fromkeys(run.nodes, run))
            stretches, depth = [part for _, part in parts if part[0] not in runs], depth + 1
        return list(dict.fromkeys(runs.get(node, node) for node in nodes))

    def _is_bound_to_its_place(self, node: Node) -> bool:
        """What is written for these depends on what was written before."""
        is_absent = self._absent and any(t.storage in self._absent for t in node.inputs)
        return bool(is_absent) or collectives.is_functional(node.op)

    def _describe(self, path: str, nodes: list[Node]) -> tuple[Hashable, Run]:
        """The run, after a key that is equal for like ones."""
        first = min((node.sequence for node in nodes if node.op is _DROPOUT), default=0)
        run, numbers = Run(path, nodes, [], [], first), dict[Tensor, int]()
        storages: list[Tensor] = []

        def spell(value: Any) -> Any:
            if isinstance(value, Tensor):
                if value in numbers:
                    return numbers[value]
                if value.base is None:
                    storages.append(value)
                base = spell(value.base) if value.base else (value in self._given, value.on_host)
                numbers[value] = len(numbers)
                return type(value), value.dtype, value.sizes, value.strides, value.offset, base
            if isinstance(value, list | tuple):
                return type(value), *map(spell, value)
            return type(value), value.hex() if isinstance(value, float) else value

        def spell_node(node: Node) -> Hashable:
            module, file, line = node.origin.module, node.origin.file, node.origin.line
            place = module[len(path) :] if module else None, file, line
            own = _get_facts(node), place, run.count_sequence(node)
            return own, *map(spell, node.args), spell(node.results)

        spelled, reads = tuple(map(spell_node, nodes)), _count_reads(nodes)
        made = {result.storage for node in nodes for result in node.outputs}
        run.inputs = [storage for storage in storages if storage not in made]
        run.outputs = [s for s in storages if s in made and self._reads[s] > reads[s]]
        return (spelled, *map(numbers.get, run.outputs)), run


def _count_reads(nodes: Sequence[Node]) -> Counter[Tensor]:
    return Counter(tensor.storage for node in nodes for tensor in node.inputs)


@functools.lru_cache(maxsize=4096)
def _list_numbered(module: str) -> list[str]:
    """The modules around it that have numbers for names, outermost first."""
    return [module[: found.end()] for found in _NUMBERED.finditer(module)]


def _cut(nodes: list[Node], depth: int) -> Iterator[tuple[str, list[Node]]]:
    """The stretch of each numbered module at that depth. It takes in the nodes of no module."""
    named = [(index, node.origin.module) for index, node in enumerate(nodes) if node.origin.module]
    for paths, group in itertools.groupby(named, lambda n: _list_numbered(n[1])[depth : depth + 1]):
        places = [index for index, _ in group]
        if paths and len(places) >= _LEAST_NODES:
            yield paths[0], nodes[places[0] : places[-1] + 1]
