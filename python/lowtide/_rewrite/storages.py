"""Lets one storage take the place of another that would hold the same bytes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lowtide._ir.graph import Graph, Node, Tensor


def substitute(graph: Graph, storages: Mapping[Tensor, Tensor]) -> Graph:
    """Every reader keeps its own layout. No node may make one of the old `storages` any more."""
    views: dict[Tensor, Tensor] = {}

    def move(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(move, value))
        if not isinstance(value, Tensor) or value.storage not in storages:
            return value
        return views.setdefault(value, replace(value, base=move(storages[value.storage]).storage))

    def move_node(node: Node) -> Node:
        if not any(tensor.storage in storages for tensor in node.inputs):
            return node
        return replace(node, args=move(node.args), parts=tuple(map(move_node, node.parts)))

    return replace(
        graph,
        forward=list(map(move_node, graph.forward)),
        writes=move(graph.writes),
        outputs=move(graph.outputs),
        backward=list(map(move_node, graph.backward)),
        gradients={index: move(gradient) for index, gradient in graph.gradients.items()},
    )
