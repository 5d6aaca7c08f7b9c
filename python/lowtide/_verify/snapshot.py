"""Puts a model and the random generators back as they were, however a step has changed them."""

import copy
import random
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lowtide import _torch
from lowtide._run import random_state
from lowtide._torch import weights


class Snapshot:
    """The modules' attributes, and the values and gradients of their tensors.

    The values are kept on the CPU, so that a model which fills its GPU can be verified too.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        holders = [vars(each) for module in modules for each in module.modules()]
        inner = (
            v for holder in holders for v in holder.values() if isinstance(v, dict | list | set)
        )
        self._containers = [(each, copy.copy(each)) for each in (*holders, *inner)]
        self._values: dict[Tensor, tuple[Tensor, Tensor]] = {}
        self._gradients: dict[Tensor, Tensor | None] = {}
        self.add(filter(torch.is_tensor, _torch.tree_leaves(holders)))

        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        devices = [torch.device("cpu"), *(torch.device("cuda", index) for index in gpus)]
        self._generators = {device: random_state.get(device) for device in devices}
        self._python = random.getstate()
        self._numpy = sys.modules["numpy"].random.get_state() if "numpy" in sys.modules else None

    def add(self, tensors: Iterable[Tensor]) -> None:
        """Take in those of `tensors` that it does not know yet."""
        for tensor in tensors:
            if tensor.is_leaf:
                self._gradients.setdefault(tensor, tensor.grad)
            for piece in weights.list_pieces(tensor):
                if (
                    piece not in self._values
                    and piece.layout == torch.strided
                    and not piece.is_meta
                ):
                    self._values[piece] = piece.data, piece.data.to("cpu", copy=True)

    def restore(self) -> None:
        for container, before in self._containers:
            _refill(container, before)
        for tensor, (memory, values) in self._values.items():
            if not tensor.is_set_to(memory):
                tensor.data = memory
            if not torch.equal(memory.cpu(), values):
                memory.copy_(values)
        for tensor, gradient in self._gradients.items():
            tensor.grad = gradient
        for device, state in self._generators.items():
            random_state.put(device, state)
        random.setstate(self._python)
        if self._numpy is not None:
            sys.modules["numpy"].random.set_state(self._numpy)
        torch.clear_autocast_cache()


def _refill(container: Any, before: Any) -> None:
    """In place, since a hook's handle refers to the dictionary that holds it."""
    container.clear()
    container.extend(before) if isinstance(container, list) else container.update(before)
