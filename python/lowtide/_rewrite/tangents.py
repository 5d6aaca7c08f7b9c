"""Specializes backward on which outputs are differentiated."""

import itertools
from collections.abc import Collection
from dataclasses import replace

import torch

from lowtide._ir.graph import Graph, Node, Tensor
from lowtide._ops import operators
from lowtide._torch import tree_map

aten = torch.ops.aten

# Sets of outputs, each with the inputs whose gradients come from just those.
Reached = list[tuple[list[int], list[int]]]


def guess(graph: Graph, rank: int = 0) -> frozenset[int]:
    """The outputs likely to be differentiated: a model that returns its loss is trained on it.

    With a `rank`, the caller makes the loss from the first output of that rank.
    """
    alike = [index for index, tangent in graph.tangents.items() if tangent.rank == rank]
    return frozenset((alike[:1] if rank else alike) or graph.tangents)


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
    """Return the graph in which the other outputs have no tangent, without dead nodes."""
    zero = {tangent for index, tangent in graph.tangents.items() if index not in present}
    carries = {t for t, reach in _trace_tangents(graph).items() if not reach.isdisjoint(present)}
    renamed: dict[Tensor, Tensor] = {}
    backward: list[Node] = []

    def rename(value: object) -> object:
        if not isinstance(value, Tensor) or value.storage not in renamed:
            return value
        return replace(value, base=renamed[value.storage].storage)

    for node in graph.backward:
        if any(tensor.storage in renamed for tensor in node.inputs):
            node = replace(node, args=tree_map(rename, node.args))
        zeros = [tensor.storage for tensor in node.inputs if tensor.storage in zero]
        is_idle = bool(zeros) and carries.isdisjoint(node.outputs)
        is_sum = node.op is aten.add.Tensor
        if is_idle and node.outputs and (not is_sum or len(zeros) == 2):
            zero.update(node.outputs)
        elif (term := _other_term(node, zero)) is not None:
            renamed[node.outputs[0]] = term
        else:
            backward += [_zeros(storage, node) for storage in dict.fromkeys(zeros)]
            backward.append(node)

    gradients = {i: g for i, g in graph.gradients.items() if g.storage not in zero}
    return without_dead_nodes(
        replace(
            graph,
            tangents={index: graph.tangents[index] for index in sorted(present)},
            backward=backward,
            gradients=tree_map(rename, gradients),
        )
    )


def _zeros(storage: Tensor, reader: Node) -> Node:
    args = (list(storage.sizes), storage.dtype, None, "cuda" if reader.on_gpu else None, None)
    return Node(aten.zeros.default, args, [storage], reader.origin, on_gpu=reader.on_gpu)


def _other_term(node: Node, zero: set[Tensor]) -> Tensor | None:
    """For `x + 0`, return `x` if it can stand in for the sum."""
    if node.op is not aten.add.Tensor or node.args[2] != 1 or len(node.inputs) != 2:
        return None
    result = node.outputs[0]
    for term, other in (node.inputs, reversed(node.inputs)):
        same = (term.dtype, term.sizes, term.strides) == (
            result.dtype,
            result.sizes,
            result.strides,
        )
        is_whole = term.offset == 0 and term.nbytes == term.storage.nbytes
        if same and is_whole and other.storage in zero and term.storage not in zero:
            return term
    return None


def without_dead_nodes(graph: Graph) -> Graph:
    needed = graph.escaping

    def sweep(nodes: list[Node]) -> list[Node]:
        live = []
        for node in reversed(nodes):
            if not needed.isdisjoint(node.outputs) or operators.effect(node) in (
                "random",
                "ordered",
            ):
                needed.update(tensor.storage for tensor in node.inputs)
                live.append(node)
        return live[::-1]

    backward = sweep(graph.backward)
    return replace(graph, forward=sweep(graph.forward), backward=backward)
