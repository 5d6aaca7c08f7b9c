"""Cuts each long `scan` of a joint graph into stretches, so that a plan can recompute them.

PyTorch differentiates a scan by stacking what each step saves, and scanning over those stacks
flipped. Both scans are cut at the same places. Each stretch of backward then reads only one stretch
of forward, which the carry at its border is enough to make again.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from lowtide import _torch
from lowtide._ops import operators
from lowtide._torch import higher_order

aten = torch.ops.aten

_LEAST_STEPS, _MOST_STRETCHES = 16, 33


def cut_scans(graph: fx.Graph) -> None:
    stacks: dict[fx.Node, list[fx.Node]] = {}  # The stretches of each stacked result.
    for node in list(filter(higher_order.is_plain_scan, graph.nodes)):
        steps = _as_any(node.args)[2][0].meta["val"].shape[0]
        if isinstance(steps, int) and steps >= _LEAST_STEPS:
            with graph.inserting_before(node):
                _Scan(node, _divide(steps), stacks).cut()
    for stack in reversed(stacks):
        _erase_if_unused(stack)


def _divide(steps: int) -> list[int]:
    """About as many stretches as each has steps. They read the same from either end."""
    count = min(math.isqrt(steps) | 1, _MOST_STRETCHES)
    length, rest = divmod(steps, count)
    half = [length + (index < rest // 2) for index in range(count // 2)]
    return [*half, length + rest % 2, *reversed(half)]


def _erase_if_unused(node: fx.Node) -> None:
    if not node.users:
        node.graph.erase_node(node)


def _is_input(node: fx.Node) -> bool:
    while isinstance(node.target, _torch.OpOverload) and operators.is_view(node.target):
        node = node.all_input_nodes[0]
    return node.op == "placeholder"


def _is_flip(node: fx.Node) -> bool:
    return node.target is aten.flip.default and bool(node.args[1] == [0])


class _Scan:
    """Writes the stretches of one scan ahead of it."""

    def __init__(
        self, node: fx.Node, lengths: list[int], stacks: dict[fx.Node, list[fx.Node]]
    ) -> None:
        self.node, self.lengths, self.stacks = node, lengths, stacks
        self.mode = higher_order.find_fake_mode(node)

    def cut(self) -> None:
        node = self.node
        body, carry, sequences, others = _as_any(node.args)
        count, fakes, made = len(carry), node.meta["val"], []
        for index, length in enumerate(self.lengths):
            stretches = [self.take(sequence, index) for sequence in sequences]
            with self.mode:
                last = _torch.tree_map(_imitate, fakes[:count])
                stacked = [
                    f if f is None else f.new_empty(length, *f.shape[1:]) for f in fakes[count:]
                ]
            scan = self.add(node.target, (body, carry, stretches, others), (*last, *stacked))
            made.append(
                [
                    self.add(operator.getitem, (scan, i), fake)
                    for i, fake in enumerate(scan.meta["val"])
                ]
            )
            carry = made[-1][:count]
        for user in list(node.users):
            position = _as_any(user.args)[1]
            parts = [results[position] for results in made]
            result = parts[-1]
            if position >= count and fakes[position] is not None:
                result = self.add(aten.cat.default, (parts,), fakes[position])
                self.stacks[result] = parts
            user.replace_all_uses_with(result)
            node.graph.erase_node(user)
        node.graph.erase_node(node)
        for sequence in dict.fromkeys(filter(_is_flip, sequences)):
            _erase_if_unused(sequence)

    def take(self, sequence: fx.Node, index: int) -> fx.Node:
        if _is_flip(sequence):
            mirrored = self.take(sequence.all_input_nodes[0], len(self.lengths) - 1 - index)
            return self.call(aten.flip.default, mirrored, [0])
        if sequence in self.stacks:
            return self.stacks[sequence][index]
        start = sum(self.lengths[:index])
        stretch = self.call(aten.slice.Tensor, sequence, 0, start, start + self.lengths[index])
        # The caller may change an input that eager does not save, so only a copy can be read again.
        return self.call(aten.clone.default, stretch) if _is_input(sequence) else stretch

    def call(self, op: Any, source: fx.Node, *rest: Any) -> fx.Node:
        with self.mode:
            return self.add(op, (source, *rest), op(source.meta["val"], *rest))

    def add(self, target: Any, args: tuple[Any, ...], fake: Any) -> fx.Node:
        made = self.node.graph.call_function(target, args)
        made.meta = self.node.meta | {"val": fake}
        return made


def _imitate(fake: torch.Tensor) -> torch.Tensor:
    return fake.new_empty_strided(fake.shape, fake.stride())


def _as_any(args: Sequence[Any]) -> Any:
    return args
