"""Measures a whole step, to find the memory that eager code holds outside the plans.

A plan covers one graph. Whatever Dynamo could not trace, and whatever was never compiled, runs
between and around the graphs. Measuring costs time, so it is for a graph's first steps, and for
those at larger sizes.
"""

import operator
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch

from lowtide import _native
from lowtide._errors import UnplannedWarning, describe_bytes
from lowtide._run.programs.family import Compiled
from lowtide._torch import autograd, distributed, tracer

if TYPE_CHECKING:
    from lowtide._runtime import Pause

_LEAST_BYTES = 2**20  # Beyond a budget. Less than this is scalars and the allocator's rounding.
_MUCH_BYTES, _MUCH_SHARE = 2**24, 1 / 3  # Of a step that passes no budget of the user's own.
_MOST_RETRIES = 3  # At leaving room.

_threads = threading.local()
_largest: weakref.WeakKeyDictionary[Compiled, list[int]] = weakref.WeakKeyDictionary()
_retries: weakref.WeakKeyDictionary[Compiled, int] = weakref.WeakKeyDictionary()
_warned: weakref.WeakSet[object] = weakref.WeakSet()


class _CudaGauge:
    """The allocator's own peak is the user's to reset, so it tells only when a step raises it."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._seen = device, 0
        self._start = torch.cuda.memory_allocated(device)
        self._record = torch.cuda.max_memory_allocated(device)

    @property
    def held(self) -> int:
        held = torch.cuda.memory_allocated(self._device) - self._start
        self._seen = max(self._seen, held)
        return held

    @property
    def peak(self) -> int:
        record = torch.cuda.max_memory_allocated(self._device)
        return max(self._seen, record - self._start if record > self._record else 0)


class Watch:
    """One step, from its first graph until its backward ends. It keeps no tensor alive."""

    def __init__(self, first: Compiled) -> None:
        self.first, device = first, first.family.target.device
        self._symbols: dict[Compiled, list[int]] = {}
        self._gauge = _CudaGauge(device) if device.type == "cuda" else _native.runtime().Gauge()
        self._calls: list[tuple[Compiled, int]] = []  # Each with the bytes of its outputs.
        self._pauses: list[Pause] = []
        self._after_call = self._peak_in_call = self._between = self._most_between = 0
        self.is_in_backward = False

    def is_in_step(self) -> bool:
        return any(pause.is_held() for pause in self._pauses)

    def begin_call(self, pause: "Pause") -> int:
        """Return what eager code has come to hold since the step began."""
        self._pauses.append(pause)
        self._between = max(self._between + self._gauge.held - self._after_call, 0)
        self._most_between = max(self._most_between, self._between)
        return self._between

    def end_call(
        self, compiled: Compiled, symbols: list[int], outputs: Sequence[torch.Tensor]
    ) -> None:
        self._after_call, self._symbols[compiled] = self._gauge.held, symbols
        self._peak_in_call = self._gauge.peak
        self._calls.append((compiled, sum(output.nbytes for output in outputs)))

    def follow_backward(self, leave_room: Callable[[int], bool] | None) -> None:
        """`leave_room` lowers the plans of later steps by some bytes, and says if it could."""
        if not self.is_in_backward:
            self.is_in_backward = True
            if self._gauge.peak > self._peak_in_call:  # The plans count their own tangents.
                tail = self._gauge.peak - self._after_call - self._calls[-1][1]
                self._most_between = max(self._most_between, self._between + tail)
            autograd.after_backward(lambda: self._judge(leave_room))

    def _count_planned(self) -> int:
        """No less than the plans can have held at once."""
        saved, most = 0, 0
        gradients = sum(compiled.gradient_bytes for compiled, _ in self._calls)
        for compiled, outputs in self._calls:
            gradients -= compiled.gradient_bytes
            most = max(most, saved + gradients + outputs + compiled.loaded.peak_bytes)
            saved += compiled.loaded.saved_bytes + outputs
        return most

    def _judge(self, leave_room: Callable[[int], bool] | None) -> None:
        # What stays, such as an optimizer's new state, is no part of a step.
        expected = sum(compiled.gradient_bytes + outputs for compiled, outputs in self._calls)
        peak = self._gauge.peak - max(self._gauge.held - expected, 0)
        del self._gauge
        outside = min(max(self._most_between, peak - self._count_planned()), peak)
        budget, first = self.first.family.options.budget_bytes, self.first
        over = peak - budget if budget is not None and outside >= _LEAST_BYTES else 0
        is_lower = over >= _LEAST_BYTES and leave_room is not None and leave_room(over)
        _retries[first] = _retries.get(first, 0) + is_lower
        if not is_lower or _retries[first] > _MOST_RETRIES:
            for compiled, symbols in self._symbols.items():
                _largest[compiled] = list(map(max, symbols, _largest.get(compiled, symbols)))
        if outside >= _LEAST_BYTES:
            for compiled, _ in self._calls:
                compiled.loaded._coverage.share = 1 - outside / peak
        is_much = outside >= max(_MUCH_BYTES, _MUCH_SHARE * peak)
        if (over >= _LEAST_BYTES or is_much) and first.family not in _warned:
            _warned.add(first.family)
            message = _describe(peak, outside, budget if over >= _LEAST_BYTES else None, is_lower)
            warnings.warn(message, UnplannedWarning, stacklevel=2)


def find_watch(compiled: Compiled, symbols: list[int], grad_mode: bool) -> Watch | None:
    """The watch of the step that this call is part of or begins, if that step is measured."""
    watch: Watch | None = getattr(_threads, "current", lambda: None)()
    if watch and not watch.is_in_backward and (watch.is_in_step() or watch.first is not compiled):
        return watch
    _threads.pending = None
    largest = _largest.get(compiled)
    is_due = largest is None or not all(map(operator.le, symbols, largest))
    trains = bool(compiled.graph.tangents) or (bool(tracer.breaks) and grad_mode)
    if not is_due or not trains or distributed.find_shard_bytes():
        return None
    if compiled.graph.consumed and not tracer.breaks:  # All that runs outside is the optimizer.
        return None
    watch = Watch(compiled)
    _threads.current = weakref.ref(watch)
    # A call that has a backward keeps its watch alive, and no longer than it is needed.
    _threads.pending = None if compiled.graph.tangents else watch
    return watch


def _describe(peak: int, outside: int, passed: int | None, is_lower: bool) -> str:
    beyond = "" if passed is None else f", beyond its budget of {describe_bytes(passed)}"
    sentences = [
        f"A step held {describe_bytes(peak)}{beyond}. At least {describe_bytes(outside)} of that "
        "was held by eager code, outside Lowtide's plans."
    ]
    sentences += ["Later steps leave more room for it."] if is_lower else []
    if not tracer.breaks:
        return " ".join(
            [*sentences, "Compile the model together with its loss, or use lowtide.train_step."]
        )
    places = "; ".join(
        f"{each.file}:{each.line} ({each.reason})" for each in list(tracer.breaks)[-3:]
    )
    return " ".join(
        [
            *sentences,
            f"PyTorch broke the graph at {places}. Change that code, or move it out of the "
            "compiled function. TORCH_LOGS=graph_breaks says more.",
        ]
    )
