"""What will become of a graph's outputs, which forward cannot know."""

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

from lowtide._torch import autograd

if TYPE_CHECKING:
    from lowtide._runtime import Pause


class Expectation:
    """A set of outputs. It starts from a guess, and then follows what backward sees most often."""

    def __init__(self, guess: frozenset[int] = frozenset()) -> None:
        self.usual = self._under_checkpoints = guess
        self._seen = Counter[frozenset[int]]()
        self._checkpointed: list[Pause] = []

    def observe(self, outputs: Iterable[int]) -> None:
        self._seen[found := frozenset(outputs)] += 1
        if self._seen[found] > self._seen[self.usual]:
            self.usual = found

    def find_repeatable(self, pause: "Pause") -> frozenset[int]:
        """A checkpoint around the graph runs it twice, and needs the same plan both times."""
        while self._checkpointed and not self._checkpointed[-1].is_held():
            self._checkpointed.pop()
        if not self._checkpointed and not autograd.is_in_backward():
            self._under_checkpoints = self.usual
        self._checkpointed.append(pause)
        return self._under_checkpoints
