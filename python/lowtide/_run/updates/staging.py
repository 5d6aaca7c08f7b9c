"""Updates weights whose optimizer state, or whose own values, live on the host.

Updates come in the same order in every step. So while one runs, the state of the next few is on
its way to the device, and that of the last few on its way back. Adam treats even the elements of a
weight apart, so it takes a large one in slices.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, optim

from lowtide._optimizers import updates
from lowtide._run.updates import pinned

if TYPE_CHECKING:
    from lowtide._runtime import Transfer

_SLICE_BYTES = 2**26
_MOST_AHEAD, _SHARE_AHEAD = 3 * 2**28, 1 / 8  # In each direction: at most, and of all that moves.
_WEIGHT = ""  # Among the names of a weight's state, this stands for the weight.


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
    largest = min(max(sizes), _SLICE_BYTES) if updates.is_adam(optimizer) else max(sizes)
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

    @torch.no_grad()
    def update(self, group: updates.Group, weight: Tensor) -> None:
        if id(weight) not in self._weights or weight.grad is None or weight.grad.is_sparse:
            updates.apply(self._optimizer, group, weight)
            return
        state, count = self._optimizer.state[weight], None
        state.update(self._first_states.pop(weight, {}))
        for piece in self._cut(weight):
            staged = self._take(piece)
            if piece.start is None:
                homes = self._update_whole(group, weight, staged)
            else:
                homes, count = self._update_slice(group, weight, piece, staged)
            self._send(staged, homes)
        if count is not None:
            state["step"] = count
        torch.autograd.graph.increment_version(weight)
        weight.grad = None

    def end(self) -> None:
        """Everything that follows on the stream finds the state at home."""
        for staged in (*self._arriving.values(), *self._leaving):
            self._wait(staged)
        self._arriving.clear()
        self._leaving.clear()

    def _pin_zeros(self, weight: Tensor) -> Tensor:
        return self._host.pin_like(weight).zero_()

    def _cut(self, weight: Tensor) -> list[_Piece]:
        is_sliced = self._moves_state and updates.is_adam(self._optimizer)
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
        staged = _Staged()
        for name, home in self._list_homes(piece).items():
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
        self, group: updates.Group, weight: Tensor, piece: _Piece, staged: _Staged
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Return where the copies belong, and the count of steps after this one."""
        assert weight.grad is not None
        state = staged.tensors | {"step": self._optimizer.state[weight]["step"].clone()}
        values = state.pop(_WEIGHT) if _WEIGHT in state else self._select(weight.data, piece)
        weight.grad = weight.grad.contiguous()
        updates.step_adam({values: state}, group, values, self._select(weight.grad, piece))
        return self._list_homes(piece), state["step"]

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
