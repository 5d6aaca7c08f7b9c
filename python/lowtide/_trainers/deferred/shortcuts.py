"""Results whose history passes by values that the loss still holds, and how to take them back.

One graph computes a loss from the hidden states, so its gradient never visits the logits. If the
code then asks for theirs, the loss must be computed again, from them.
"""

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from lowtide._trainers.deferred.values import Value, refuse_watcher, walk


class _Shortcut(NamedTuple):
    """How one value came to be real."""

    before: Value  # A copy of it, from when it was not.
    passed: set[Value]  # What its history leaves out.
    read: set[Value]  # Those, and the real values that it comes from.


class Shortcuts:
    """Those of one loss, oldest first."""

    def __init__(self) -> None:
        self._taken = weakref.WeakKeyDictionary[Value, _Shortcut]()
        self._passed_for_good = weakref.WeakSet[Value]()

    def note(self, values: Sequence[Value]) -> None:
        """They are about to be computed together."""
        for value in (each for each in values if each.like.requires_grad):
            read = set(walk([value])) - {value}
            views = {each for each in values if each.owner is value.owner}
            passed = {each for each in read if each.step} - views
            self._taken[value] = _Shortcut(replace(value), passed, read)

    def make_final(self, values: Iterable[Value]) -> None:
        """Eager code has built on them, or changed them."""
        pending = list(values)
        while pending:
            if shortcut := self._taken.pop(pending.pop(), None):
                self._passed_for_good.update(shortcut.passed)
                pending += shortcut.read

    def undo(self, watched: Iterable[Value], reader: str) -> None:
        """Defer again whatever has passed by one of these."""
        wanted, undone = set(watched), set[Value]()
        if any(value in self._passed_for_good for value in wanted):
            refuse_watcher(reader)
        for value, shortcut in self._taken.items() if wanted else ():
            if shortcut.passed & wanted or shortcut.read & undone:
                undone.add(value)
        for value in undone:
            vars(value).update(vars(self._taken.pop(value).before))
