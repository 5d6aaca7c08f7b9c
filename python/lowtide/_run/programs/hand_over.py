"""Hands over gradients in the same order on every rank, where a collective could tell.

Each rank plans for its own memory, timings and batch, so its backward has stages of its own. DDP
sends its buckets in a fixed order, and FSDP reduces a unit after all its graph, so neither minds.
But a bucket may leave before or after a collective of the graph's own, and a weight's hook may call
one. There the gradients wait for the end of the call's backward.
"""

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor

from lowtide._ir.graph import Graph
from lowtide._ops import collectives
from lowtide._rewrite.tangents import Reached
from lowtide._torch import autograd, distributed


class _Together(torch.autograd.Function):
    """The same tensors, whose gradients go on only once all have come."""

    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(weight.detach() for weight in weights)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return gradients


class HandOver:
    """That of one graph."""

    def __init__(self, graph: Graph, reached: Reached) -> None:
        self._communicates = any(map(collectives.is_start, graph.backward))
        self._groups = [inputs for _, inputs in reached]

    def arrange(self, args: list[Any], consumed: Container[int]) -> None:
        """Replace the weights in `args`, if need be. Those `consumed` are updated at once."""
        if not distributed.is_active():
            return
        groups = [[i for i in g if args[i].is_leaf and i not in consumed] for g in self._groups]
        if self._communicates or any(autograd.has_hooks(args[i]) for g in groups for i in g):
            for group in filter(None, groups):
                with torch.enable_grad():
                    joined = _Together.apply(*(args[index] for index in group))
                for index, weight in zip(group, joined, strict=True):
                    args[index] = weight
