"""Lets Ctrl-C wait while weights are being updated."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """A second Ctrl-C does not wait, since the work may hang."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    is_pending = False

    def note(number: int, frame: FrameType | None) -> None:
        nonlocal is_pending
        is_pending = not is_pending
        if not is_pending:
            handler(number, frame)

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if is_pending:
            signal.raise_signal(signal.SIGINT)
