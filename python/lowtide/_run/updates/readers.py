"""Finds the weights that backward may still read after their gradients are complete.

Autograd completes a gradient only after every node that contributes to it has run. So a weight may
be updated at that moment unless something reads it and contributes nothing: a graph or an eager
operator that got it detached, through `.data`, or as another tensor on the same memory.
"""

import bisect
import contextlib
import contextvars
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lowtide._ir.graph import Graph
from lowtide._rewrite.tangents import Reached
from lowtide._torch import autograd

_PYTHON_BACKWARD = "a Python backward runs outside the graphs"
_CHECKPOINT = "a checkpoint outside the graphs runs forward again"

_current: contextvars.ContextVar["Readers | None"] = contextvars.ContextVar("readers", default=None)


class Readers:
    """Follows one forward, over weights of which no two share a storage.

    It calls `keep` with each weight that must wait until backward ends, and `keep_all` with the
    reason if there is no telling which.
    """

    def __init__(
        self,
        weights: Sequence[Tensor],
        keep: Callable[[Tensor], None],
        keep_all: Callable[[str], None],
    ) -> None:
        self._weights = {id(weight): weight for weight in weights}
        self._keep, self._keep_all = keep, keep_all
        # A graph does not hold back the gradient of a weight that only its unused outputs reach.
        self._uses, self._partly_reached = Counter[int](), set[int]()

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Be told of each call of a compiled graph."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def inspect_call(self, graph: Graph, reached: Reached, args: Sequence[Any]) -> None:
        """Any input counts as read, since backward may have to run the call again."""
        if autograd.is_of_checkpoint(autograd.find_active_unpack_hook()):
            self._keep_all(_CHECKPOINT)
        partly = {i for by, inputs in reached if len(by) < len(graph.tangents) for i in inputs}
        self._partly_reached.update(id(args[index]) for index in partly)
        self._uses.update(id(args[index]) for index in graph.gradients)
        for index in graph.inputs:
            is_followed = index not in partly or id(args[index]) in self._weights
            self._inspect_tensor(args[index], contributes=index in graph.gradients and is_followed)

    def inspect_eager(self, loss: Tensor) -> None:
        """Look at what the operators outside the graphs have saved."""
        is_hidden = False
        for node in autograd.walk(loss):
            if autograd.runs_python(node):
                # A reentrant checkpoint, for one, reads weights and adds to gradients unseen.
                self._keep_all(_PYTHON_BACKWARD)
                return
            if node.name() != "LowtideBackward":
                is_hidden |= autograd.hides_saved(node)
                leaves = (getattr(each, "variable", None) for each, _ in node.next_functions)
                self._uses.update(map(id, leaves))
            for saved, hook in autograd.list_saved(node):
                if autograd.is_of_checkpoint(hook):
                    self._keep_all(_CHECKPOINT)
                    return
                if hook is None and _is_plain(saved):
                    self._inspect_tensor(saved, contributes=saved.requires_grad)
                else:
                    is_hidden |= saved is not None
        for key, weight in self._weights.items():
            is_shared = key in self._partly_reached and self._uses[key] > 1
            if is_shared or (is_hidden and autograd.has_alias(weight)):
                self._keep(weight)

    def _inspect_tensor(self, tensor: Tensor, contributes: bool) -> None:
        if contributes and id(tensor) in self._weights:
            return
        for weight in self._find_overlapping(tensor):
            if not (contributes and autograd.is_differentiable_view(tensor, weight)):
                self._keep(weight)

    @functools.cached_property
    def _places(self) -> list[tuple[int, int, Tensor]]:
        places = [(*_find_addresses(weight), weight) for weight in self._weights.values()]
        return sorted(places, key=lambda place: place[1])

    def _find_overlapping(self, tensor: Tensor) -> Iterator[Tensor]:
        first, end = _find_addresses(tensor)
        position = bisect.bisect_right(self._places, first, key=lambda place: place[1])
        while position < len(self._places) and self._places[position][0] < end:
            yield self._places[position][2]
            position += 1


def announce_call(graph: Graph, reached: Reached, args: Sequence[Any]) -> None:
    """To be called before a plan is picked, since the plan counts the gradients that are kept."""
    if graph.tangents and (readers := _current.get()) is not None:
        readers.inspect_call(graph, reached, args)


def _is_plain(value: object) -> bool:
    return type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided  # type: ignore[attr-defined]


def _find_addresses(tensor: Tensor) -> tuple[int, int]:
    """Of the whole storage, since its views share the version counter that an update raises."""
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()
