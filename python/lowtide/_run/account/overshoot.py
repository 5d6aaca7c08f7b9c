"""Says so, once for a graph, when a library call takes a step beyond its budget."""

import operator
import warnings
from typing import TYPE_CHECKING

from lowtide import _native
from lowtide._errors import UnplannedWarning, describe_bytes
from lowtide._explain.plan import Plan
from lowtide._options import Options

if TYPE_CHECKING:
    from lowtide._runtime import Limit, Program

_ROUNDING_BYTES = 2**13  # Of the allocator's blocks, and scalars.
# A named budget promises no figure of the user's own, so it is passed only by a wide margin.
_NAMED_SHARE, _NAMED_BYTES = 0.05, 2**24


class Overshoots:
    """Measuring costs time, so it is for a program's first call and for those at larger sizes."""

    def __init__(self, options: Options) -> None:
        self._name, self._bytes = options.budget, options.budget_bytes
        self._largest: dict[Program, list[int]] = {}
        self._has_warned = False

    def find_limit(self, program: "Program", plan: Plan, symbols: list[int]) -> "Limit | None":
        """The limit that the executor is to hold this call to, if any."""
        largest = self._largest.get(program)
        if self._has_warned or (largest is not None and all(map(operator.le, symbols, largest))):
            return None
        self._largest[program] = list(map(max, symbols, largest or symbols))
        peak = program.summary.peak_bytes + plan.library_bytes
        if self._bytes is None:
            promised, margin = peak, max(int(_NAMED_SHARE * peak), _NAMED_BYTES)
        else:
            promised, margin = max(self._bytes, peak), _ROUNDING_BYTES

        def report(call: str, held: int) -> None:
            if not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f"A step passed its budget {self._name!r} of {describe_bytes(promised)}: it "
                    f"held {describe_bytes(held)} in {call}, which allocates more than Lowtide "
                    "could learn before the step. Leave that much room, or run that operator on "
                    "smaller tensors.",
                    UnplannedWarning,
                    stacklevel=2,
                )

        return _native.runtime().Limit(promised + margin, plan.keeps_gradients is not None, report)
