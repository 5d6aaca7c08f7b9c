"""Records what PyTorch's allocator is asked for."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch


class Event(NamedTuple):
    address: int
    bytes: int  # Negative for a release.
    is_planned: bool  # Whether one of Lowtide's programs was running.


def record(action: Callable[[], object]) -> list[Event]:
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        action()
    return _list_events(profile)


@contextlib.contextmanager
def recording() -> Iterator[list[Event]]:
    """The list is filled on leaving. It records no operators, so a compile may happen inside."""
    events: list[Event] = []
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        torch._C._autograd._enable_record_function(False)
        try:
            yield events
        finally:
            torch._C._autograd._enable_record_function(True)
    events += _list_events(profile)


def _list_events(profile: Any) -> list[Event]:
    found, pending = (
        [],
        [(root, False) for root in profile.kineto_results.experimental_event_tree()],
    )
    while pending:
        event, is_planned = pending.pop()
        if hasattr(fields := event.extra_fields, "alloc_size"):
            found.append((event.start_time_ns, Event(fields.ptr, fields.alloc_size, is_planned)))
        is_planned |= event.name == "lowtide::run"
        pending += ((child, is_planned) for child in reversed(event.children))
    return [event for _, event in sorted(found, key=lambda pair: pair[0])]


def peak(events: list[Event]) -> int:
    return max(itertools.accumulate((event.bytes for event in events), initial=0))
