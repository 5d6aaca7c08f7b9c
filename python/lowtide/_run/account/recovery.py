"""Under `auto`, goes on with a lower plan when the GPU has less memory than it was planned for.

A large plan is checked against the free memory before each call, and lowered if it cannot fit.
Otherwise the executor finishes the step that runs out, by keeping some blocks on the host, and the
next call takes a plan that is smaller by as much. Where that cannot make room, a forward starts
again with a smaller plan, from the same random state and buffers. Nothing is applied twice.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from lowtide import _torch
from lowtide._errors import describe_bytes
from lowtide._run.programs.compiled import Compiled

Result = TypeVar("Result")

_MARGIN = 1.25  # Over what was missing, since whatever took it may grow further.
_LEAST_STEP, _BLIND_STEP = 0.05, 0.25  # Of the peak: at least, and if nobody knows what is missing.
_MOST_COPIED = 2**22  # At every call. A forward that changes more than this cannot start again.
_LEAST_CHECKED = 2**28  # A smaller step is so quick that asking for the free memory would show.


class Recovery:
    """Runs a graph's calls, and lowers its plan after one has run short."""

    def __init__(self, device: torch.device, written: Sequence[int], may_repeat: bool) -> None:
        """`written` are the arguments that forward changes, such as a batch norm's statistics."""
        self._device, self._written, self._may_repeat = device, written, may_repeat
        self._has_warned = False

    def run(
        self,
        forward: Callable[[list[Any]], Result],
        compiled: Compiled,
        symbols: list[int],
        args: list[Any],
    ) -> Result:
        if (
            compiled.shortage.bytes
            or compiled.shortage.has_failed
            or _cannot_fit(compiled, symbols)
        ):
            self._lower(compiled)
        on_gpu = self._device.type == "cuda"
        generator = (
            torch.cuda.default_generators[self._device.index] if on_gpu else torch.default_generator
        )
        state, kept = generator.get_state(), list(args)
        args.clear()
        changing = [kept[index] for index in self._written]
        is_small = sum(tensor.nbytes for tensor in changing) <= _MOST_COPIED
        restore = _torch.back_up(changing) if is_small and self._may_repeat else None
        while True:
            try:
                return forward(list(kept))
            except torch.OutOfMemoryError:
                if not (restore and compiled.shortage.can_restart and self._lower(compiled)):
                    raise
            restore()
            generator.set_state(state)

    def _lower(self, compiled: Compiled) -> bool:
        """Say whether there was a smaller plan. If not, the other graphs of the step give way."""
        shortage, before = compiled.shortage, compiled.plan.peak_bytes
        share = _BLIND_STEP if shortage.has_failed else _LEAST_STEP
        missing = int(max(_MARGIN * shortage.bytes, share * before))
        is_lower = compiled.lower(missing)
        waiting = (
            ()
            if is_lower
            else compiled.family.account.find_ledger(compiled.family.options).list_waiting()
        )
        for other in dict.fromkeys(call.compiled for call in waiting if call.saved):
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


def _cannot_fit(compiled: Compiled, symbols: list[int]) -> bool:
    """Backward cannot start again, so it is best to know before forward.

    Only the arena is counted: a workspace may be overestimated, and gradients may exist already.
    A call below its bounds takes less than the plan.
    """
    plan, target = compiled.plan, compiled.family.target
    if target.device.type != "cuda" or plan.peak_bytes < _LEAST_CHECKED:
        return False
    if compiled.is_lowest or symbols != compiled.bounds:
        return False
    return plan.arena_bytes - compiled.gradient_bytes > target.available_bytes(0)
