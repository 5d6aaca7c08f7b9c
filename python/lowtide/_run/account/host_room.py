"""Holds the calls that are waiting for backward to one budget of pinned memory."""

import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lowtide._runtime import Pause

_threads = threading.local()


def _list_claims() -> list[tuple["Pause", int]]:
    claims: list[tuple[Pause, int]] = vars(_threads).setdefault("claims", [])
    claims[:] = [claim for claim in claims if claim[0].is_held()]
    return claims


def find_left(budget: int) -> int:
    return max(budget - sum(size for _, size in _list_claims()), 0) if budget else 0


def claim(pause: "Pause", size: int) -> None:
    """Until the call's backward starts."""
    if size:
        _list_claims().append((pause, size))
