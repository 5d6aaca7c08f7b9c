"""Drops attention masks that say no more than "causal", or nothing at all.

Eager models look at their mask and leave it out if they can, which halves the work of causal
attention. A traced model cannot look, so it always builds one. A probe computes just the masks'
kinds ahead of each call, fused so that no mask is stored, and the call takes the plan for them.

Reading a GPU's answer makes the step wait for it. So there, the host probes the masks that follow
from the sizes alone, once for each size. The GPU probes those that the graph builds from padding,
which eager waits for too. A mask that is given whole is used as it is, as in eager.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch

from lowtide._ir.graph import Graph, Node, Tensor
from lowtide._ops import operators
from lowtide._ops.attention import find_mask, is_attention
from lowtide._rewrite import attention_choice, attention_tiles
from lowtide._rewrite.tangents import without_dead_nodes
from lowtide._toolchain.targets import Target
from lowtide._torch import OpOverload

aten = torch.ops.aten

# For each distinct mask: is it causal, is it zero, and does it at least hide the later keys.
Flags = tuple[bool, ...]
FLAGS_PER_MASK = 3

_LEAST_HALF = -65504.0

_FILLS: dict[Any, int | None] = {
    aten.new_zeros: 0,
    aten.zeros_like: 0,
    aten.new_ones: 1,
    aten.ones_like: 1,
}
_FILLS |= dict.fromkeys((aten.new_full, aten.full_like))


class Masks:
    """The masks of a graph that are cheap to compute ahead of it.

    A call's flags are the outputs of two graphs: `fixed_probe`, for the masks that follow from the
    sizes alone, and then `varying_probe`, for those that depend on inputs.
    """

    def __init__(self, graph: Graph, target: Target) -> None:
        self._target = target
        # Storages with one number hold the same values, as each layer's copy of a mask does.
        self._numbers: dict[Tensor, int] = {
            tensor: -1 - index
            for index, tensor in graph.inputs.items()
            if index not in graph.gradients
        }
        self._sources = {tensor: {tensor} for tensor in self._numbers}  # The inputs behind each.
        self._biases = {tensor for tensor in self._numbers if tensor.dtype.is_floating_point}
        cheap = self._number_cheap_nodes(graph.forward)

        distinct: dict[Hashable, Node] = {}
        for node in graph.forward:
            if (mask := self._identify_mask(node)) is not None and self._is_worth_reading(node):
                distinct.setdefault(mask, node)
        fixed = [mask for mask, node in distinct.items() if not self._find_sources(node)]
        varying = [mask for mask in distinct if mask not in fixed]
        self._positions = {
            mask: FLAGS_PER_MASK * index for index, mask in enumerate(fixed + varying)
        }
        self.fixed_probe, self.varying_probe = (
            _make_probe(graph, cheap, [distinct[mask] for mask in masks])
            for masks in (fixed, varying)
        )

    def _number_cheap_nodes(self, nodes: list[Node]) -> list[Node]:
        known: dict[Hashable, int] = {}
        cheap = []
        for node in map(_without_template, nodes):
            read = {tensor.storage for tensor in node.inputs}
            if (
                read <= self._numbers.keys()
                and operators.effect(node) == "pure"
                and not operators.is_product(node)
                and not node.uses_data_size
            ):
                cheap.append(node)
                for position, result in enumerate(node.outputs):
                    key = (node.op, position, result.strides, self._identify(node.args))
                    self._numbers[result] = known.setdefault(key, len(known))
                    self._sources[result] = set().union(*map(self._sources.__getitem__, read))
                    if result.dtype.is_floating_point and read & self._biases:
                        self._biases.add(result)
        return cheap

    def _identify(self, value: Any) -> Hashable:
        if isinstance(value, Tensor):
            number = self._numbers[value.storage]
            return (number, value.dtype, value.sizes, value.strides, value.offset)
        if isinstance(value, list | tuple):
            return tuple(map(self._identify, value))
        return repr(value)

    def _identify_mask(self, node: Node) -> Hashable | None:
        if not is_attention(node) or node.argument("is_causal"):
            return None
        _, mask = find_mask(node)
        if mask is None or mask.storage not in self._numbers:
            return None
        return (self._identify(mask), _lengths(node))

    def _find_sources(self, attention: Node) -> set[Tensor]:
        return self._sources[find_mask(attention)[1].storage]

    def _is_worth_reading(self, attention: Node) -> bool:
        def is_whole(tensor: Tensor) -> bool:
            may_be_tokens = tensor.rank == 2 and tensor.dtype in (torch.int32, torch.int64)
            return tensor.sizes[-2:] == _lengths(attention) and not may_be_tokens

        is_bias = find_mask(attention)[1].storage in self._biases
        return self._target.name == "host" or not (
            is_bias or any(map(is_whole, self._find_sources(attention)))
        )

    def drop(self, graph: Graph, flags: Sequence[bool]) -> Graph:
        """Rewrite `graph` for the flags of a call."""

        def rewrite(node: Node) -> Node:
            position = self._positions.get(self._identify_mask(node))
            if position is None:
                return node
            is_causal, is_zero, hides_later_keys = flags[position : position + FLAGS_PER_MASK]
            if is_causal or is_zero:
                changes = {find_mask(node)[0]: None, "is_causal": is_causal}
                return replace(node, args=node.args_with(changes))
            if not hides_later_keys or len(set(_lengths(node))) > 1:
                return node
            # The host's kernel takes a mask and a diagonal at once, and skips what that hides.
            args = node.args_with({"is_causal": find_mask(node)[0] == "attn_mask"})
            return replace(node, args=args, hides_later_keys=True)

        forward, backward = (list(map(rewrite, nodes)) for nodes in (graph.forward, graph.backward))
        changed = (new for new, old in zip(forward, graph.forward, strict=True) if new is not old)
        unmasked = [node for node in changed if not node.hides_later_keys]
        graph = replace(graph, forward=forward, backward=backward)
        if unmasked and self._target.device.type == "cuda":
            return attention_choice.choose_again(graph, unmasked, self._target)
        return graph


def _without_template(node: Node) -> Node:
    """A call like `hidden.new_ones(...)` takes only a type from its tensor, and need not wait."""
    if node.op.overloadpacket not in _FILLS:
        return node
    value, result = _FILLS[node.op.overloadpacket], node.outputs[0]
    value = node.argument("fill_value") if value is None else value
    args = (list(result.sizes), value, result.dtype, None, None, None)
    return replace(node, op=aten.full.default, args=args)


def _lengths(attention: Node) -> tuple[Any, ...]:
    return tuple(attention.argument(name).sizes[-2] for name in ("query", "key"))


def _make_probe(graph: Graph, cheap: list[Node], attentions: list[Node]) -> Graph:
    """A graph that returns the flags of these calls' masks."""
    probe = Graph(forward=list(cheap))
    for attention in attentions:
        _add_checks(probe, attention)
    probe = without_dead_nodes(probe)
    read = {tensor.storage for node in probe.forward for tensor in node.inputs}
    return replace(probe, inputs={index: t for index, t in graph.inputs.items() if t in read})


