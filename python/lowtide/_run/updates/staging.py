"""Updates weights whose optimizer state, or whose own values, live on the host.

Updates come in the same order in every step. So while one runs, the state of the next few is on
its way to the device, and that of the last few on its way back. An optimizer that treats even
the elements of a weight apart takes a large one in slices.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, optim

from lowtide._optimizers import updates
from lowtide._run.updates import clipping, pinned

if TYPE_CHECKING:
    from lowtide._runtime import Transfer

_SLICE_BYTES = 2**26
_MOST_AHEAD, _SHARE_AHEAD = 3 * 2**28, 1 / 8  # In each direction: at most, and of all that moves.
_WEIGHT, _GRADIENT = "", " "  # Among the names of a weight's state, these stand for the two.


class _Piece(NamedTuple):
    """What one update takes: a weight by its `id`, and the first element of a slice or None."""

    weight: int
    start: int | None


@dataclass
class _Staged:
    """Copies on the device, by name, with the transfers that must end before they are used."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    transfers: list["Transfer"] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())


def count_room(optimizer: optim.Optimizer, weights: Sequence[Tensor], moved: int) -> int:
    """The most that staging holds on the device, when `moved` bytes pass through it in a step."""
    sizes = [weight.nbytes for weight in weights] or [0]
    largest = min(max(sizes), _SLICE_BYTES) if updates.is_elementwise(optimizer) else max(sizes)
    return 2 * (_count_ahead(moved) + moved * largest // max(sum(sizes), 1))


def _count_ahead(moved: int) -> int:
    return min(int(_SHARE_AHEAD * moved), _MOST_AHEAD)


class Staging:
    """The copies of one optimizer that are in flight."""

    def __init__(
        self, host: pinned.Host, optimizer: optim.Optimizer, moves_state: bool, moved: int
    ) -> None:
        self._host, self._optimizer, self._moves_state = host, optimizer, moves_state
        self._ahead = _count_ahead(moved)
        self._weights: dict[int, Tensor] = {}
        # Pinned ahead of time. The optimizer gets each at the weight's first update, as in eager.
        self._first_states: dict[Tensor, updates.State] = {}
        self._expected: dict[_Piece, None] = {}  # In order, those that have not been fetched yet.
        self._done: list[_Piece] = []
        self._arriving: dict[_Piece, _Staged] = {}
        self._leaving: deque[_Staged] = deque()
        self._fetches_gradients = False

    @torch.no_grad()
    def begin(self, groups: dict[Tensor, updates.Group]) -> None:
        """Pin whatever state is not yet pinned, as after `load_state_dict`."""
        self._weights = {id(w): w for w in groups if w.requires_grad and pinned.can_move(w)}
        for weight, group in groups.items():
            is_moved = self._moves_state and id(weight) in self._weights
            state = self._optimizer.state.get(weight, {})
            if state:
                self._first_states.pop(weight, None)
            elif is_moved and weight not in self._first_states and updates.is_adam(self._optimizer):
                self._first_states[weight] = updates.start_adam(group, weight, self._pin_zeros)
            for name, value in state.items():
                if isinstance(value, Tensor) and value.dim():
                    state[name] = self._host.move(value) if is_moved else value.to(weight.device)
        backwards = reversed(self._weights.values())
        guess = [piece for weight in backwards for piece in self._cut(weight)]
        self._expected = dict.fromkeys(p for p in self._done or guess if p.weight in self._weights)
        self._done = []

    def fetch_gradients(self) -> None:
        """Backward is over, so until `end` those on the host may be fetched ahead too."""
        self._fetches_gradients = True

    @torch.no_grad()
    def update(self, group: updates.Group, weight: Tensor, factor: Tensor | None) -> None:
        """By its gradient times `factor`. The gradient is dropped."""
        if id(weight) not in self._weights or weight.grad is None or weight.grad.is_sparse:
            clipping.scale(weight.grad, factor)
            updates.apply(self._optimizer, group, weight)
            return
        state, after = self._optimizer.state[weight], updates.State()
        state.update(self._first_states.pop(weight, {}))
        whole = weight.grad
        for piece in self._cut(weight):
            staged = self._take(piece)
            gradient = staged.tensors.pop(_GRADIENT, self._select(whole, piece))
            clipping.scale(gradient, factor)
            if piece.start is None:
                weight.grad = gradient
                homes = self._update_whole(group, weight, staged)
            else:
                homes = self._update_slice(group, piece, staged, gradient, after)
            self._send(staged, homes)
        state.update(after)
        if not state:
            del self._optimizer.state[weight]
        torch.autograd.graph.increment_version(weight)
        weight.grad = None

    def end(self) -> None:
        """Everything that follows on the stream finds the state at home."""
        for staged in (*self._arriving.values(), *self._leaving):
            self._wait(staged)
        self._arriving.clear()
        self._leaving.clear()
        self._fetches_gradients = False

    def _pin_zeros(self, weight: Tensor) -> Tensor:
        return self._host.pin_like(weight).zero_()

    def _cut(self, weight: Tensor) -> list[_Piece]:
        is_sliced = updates.is_elementwise(self._optimizer)
        if not is_sliced or weight.nbytes <= _SLICE_BYTES or not weight.is_contiguous():
            return [_Piece(id(weight), None)]
        starts = range(0, weight.numel(), _SLICE_BYTES // weight.element_size())
        return [_Piece(id(weight), start) for start in starts]

    def _select(self, tensor: Tensor, piece: _Piece) -> Tensor:
        if piece.start is None:
            return tensor
        count = _SLICE_BYTES // self._weights[piece.weight].element_size()
        return tensor.reshape(-1)[piece.start : piece.start + count]

    def _list_homes(self, piece: _Piece) -> dict[str, Tensor]:
        weight = self._weights[piece.weight]
        state = self._optimizer.state.get(weight) or self._first_states.get(weight, {})
        named = {_WEIGHT: weight.data, **state}
        movable = ((name, value) for name, value in named.items() if pinned.can_move(value))
        return {name: self._select(x, piece) for name, x in movable if pinned.is_pinned(x)}

    def _fetch(self, piece: _Piece) -> _Staged:
        self._expected.pop(piece, None)
        staged, homes = _Staged(), self._list_homes(piece)
        gradient = self._weights[piece.weight].grad if self._fetches_gradients else None
        if gradient is not None and pinned.can_move(gradient) and pinned.is_pinned(gradient):
            homes[_GRADIENT] = self._select(gradient, piece)
        for name, home in homes.items():
            staged.tensors[name] = home.new_empty_strided(home.shape, home.stride())
            staged.transfers.append(self._host.link.start(staged.tensors[name], home, False))
        return staged

    def _take(self, piece: _Piece) -> _Staged:
        staged = self._arriving.pop(piece, None) or self._fetch(piece)
        self._done.append(piece)
        while self._expected and sum(s.nbytes for s in self._arriving.values()) < self._ahead:
            following = next(iter(self._expected))
            self._arriving[following] = self._fetch(following)
        self._wait(staged)
        return staged

    def _update_slice(
        self,
        group: updates.Group,
        piece: _Piece,
        staged: _Staged,
        gradient: Tensor,
        after: updates.State,
    ) -> dict[str, Tensor]:
        """Return where the copies belong.

        Every slice starts from the same counters. So their new values, and any state that this
        step makes, are kept in `after` until the last slice is done.
        """
        weight, homes = self._weights[piece.weight], self._list_homes(piece)
        before = self._optimizer.state[weight]
        own = {name: self._select(x, piece) if x.dim() else x.clone() for name, x in before.items()}
        own |= staged.tensors
        values = own.pop(_WEIGHT, self._select(weight.data, piece))
        updates.apply_to_slice(self._optimizer, group, values, gradient, own)
        for name, value in own.items():
            if not value.dim():
                after[name] = value
            elif name not in before:
                if name not in after:
                    make = self._host.pin_like if self._moves_state else torch.empty_like
                    after[name] = make(weight.data)
                self._select(after[name], piece).copy_(value)
        return homes

    def _update_whole(
        self, group: updates.Group, weight: Tensor, staged: _Staged
    ) -> dict[str, Tensor]:
        """The optimizer finds the copies in the place of its own. It may make or replace some."""
        state, homes = self._optimizer.state[weight], self._list_homes(_Piece(id(weight), None))
        weight.data = staged.tensors.get(_WEIGHT, weight.data)
        state.update({name: copy for name, copy in staged.tensors.items() if name != _WEIGHT})
        try:
            updates.apply(self._optimizer, group, weight)
        finally:
            if _WEIGHT in homes:
                staged.tensors[_WEIGHT], weight.data = weight.data, homes[_WEIGHT]
        for name, value in state.items() if self._moves_state else ():
            if pinned.can_move(value):
                staged.tensors[name] = value
                if name not in homes or _describe(homes[name]) != _describe(value):
                    homes[name] = self._host.pin_like(value)
                state[name] = homes[name]
        return homes

    def _send(self, staged: _Staged, homes: dict[str, Tensor]) -> None:
        start = self._host.link.start
        staged.transfers = [start(homes[name], x, True) for name, x in staged.tensors.items()]
        self._leaving.append(staged)
        while sum(each.nbytes for each in self._leaving) - staged.nbytes > self._ahead:
            self._wait(self._leaving.popleft())

    def _wait(self, staged: _Staged) -> None:
        for transfer in staged.transfers:
            self._host.link.wait(transfer)


def _describe(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype
