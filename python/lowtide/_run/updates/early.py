"""Decides which gradients `train_step` may take as they arrive, and tells the plans."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from lowtide import _native
from lowtide._run.step import Handover
from lowtide._run.updates.readers import Readers
from lowtide._torch import distributed

_CLIPPED = "they are clipped by their global norm"
HOOKED = "a gradient hook may read any weight or gradient"
_READ_LATER = "backward reads some weights detached or through an alias, and those are updated last"
_GATHERED_TWICE = "a sharded module runs more than once in a step"
_SMALL_ELEMENTS = 2**14


def is_small(weight: Tensor) -> bool:
    """The update of a bias or a scale costs a launch, and frees next to nothing."""
    return weight.dim() <= 1 and weight.numel() <= _SMALL_ELEMENTS


class EarlyGradients:
    """What one forward shows holds for all the later ones, so that the plans settle."""

    def __init__(self, handover: Handover, measures_first: bool) -> None:
        self._handover = handover
        self._measures_first = measures_first  # Whether a first backward finds the norm to clip by.
        self._read_later: set[int] = set()
        self._why_all_wait: str | None = None
        self._weights: list[Tensor] = []
        self._kept: str | None = None
        self._clips = False

    def begin(self, weights: Sequence[Tensor], kept: str | None, clips: bool) -> None:
        """`kept` is any reason to take none. With `clips`, taking them needs two backwards."""
        self._weights = [
            w for w in (() if kept else weights) if w.requires_grad and not is_small(w)
        ]
        self._kept, self._clips = kept, clips
        self._tell()

    def follow(self, forward: Callable[[], Tensor]) -> Tensor:
        """Run `forward`, and hold back the weights that its backward may still read."""
        if not self._weights:
            return forward()
        if id(self._weights[0]) in distributed.find_shards():
            # Backward reads gathered copies, and gathers again only for a module that ran again.
            before = distributed.count_forwards()
            loss = forward()
            if max((distributed.count_forwards() - before).values(), default=0) > 1:
                self._keep_all(_GATHERED_TWICE)
        else:
            readers = Readers(self._weights, self._keep, self._keep_all)
            with readers.following():
                loss = forward()
            readers.inspect_eager(loss)
        if not all(map(distributed.is_own_hook, _native.runtime().list_hooks(loss))):
            self._keep_all(HOOKED)
        return loss

    def make_room(self) -> None:
        """The gradients do not all fit beside the step."""
        self._measures_first = True
        self._tell()

    @property
    def could_make_room(self) -> bool:
        return self._handover.make_room is not None

    @property
    def are_taken(self) -> bool:
        return bool(self._handover.consumed)

    @contextlib.contextmanager
    def taken_by(self, take: Callable[[Tensor], Any]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for weight in self._weights:
                if id(weight) in self._handover.consumed:
                    stack.callback(weight.register_post_accumulate_grad_hook(take).remove)
            yield

    def _keep(self, weight: Tensor) -> None:
        if id(weight) not in self._read_later:
            self._read_later.add(id(weight))
            self._tell()

    def _keep_all(self, reason: str) -> None:
        self._why_all_wait = self._why_all_wait or reason
        self._tell()

    def _tell(self) -> None:
        handover, kept = self._handover, self._kept or self._why_all_wait
        handover.may_repeat_backward = self._clips and not kept
        waits_for_norm = handover.may_repeat_backward and not self._measures_first
        handover.make_room = self.make_room if waits_for_norm else None
        if self._clips and (kept or waits_for_norm):
            kept = f"{_CLIPPED}, and {kept}" if kept else _CLIPPED
        handover.why_kept = kept or (_READ_LATER if self._read_later else None)
        handover.consumed = frozenset(map(id, () if kept else self._weights)) - self._read_later
