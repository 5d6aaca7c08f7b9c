"""Which outputs of a graph will be differentiated, which forward cannot know."""

from collections import Counter
from typing import TYPE_CHECKING

from lowtide._torch import autograd

if TYPE_CHECKING:
    from lowtide._runtime import Pause


class Expectation:
    """It starts from a guess, and then follows what backward has seen most often."""

    def __init__(self, guess: frozenset[int]) -> None:
        self.guess = self._usual = self._under_checkpoints = guess
        self._seen = Counter[frozenset[int]]()
        self._checkpointed: list[Pause] = []

    def observe(self, outputs: list[int]) -> None:
        self._seen[present := frozenset(outputs)] += 1
        if self._seen[present] > self._seen[self._usual]:
            self._usual = present

    def find(self, pause: "Pause", is_hooked: bool) -> frozenset[int]:
        """A checkpoint around the graph runs it twice, and needs the same plan both times."""
        if not is_hooked:
            return self._usual
        self._checkpointed = [each for each in self._checkpointed if each.is_held()]
        if not self._checkpointed and not autograd.is_in_backward():
            self._under_checkpoints = self._usual
        self._checkpointed.append(pause)
        return self._under_checkpoints
