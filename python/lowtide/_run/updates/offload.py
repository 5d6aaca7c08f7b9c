"""What lives on the host between steps, and what that leaves of the host's budget."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn, optim

from lowtide import _torch
from lowtide._errors import HostBudgetError
from lowtide._explain.plan import Plan
from lowtide._optimizers import updates
from lowtide._optimizers.usage import measure
from lowtide._options import Options
from lowtide._run.terms import Terms
from lowtide._run.updates import pinned, resuming, staging
from lowtide._toolchain import targets
from lowtide._torch import autograd

_BACKWARD_SHARE = 2 / 3  # Of a step's time.


@dataclass(frozen=True)
class Division:
    """The bytes of each kind that live on the host."""

    weights: int = 0
    state: int = 0
    gradients: int = 0  # Zero unless they must be kept, and there is room for them.
    moved: int = 0  # What the updates of one step fetch and send back.
    staging: int = 0  # What those take on the device.

    @property
    def total(self) -> int:
        return self.weights + self.state + self.gradients

    def state_terms(self, is_pinned: Callable[[Tensor], bool]) -> Terms:
        return Terms(
            is_pinned=is_pinned if self.weights else None,
            offloaded_bytes=self.total,
            staging_bytes=self.staging,
            moves_state=self.state > 0,
        )


def divide(
    kinds: frozenset[str],
    budget: int,
    weights: Sequence[Tensor],
    optimizer: optim.Optimizer | None,
    keeps_gradients: bool,
) -> Division:
    """Raises if the host's budget cannot hold what `kinds` names."""
    trained = [weight for weight in weights if weight.requires_grad and pinned.can_move(weight)]
    own = pinned.count_movable(weights) if "weights" in kinds else 0
    state = 0
    if optimizer is not None and trained and "optimizer" in kinds:
        state = measure(optimizer, True, set(map(id, trained))).state
    if own + state > budget:
        raise HostBudgetError(budget, own + state)
    gradients = sum(weight.nbytes for weight in trained)
    moved = state + (gradients if "weights" in kinds else 0)
    has_room = keeps_gradients and kinds and own + state + gradients <= budget
    parked = gradients if has_room else 0
    beside = staging.count_room(optimizer, trained, moved + parked) if optimizer and moved else 0
    return Division(own, state, parked, moved, beside)


def predict_delay(plan: Plan, moved: int, parked: int = 0) -> float:
    """What the copies of the updates add to the time of a step, with `moved` bytes each way.

    They share the link with what backward fetches, and those of the last weight cannot be hidden.
    Where `parked` bytes of gradients go to the host and back, the updates follow backward, and
    nothing is hidden.
    """
    if not moved:
        return 0
    report = plan._require_source().report
    if parked:
        return (moved + 2 * parked) / report.link_bytes_per_second
    late = (c.bytes for c in report.copies if c.first > report.end_of_forward and not c.is_to_host)
    busy = (moved + sum(late)) / report.link_bytes_per_second
    trained = [block.bytes for block in report.blocks if block.values[-1].is_gradient]
    last = moved * max(trained, default=0) / max(sum(trained), 1) / report.link_bytes_per_second
    return max(busy - _BACKWARD_SHARE * plan.seconds, last)


def place_weights(
    kinds: frozenset[str],
    options: Options,
    modules: Sequence[nn.Module],
    optimizer: optim.Optimizer | None = None,
    keeps_gradients: bool = False,
) -> tuple[pinned.Host, Division]:
    """Move the weights to the host if `kinds` names them. Any error comes first."""
    trained = [w for group in optimizer.param_groups for w in group["params"]] if optimizer else []
    weights = list(dict.fromkeys([*(w for m in modules for w in m.parameters()), *trained]))
    plain = [weight for weight in weights if pinned.can_move(weight)]
    if len({weight.untyped_storage().data_ptr() for weight in plain}) < len(plain):
        raise ValueError("offload cannot move two weights that share a storage")
    division = divide(kinds, options.host_budget, weights, optimizer, keeps_gradients)
    host = find_host((trained or weights)[0].device, options, "weights" in kinds)
    if not host.passes_trial():
        host.move_weights(modules, weights, pins=False)
        return host, Division()
    if "weights" in kinds:
        host.move_weights(modules, weights)
    return host, division


class Offload:
    """Moves the weights at once, and the optimizer's state before the first step."""

    def __init__(
        self,
        kinds: frozenset[str],
        options: Options,
        modules: Sequence[nn.Module],
        optimizer: optim.Optimizer,
        keeps_gradients: bool,
    ) -> None:
        if obstacle := updates.find_obstacle(optimizer):
            raise ValueError(f"offload needs each weight to be updated alone, but {obstacle}")
        self._host, self.division = place_weights(
            kinds, options, modules, optimizer, keeps_gradients
        )
        moves_state = "optimizer" in kinds and self.division != Division()
        if moves_state:
            resuming.keep_on_host(optimizer, self._host)
        passing = self.division.moved + self.division.gradients
        self.staging = staging.Staging(self._host, optimizer, moves_state, passing)
        self._homes: dict[Tensor, Tensor] = {}

    def to_device(self, arguments: Any) -> Any:
        """A model that was loaded on the CPU is given its batches there."""
        device = self._host.device
        return _torch.tree_map(lambda x: x.to(device) if torch.is_tensor(x) else x, arguments)

    @torch.no_grad()
    def park(self, weight: Tensor) -> None:
        """Move its gradient to the host. It is still the weight's, so autograd adds to it there."""
        gradient = weight.grad
        if gradient is None or not pinned.can_move(gradient) or pinned.is_pinned(gradient):
            return
        # Someone may have kept the gradient of an earlier step.
        if weight not in self._homes or autograd.has_alias(self._homes[weight]):
            self._homes[weight] = self._host.pin_like(gradient).data
        weight.grad = self._homes[weight].data.copy_(gradient)


def find_host(device: torch.device, options: Options, moves_weights: bool = False) -> pinned.Host:
    """For weights that are now on `device`."""
    emulates = options.target == "emulated-cuda"
    if device.type == "cpu" and not emulates:
        if not (moves_weights and torch.cuda.is_available()):
            raise ValueError("offload moves tensors off a GPU, and this model trains on the CPU")
        device = torch.device("cuda", torch.cuda.current_device())
    return pinned.Host(targets.for_device(device, emulates))
