"""What Lowtide has planned in this process."""

import os
import warnings
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from lowtide._errors import UnplannedWarning


class Point(NamedTuple):
    """One of the plans that a budget chooses among. `budget=peak_bytes` gets it."""

    peak_bytes: int
    seconds: float


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The memory plan of one graph. With symbolic sizes, its figures are for their bounds."""

    budget: str
    peak_bytes: int = 0
    """The most that forward and backward hold on top of the graph's inputs."""
    total_bytes: int = 0
    """`peak_bytes` plus those inputs: weights, buffers and arguments."""
    library_bytes: int = 0
    """The part of `peak_bytes` that BLAS keeps for itself, unseen by PyTorch's allocator."""
    arena_bytes: int = 0
    """The most that the arena's segments hold at one time."""
    adopted_share: float = 0.0
    """The share of planned bytes that library calls allocate, outside the arena."""
    seconds: float = 0.0
    """The predicted time of forward and backward."""
    frontier: tuple[Point, ...] = field(default=(), repr=False)
    """The plans that the search found, in order of falling peak and rising time."""
    keeps_gradients: str | None = None
    """Why `peak_bytes` counts all the gradients at once. Under `train_step` it need not."""
    unplanned_reason: str | None = None
    """Why the graph runs as in eager PyTorch. Its figures are then zero."""
    _graph: bytes = field(default=b"", repr=False)

    @property
    def planned_share(self) -> float:
        """The share of bytes that the plan controls. A graph is planned whole or not at all."""
        return float(self.unplanned_reason is None)

    def save_mlir(self, path: str | os.PathLike[str]) -> None:
        """Write the graph file from which `lowtide-opt` and `lowtide-compile` make this plan."""
        if self.unplanned_reason is not None:
            raise ValueError(f"this graph has no graph file: {self.unplanned_reason}")
        Path(path).write_bytes(zlib.decompress(self._graph))


_plans: list[Plan] = []


def plans() -> list[Plan]:
    """Return a plan for each graph compiled in this process, oldest first."""
    return list(_plans)


def record(plan: Plan) -> None:
    """Add a plan, and warn the first time that a reason keeps a graph unplanned."""
    is_new = all(plan.unplanned_reason != other.unplanned_reason for other in _plans)
    _plans.append(plan)
    if plan.unplanned_reason is not None and is_new:
        message = f"Lowtide runs a graph unplanned, outside the budget: {plan.unplanned_reason}"
        warnings.warn(message, UnplannedWarning, stacklevel=2)
