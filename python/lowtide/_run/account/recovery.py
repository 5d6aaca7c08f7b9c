"""Under `auto`, goes on with a lower plan when the GPU has less memory than it was planned for.

A large plan is checked against the free memory before each call, and lowered if it cannot fit.
Otherwise the executor finishes the step that runs out, by keeping some blocks on the host, and the
next call takes a plan that is smaller by as much. Where that cannot make room, a forward starts
again with a smaller plan, from the same random state and buffers. Nothing is applied twice.
"""

import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from lowtide import _native, _torch
from lowtide._errors import describe_bytes
from lowtide._options import Options
from lowtide._run.programs.family import Compiled
from lowtide._toolchain.targets import Target

if TYPE_CHECKING:
    from lowtide._runtime import Shortage

_MARGIN = 1.25  # Over what was missing, since whatever took it may grow further.
_LEAST_STEP, _BLIND_STEP = 0.05, 0.25  # Of the peak: at least, and if nobody knows what is missing.
_MOST_COPIED = 2**22  # At every call. A forward that changes more than this cannot start again.
_LEAST_CHECKED = 2**28  # A smaller step is so quick that asking for the free memory would show.

# What the calls of each program have found out since it was chosen.
_shortages: weakref.WeakKeyDictionary[Compiled, "Shortage"] = weakref.WeakKeyDictionary()
_lowest: weakref.WeakSet[Compiled] = weakref.WeakSet()  # These have no smaller plan to go to.


class Attempt:
    """One try at a call's forward."""

    def __init__(self, recovery: "Recovery") -> None:
        self._recovery = recovery
        self.compiled: Compiled | None = None

    def begin(self, compiled: Compiled, symbols: list[int]) -> "Shortage":
        """Lower the plan if an earlier call ran short. Return where this one is to report that."""
        self.compiled = compiled
        shortage = _shortages.get(compiled)
        if shortage is None:
            _shortages[compiled] = _native.runtime().Shortage()
        elif shortage.bytes or shortage.has_failed:
            self._recovery.lower(compiled)
        elif _cannot_fit(compiled, symbols) and not self._recovery.lower(compiled):
            _lowest.add(compiled)
        return _shortages[compiled]


def _cannot_fit(compiled: Compiled, symbols: list[int]) -> bool:
    """Backward cannot start again, so it is best to know before forward.

    Only the arena is counted: a workspace may be overestimated, and gradients may exist already.
    A call below its bounds takes less than the plan.
    """
    plan, target = compiled.plan, compiled.family.target
    if target.device.type != "cuda" or plan.peak_bytes < _LEAST_CHECKED:
        return False
    if compiled in _lowest or symbols != compiled.bounds:
        return False
    return plan.arena_bytes - compiled.gradient_bytes > target.available_bytes(0)


class Recovery:
    """Runs a graph's calls, and lowers its plan after one has run short."""

    def __init__(
        self, options: Options, target: Target, written: Sequence[int], may_repeat: bool
    ) -> None:
        """`written` are the arguments that forward changes, such as a batch norm's statistics."""
        self._written, self._may_repeat = written, may_repeat
        self._applies = options.budget == "auto" and target.name != "host"
        self._device = target.device
        self._has_warned = False

    def run(
        self, call: Callable[[list[Any], Attempt | None], Sequence[Any]], args: list[Any]
    ) -> Sequence[Any]:
        """A checkpoint around the graph needs the same plan twice, and a capture cannot wait."""
        on_gpu = self._device.type == "cuda"
        if (
            not self._applies
            or _torch.saved_tensor_hooks_are_active()
            or (on_gpu and torch.cuda.is_current_stream_capturing())
        ):
            return call(args, None)
        generator = (
            torch.cuda.default_generators[self._device.index] if on_gpu else torch.default_generator
        )
        state, kept = generator.get_state(), list(args)
        args.clear()
        changing = [kept[index] for index in self._written]
        is_small = sum(tensor.nbytes for tensor in changing) <= _MOST_COPIED
        restore = _torch.back_up(changing) if is_small and self._may_repeat else None
        while True:
            attempt = Attempt(self)
            try:
                return call(list(kept), attempt)
            except torch.OutOfMemoryError:
                compiled = attempt.compiled
                if not (restore and compiled and _shortages[compiled].can_restart):
                    raise
                if not self.lower(compiled):
                    raise
            restore()
            generator.set_state(state)

    def lower(self, compiled: Compiled) -> bool:
        """Say whether there was a smaller plan. If not, the other graphs of the step give way."""
        shortage, before = _shortages[compiled], compiled.plan.peak_bytes
        _shortages[compiled] = _native.runtime().Shortage()
        share = _BLIND_STEP if shortage.has_failed else _LEAST_STEP
        missing = int(max(_MARGIN * shortage.bytes, share * before))
        is_lower = compiled.lower(missing)
        for other in () if is_lower else list(_shortages):
            if other.family.target.device == self._device and other.plan.saved_bytes:
                other.lower(max(missing, int(_BLIND_STEP * other.plan.peak_bytes)))
        if not self._has_warned:
            self._has_warned = True
            now = f"a plan of {describe_bytes(compiled.plan.peak_bytes)}"
            outcome = f"goes on with {now}" if is_lower else "has no smaller plan for this graph"
            warnings.warn(
                f"The GPU ran out of memory under a plan of {describe_bytes(before)}, as less was "
                f"free than at the first call. Lowtide {outcome}.",
                RuntimeWarning,
                stacklevel=2,
            )
        return is_lower
