"""Clips by the global norm without holding all the gradients.

A first forward and backward only measure each gradient and drop it. Then the random state and the
buffers are put back, and a second gives the very same gradients, to be scaled and applied.
"""

import contextlib
from collections.abc import Collection, Iterable, Iterator

import torch
from torch import Tensor

from lowtide._run import random_state
from lowtide._torch import autograd

_EPSILON = 1e-6  # As in `clip_grad_norm_`.


class Rehearsal:
    """What a pass changes, and the norms of the gradients that it has given."""

    def __init__(self, device: torch.device, buffers: Iterable[Tensor]) -> None:
        self._device, self._random = device, random_state.get(device)
        self._before: dict[int, tuple[Tensor, Tensor]] = {}
        self._norms: list[Tensor] = []
        self.remember(buffers)

    def remember(self, tensors: Iterable[Tensor]) -> None:
        """These are about to change."""
        for tensor in tensors:
            if id(tensor) not in self._before:
                self._before[id(tensor)] = tensor, tensor.detach().clone()

    def undo(self) -> None:
        random_state.put(self._device, self._random)
        for tensor, before in self._before.values():
            tensor.data.copy_(before)

    def measure(self, weight: Tensor) -> None:
        """Take the norm of its gradient, and drop that."""
        if weight.grad is not None:
            self._norms.append(torch.linalg.vector_norm(weight.grad))
            weight.grad = None

    def find_norm(self) -> Tensor:
        return torch.linalg.vector_norm(torch.stack(self._norms))  # type: ignore[no-any-return]


@contextlib.contextmanager
def sparing_others(loss: Tensor, weights: Collection[Tensor]) -> Iterator[None]:
    """A backward from `loss` leaves the gradient of every leaf but `weights` as it was."""
    leaves = (node.variable for node in autograd.walk(loss) if hasattr(node, "variable"))
    before = [(leaf, leaf.grad) for leaf in leaves if leaf not in weights]
    for leaf, _ in before:
        leaf.grad = None
    try:
        yield
    finally:
        for leaf, gradient in before:
            leaf.grad = gradient


def find_factor(norm: Tensor, most: float) -> Tensor:
    return torch.clamp(most / (norm + _EPSILON), max=1.0)
