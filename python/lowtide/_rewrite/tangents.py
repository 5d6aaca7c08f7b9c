"""Which part of backward autograd runs, given the outputs that are differentiated."""

import itertools
from collections.abc import Collection
from dataclasses import replace

import torch

from lowtide._ir.graph import Graph, Node, Tensor
from lowtide._ops import operators

aten = torch.ops.aten

# Sets of outputs, each with the inputs whose gradients come from just those.
Reached = list[tuple[list[int], list[int]]]


def guess(graph: Graph, rank: int = 0) -> frozenset[int]:
    """The outputs likely to be differentiated: a model that returns its loss is trained on it.

    With a `rank`, the caller makes the loss from the first output of that rank. It adds the scalars
    that are not made from that output, such as the loss that balances a mixture's experts.
    """
    alike = [index for index, tangent in graph.tangents.items() if tangent.rank == rank]
    if rank and alike:
        later = _trace(graph.forward, {graph.outputs[alike[0]].storage: {0}})
        scalars = (index for index, tangent in graph.tangents.items() if tangent.rank == 0)
        alike[1:] = (index for index in scalars if graph.outputs[index].storage not in later)
    return frozenset(alike or graph.tangents)


def group_by_reach(graph: Graph) -> Reached:
    sources = _trace_tangents(graph)
    # A gradient of zeros, as that of `sign`, depends on no tangent.
    unclear = {graph.inputs[i]: {i} for i, g in graph.gradients.items() if g.storage not in sources}
    read = _trace(graph.forward, unclear) if unclear else {}
    groups: dict[frozenset[int], list[int]] = {}
    for index, gradient in graph.gradients.items():
        outputs = sources.get(gradient.storage) or {
            each for each in graph.tangents if index in read.get(graph.outputs[each].storage, ())
        }
        groups.setdefault(frozenset(outputs or graph.tangents), []).append(index)
    return [(sorted(outputs), inputs) for outputs, inputs in groups.items()]


def _trace_tangents(graph: Graph) -> dict[Tensor, set[int]]:
    """For each value of backward, the outputs from which eager would get to it.

    Eager runs all of a derivative formula once any of its gradients comes, with zeros for the rest.
    """
    marks = {tangent: {index} for index, tangent in graph.tangents.items()}
    for formula, group in itertools.groupby(graph.backward, lambda node: node.formula):
        nodes = list(group)
        _trace(nodes, marks)
        own = [node for node in nodes if formula is not None and not _sums_gradients(node, marks)]
        results = [tensor.storage for node in own for tensor in node.outputs]
        if reach := set[int]().union(*(marks.get(result, ()) for result in results)):
            marks.update(dict.fromkeys(results, reach))
            _trace(nodes, marks)
    return marks


def _sums_gradients(node: Node, marks: Collection[Tensor]) -> bool:
    """Autograd does that between two formulas."""
    return node.op is aten.add.Tensor and sum(t.storage in marks for t in node.inputs) == 2


def _trace(nodes: list[Node], marks: dict[Tensor, set[int]]) -> dict[Tensor, set[int]]:
    """Give each result the `marks` of all that it depends on, and return them."""
    for node in nodes:
        if found := [marks[t.storage] for t in node.inputs if t.storage in marks]:
            for result in node.outputs:
                marks[result.storage] = marks.get(result.storage, set()).union(*found)
    return marks


def specialize(graph: Graph, present: Collection[int]) -> Graph:
    """The nodes that autograd runs if only these outputs have tangents. What they read of the
    others' gradients is `absent`.
    """
    absent = {tangent for index, tangent in graph.tangents.items() if index not in present}
    carries = {t for t, reach in _trace_tangents(graph).items() if not reach.isdisjoint(present)}
    backward: list[Node] = []
    for node in graph.backward:
        missing = sum(tensor.storage in absent for tensor in node.inputs)
        is_idle = missing > (node.op is aten.add.Tensor) and carries.isdisjoint(node.outputs)
        if is_idle and node.outputs:
            absent.update(node.outputs)
        else:
            backward.append(node)
    return without_dead_nodes(
        replace(
            graph,
            tangents={index: graph.tangents[index] for index in sorted(present)},
            backward=backward,
            gradients={i: g for i, g in graph.gradients.items() if g.storage not in absent},
            absent=frozenset(absent),
        )
    )


def without_dead_nodes(graph: Graph, kept: Collection[str] = ("random", "ordered")) -> Graph:
    """A node with one of the `kept` effects is never dead."""
    needed = graph.escaping

    def sweep(nodes: list[Node]) -> list[Node]:
        live = []
        for node in reversed(nodes):
            if not needed.isdisjoint(node.outputs) or operators.effect(node) in kept:
                needed.update(tensor.storage for tensor in node.inputs)
                live.append(node)
        return live[::-1]

    backward = sweep(graph.backward)
    return replace(graph, forward=sweep(graph.forward), backward=backward)