def _find_hidden(mask: Tensor, makers: dict[Tensor, Node]) -> float:
    """What `mask` has for a hidden key. For cuDNN, PyTorch 2.11 writes the least fp16 there."""
    choice = makers.get(mask.storage)
    if choice is None or choice.op is not aten.where.self:
        return -math.inf
    fill = makers.get(choice.args[2].storage)
    is_least = fill and fill.op is aten.scalar_tensor.default and fill.args[0] == _LEAST_HALF
    return _LEAST_HALF if is_least else -math.inf


def _add_checks(probe: Graph, attention: Node) -> None:
    def emit(op: OpOverload, args: tuple[Any, ...], dtype: torch.dtype, sizes: Any) -> Tensor:
        result = Tensor.dense(dtype, sizes)
        probe.forward.append(Node(op, args, [result], attention.origin))
        return result

    mask, lengths = find_mask(attention)[1], _lengths(attention)
    makers = {result: node for node in probe.forward for result in node.outputs}
    mask = attention_tiles.find_unpadded(mask, makers) or mask
    distinct = (1 if step == 0 else n for n, step in zip(mask.sizes, mask.strides, strict=True))
    mask = mask.view(tuple(distinct), mask.strides)
    args = (list(lengths), _find_hidden(mask, makers), mask.dtype, None, None, None)
    hidden = emit(aten.full.default, args, mask.dtype, lengths)
    causal = emit(aten.triu.default, (hidden, 1), mask.dtype, lengths)
    is_earlier = emit(aten.eq.Scalar, (causal, 0), torch.bool, lengths)
    is_hidden = emit(aten.eq.Scalar, (mask, -math.inf), torch.bool, mask.sizes)
    pairs = (*mask.sizes[:-2], *lengths)
    for same in (
        emit(aten.eq.Tensor, (mask, causal), torch.bool, pairs),
        emit(aten.eq.Scalar, (mask, 0), torch.bool, mask.sizes),
        emit(aten.logical_or.default, (is_earlier, is_hidden), torch.bool, pairs),
    ):
        args = (same, torch.int32, None, None, None, False, None)  # type: ignore[assignment]
        counts = emit(aten._to_copy.default, args, torch.int32, same.sizes)
        probe.outputs.append(emit(aten.min.default, (counts,), torch.int32, ()))
