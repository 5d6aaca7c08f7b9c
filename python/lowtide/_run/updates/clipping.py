"""Clips by the global norm without holding all the gradients.

A first backward only measures each gradient and drops it. For the second, the plans make their
saved state again from their inputs, and give the same gradients. The model's own code runs once.
"""

import contextlib
from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from lowtide._run import random_state
from lowtide._run.updates.early import EarlyGradients
from lowtide._torch import autograd

_EPSILON = 1e-6  # As in `clip_grad_norm_`.


def measure_norm(loss: Tensor, weights: Collection[Tensor], early: EarlyGradients) -> Tensor:
    """That of the gradients of `weights`. It leaves no gradient, and the graph as it was."""
    norms: list[Tensor] = []

    def measure(weight: Tensor) -> None:
        if weight.grad is not None:
            norms.append(torch.linalg.vector_norm(weight.grad))
            weight.grad = None

    random = random_state.get(loss.device)
    with _sparing_others(loss, weights), early.taken_by(measure):
        loss.backward(retain_graph=True)
    random_state.put(loss.device, random)
    for weight in weights:
        measure(weight)
    return torch.nn.utils.get_total_norm(norms)


@contextlib.contextmanager
def _sparing_others(loss: Tensor, weights: Collection[Tensor]) -> Iterator[None]:
    """A backward from `loss` leaves the gradient of every leaf but `weights` as it was."""
    before = [(leaf, leaf.grad) for leaf in autograd.list_leaves(loss) if leaf not in weights]
    for leaf, _ in before:
        leaf.grad = None
    try:
        yield
    finally:
        for leaf, gradient in before:
            leaf.grad = gradient


def scale(gradient: Tensor | None, factor: Tensor | None) -> None:
    if gradient is not None and factor is not None:
        gradient.mul_(factor)


def find_factor(norm: Tensor, most: float) -> Tensor:
    return torch.clamp(most / (norm + _EPSILON), max=1.0)
