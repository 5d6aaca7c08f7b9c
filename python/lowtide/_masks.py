"""Drops attention masks that say no more than "causal", or nothing at all.

Eager models look at their mask and leave it out if they can, which halves the work of causal
attention. A traced model cannot look, so it always builds one. A probe computes just the masks'
kinds ahead of each call, fused so that no mask is stored, and the call takes the plan for them.

Reading a GPU's answer would make every step wait for it. So there, only masks that follow from the
sizes alone are probed, and the host computes them.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch

from lowtide import _attention, _operators
from lowtide._graph import Graph, Node, Tensor
from lowtide._tangents import without_dead_nodes
from lowtide._torch import OpOverload, schema

aten = torch.ops.aten


class Masks:
    """The masks of a graph that are cheap to compute ahead of it."""

    def __init__(self, graph: Graph, reads_inputs: bool) -> None:
        # Storages with one number hold the same values, as each layer's copy of a mask does.
        self._numbers: dict[Tensor, int] = {
            tensor: -1 - index
            for index, tensor in graph.inputs.items()
            if reads_inputs and index not in graph.gradients
        }
        known: dict[Hashable, int] = {}
        cheap = []
        for node in graph.forward:
            is_ready = all(tensor.storage in self._numbers for tensor in node.inputs)
            if (
                is_ready
                and _operators.effect(node) == "pure"
                and _operators.describe(node).flops == 0
            ):
                cheap.append(node)
                for position, result in enumerate(node.outputs):
                    key = (node.op, position, result.strides, self._identify(node.args))
                    self._numbers[result] = known.setdefault(key, len(known))

        self.probe = Graph(forward=cheap)
        """Returns two flags for each distinct mask: is it causal, and is it zero."""
        self._positions: dict[Hashable, int] = {}
        for node in graph.forward:
            if (mask := self._identify_mask(node)) is not None and mask not in self._positions:
                self._positions[mask] = len(self.probe.outputs)
                self._add_checks(node)
        self.probe = without_dead_nodes(self.probe)
        read = {tensor.storage for node in self.probe.forward for tensor in node.inputs}
        self.probe.inputs = {index: t for index, t in graph.inputs.items() if t in read}

    def _identify(self, value: Any) -> Hashable:
        if isinstance(value, Tensor):
            number = self._numbers[value.storage]
            return (number, value.dtype, value.sizes, value.strides, value.offset)
        if isinstance(value, list | tuple):
            return tuple(map(self._identify, value))
        return repr(value)

    def _identify_mask(self, node: Node) -> Hashable | None:
        is_attention = node.op.overloadpacket in _attention.FORWARDS | _attention.BACKWARDS
        if not is_attention or node.argument("is_causal"):
            return None
        _, mask = _attention.find_mask(node)
        if mask is None or mask.storage not in self._numbers:
            return None
        return (self._identify(mask), _lengths(node))

    def _add_checks(self, attention: Node) -> None:
        def emit(op: OpOverload, args: tuple[Any, ...], dtype: torch.dtype, sizes: Any) -> Tensor:
            result = Tensor.dense(dtype, sizes)
            self.probe.forward.append(Node(op, args, [result], attention.origin))
            return result

        mask, lengths = _attention.find_mask(attention)[1], _lengths(attention)
        distinct = (1 if step == 0 else n for n, step in zip(mask.sizes, mask.strides, strict=True))
        mask = mask.view(tuple(distinct), mask.strides)
        args = (list(lengths), -math.inf, mask.dtype, None, None, None)
        hidden = emit(aten.full.default, args, mask.dtype, lengths)
        causal = emit(aten.triu.default, (hidden, 1), mask.dtype, lengths)
        for same in (
            emit(aten.eq.Tensor, (mask, causal), torch.bool, (*mask.sizes[:-2], *lengths)),
            emit(aten.eq.Scalar, (mask, 0), torch.bool, mask.sizes),
        ):
            args = (same, torch.int32, None, None, None, False, None)  # type: ignore[assignment]
            counts = emit(aten._to_copy.default, args, torch.int32, same.sizes)
            self.probe.outputs.append(emit(aten.min.default, (counts,), torch.int32, ()))

    def drop(self, graph: Graph, flags: Sequence[bool]) -> Graph:
        """Rewrite `graph` for the flags that the probe returned."""

        def rewrite(node: Node) -> Node:
            position = self._positions.get(self._identify_mask(node))
            if position is None or not any(flags[position : position + 2]):
                return node
            changes = {_attention.find_mask(node)[0]: None, "is_causal": flags[position]}
            pairs = zip(schema(node.op).arguments, node.args, strict=True)
            return replace(node, args=tuple(changes.get(formal.name, arg) for formal, arg in pairs))

        forward, backward = (list(map(rewrite, nodes)) for nodes in (graph.forward, graph.backward))
        return replace(graph, forward=forward, backward=backward)


def _lengths(attention: Node) -> tuple[Any, ...]:
    return tuple(attention.argument(name).sizes[-2] for name in ("query", "key"))
