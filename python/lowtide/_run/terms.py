"""What the caller of a graph knows of the step, and the backend alone is not told."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from torch import Tensor


@dataclass(frozen=True)
class Terms:
    """What holds for one call. The defaults are those of a plain training loop."""

    # By the `id` of each weight that is updated at once, the temporaries of that update.
    consumed: Mapping[int, int] = field(default_factory=dict)
    why_kept: str | None = "the optimizer runs after backward"
    trained_rank: int = 0  # That of the output that the loss will be made from.
    skips_rows: bool = False  # Whether the head is to skip ignored labels, however few come first.
    may_repeat_backward: bool = False  # Whether the caller may run it twice, within the budget.
    is_pinned: Callable[[Tensor], bool] | None = None  # Tells the weights on the host.
    offloaded_bytes: int = 0
    staging_bytes: int = 0  # What the updates of offloaded weights and state take on the device.
    moves_state: bool = False  # Whether the optimizer's state lives on the host.
    ranks: int = 1  # Among which even eager PyTorch divides the consumed gradients.


class Caller:
    """Whoever runs the graphs. A graph asks for the terms at each call."""

    def __init__(self, terms: Terms | None = None) -> None:
        self._terms = terms or Terms()

    @property
    def terms(self) -> Terms:
        return self._terms

    @property
    def can_give_way(self) -> bool:
        """Whether it has terms that take less memory and more time."""
        return False

    def give_way(self) -> None:
        """Offer those from now on, since the step does not fit."""
        raise NotImplementedError
