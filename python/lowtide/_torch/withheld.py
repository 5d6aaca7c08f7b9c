"""Keeps the weights of copied layers from AOTAutograd, which would work long on each.

It traces the graph without them. They take their places in the joint graph afterwards.
"""

import contextvars
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from lowtide._torch import repeats
from lowtide._torch.subclasses import Boxed

if TYPE_CHECKING:
    from lowtide._torch.aot import Joint

_passing = contextvars.ContextVar[list[Any]]("passing")


def list_candidates(graph: fx.Graph) -> set[fx.Node]:
    """The tensors among the inputs that define no symbol.

    There are none if AOTAutograd may change its inputs, as it does for subclasses and for aliases.
    """
    examples = ((node, repeats.find_example(node)) for node in graph.find_nodes(op="placeholder"))
    tensors = {node: value for node, value in examples if not isinstance(value, torch.SymInt)}
    if not all(map(repeats.is_plain, tensors.values())):
        return set()
    if len({StorageWeakRef(value.untyped_storage()) for value in tensors.values()}) < len(tensors):
        return set()
    return {
        node
        for node, value in tensors.items()
        if all(type(n) is int for n in (*value.shape, *value.stride(), value.storage_offset()))
    }


class Withheld:
    """`nodes` are among the inputs of one of Dynamo's graphs."""

    def __init__(self, graph: fx.Graph, nodes: Collection[fx.Node]) -> None:
        inputs = graph.find_nodes(op="placeholder")
        self._hidden = {index: node for index, node in enumerate(inputs) if node in nodes}
        self._shown = [index for index in range(len(inputs)) if index not in self._hidden]

    def show(self, args: Sequence[Any]) -> list[Any]:
        return [arg for index, arg in enumerate(args) if index not in self._hidden]

    def locate(self, shown: Iterable[int]) -> list[int]:
        """From positions among AOTAutograd's inputs to those among all."""
        return [self._shown[index] if self._hidden else index for index in shown]

    def _merge(self, shown: Iterable[Any], hidden: Iterable[Any]) -> list[Any]:
        found = dict(zip((*self._shown, *self._hidden), (*shown, *hidden), strict=True))
        return [found[index] for index in range(len(found))]

    def add_inputs(self, joint: "Joint") -> dict[fx.Node, fx.Node]:
        """Returns the new one for each of Dynamo's."""
        graph, added = joint.module.graph, {}
        shown = list(graph.nodes)
        for count, (index, node) in enumerate(self._hidden.items()):
            with graph.inserting_before(shown[index - count]):
                added[node] = graph.placeholder(node.name)
        joint.num_inputs, joint.updated = joint.num_inputs + len(added), self.locate(joint.updated)
        return added

    def add_gradients(self, joint: "Joint", gradients: dict[fx.Node, fx.Node]) -> None:
        if self._hidden and joint.differentiable:
            output, count = joint.module.graph.output_node(), joint.num_outputs
            results, hidden = tree_leaves(output.args[0]), map(gradients.get, self._hidden.values())
            output.args = ([*results[:count], *self._merge(results[count:], hidden)],)

    def pass_around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """From a function of the shown arguments to one of all."""

        def call(*args: Any) -> Any:
            token = _passing.set([args[index] for index in self._hidden])
            try:
                return function(*self.show(args))
            finally:
                _passing.reset(token)

        return call if self._hidden else function

    def take_up(self, function: Boxed) -> Boxed:
        """For the function that runs the joint graph, within a call of `pass_around`'s."""

        def call(args: list[Any]) -> Sequence[Any]:
            args[:] = self._merge(args, _passing.get())
            return function(args)

        return call if self._hidden else function
