"""Forward, backward and the update, for `train_step`.

Backward runs in stages that hand over their gradients. Here a hook applies each as it arrives and
drops it, and the plan is told so: it counts a gradient only until its stage ends.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, optim

from lowtide._optimizers import updates
from lowtide._options import Options
from lowtide._run.account.ledger import find_ledger
from lowtide._run.step import Handover
from lowtide._run.updates import clipping, interrupts
from lowtide._run.updates.early import HOOKED, EarlyGradients, is_small
from lowtide._run.updates.offload import Offload
from lowtide._torch import autograd, distributed

_Groups = dict[Tensor, updates.Group]  # That of each weight.


@dataclass(frozen=True)
class Settings:
    """The checked arguments of `train_step`."""

    optimizer: optim.Optimizer
    options: Options
    accumulate: int
    max_grad_norm: float | None
    autocast: torch.dtype | None
    scaler: torch.amp.GradScaler | None  # An enabled one.


class Training:
    """The calls of one `train_step`. `forward` gives the loss, and its plans read `handover`."""

    def __init__(
        self,
        forward: Callable[..., Tensor],
        handover: Handover,
        settings: Settings,
        offload: Offload | None,
    ) -> None:
        self._forward, self._settings, self.offload = forward, settings, offload
        self._optimizer, self._scaler = settings.optimizer, settings.scaler
        self._early = EarlyGradients(handover, settings.options.budget == "min")
        self._updated = 0  # The weights that this call has changed so far.
        self._waiting = 0  # The calls since the last update.
        self.grad_norm: Tensor | None = None

    def run(self, args: Any, kwargs: Any) -> Tensor:
        groups = {w: group for group in self._optimizer.param_groups for w in group["params"]}
        if self.offload is None:
            return self._train(groups, args, kwargs)
        self.offload.staging.begin(groups)
        try:
            return self._train(groups, *self.offload.to_device((args, kwargs)))
        finally:
            self.offload.staging.end()

    def _train(self, groups: _Groups, args: Any, kwargs: Any) -> Tensor:
        settings, early, weights = self._settings, self._early, list(groups)
        obstacle, device = updates.find_obstacle(self._optimizer), weights[0].device
        needed = _find_need_in_backward(weights)
        parks = bool(self.offload and self.offload.division.gradients)
        clips = settings.max_grad_norm is not None and not parks
        kept = needed if parks else obstacle or needed or self._find_reason_to_wait(weights)
        early.begin(weights, kept, clips)
        with torch.enable_grad():
            with self._casting(device):
                loss = early.follow(lambda: self._forward(*args, **kwargs))
            share = loss / settings.accumulate if settings.accumulate > 1 else loss
            share = self._scaler.scale(share) if self._scaler else share
        if early.could_make_room and not find_ledger(settings.options).can_meet_budget():
            early.make_room()
        # Under the caller's autocast, backward would leave no region in full precision.
        with interrupts.deferred(), torch.autocast(device.type, enabled=False):
            self._updated = 0
            try:
                if clips and early.are_taken:
                    self._clip_in_two_backwards(groups, share)
                else:
                    self._differentiate(groups, share, parks, fuses=obstacle is None)
            except BaseException as error:
                self._discard(error)
                raise
        return loss.detach()

    def _differentiate(self, groups: _Groups, loss: Tensor, parks: bool, fuses: bool) -> None:
        offload = self.offload if parks else None
        with self._early.taken_by(offload.park if offload else lambda w: self._update(groups, w)):
            loss.backward()
        self._waiting = (self._waiting + 1) % self._settings.accumulate
        if self._waiting:
            return
        if offload:
            offload.unpark()
        if (most := self._settings.max_grad_norm) is not None:
            if self._scaler:
                self._scaler.unscale_(self._optimizer)
            self.grad_norm = torch.nn.utils.clip_grad_norm_(list(groups), most)
        self._step(groups, fuses)

    def _clip_in_two_backwards(self, groups: _Groups, loss: Tensor) -> None:
        assert self._settings.max_grad_norm is not None
        self.grad_norm = clipping.measure_norm(loss, groups, self._early)
        factor = clipping.find_factor(self.grad_norm, self._settings.max_grad_norm)

        def scale(weight: Tensor) -> Tensor:
            if weight.grad is not None:
                weight.grad.mul_(factor)
            return weight

        with self._early.taken_by(lambda weight: self._update(groups, scale(weight))):
            loss.backward()
        for weight in groups:
            scale(weight)
        self._step(groups, fuses=True)

    def _update(self, groups: _Groups, weight: Tensor) -> None:
        has_gradient = weight.grad is not None
        if self.offload:
            self.offload.staging.update(groups[weight], weight)
        else:
            updates.apply(self._optimizer, groups[weight], weight)
        self._updated += has_gradient

    def _step(self, groups: _Groups, fuses: bool) -> None:
        """The optimizer's own step takes the small weights together, and serves its hooks."""
        optimizer, scaler = self._optimizer, self._scaler
        if scaler:
            scaler.step(optimizer)
            scaler.update()
        else:
            for weight in groups if fuses else ():
                if not is_small(weight):
                    self._update(groups, weight)
            if self.offload:
                self.offload.staging.end()
            optimizer.step()
        optimizer.zero_grad()
        torch.clear_autocast_cache()

    def _discard(self, error: BaseException) -> None:
        """A part of a gradient cannot be told from what earlier calls have accumulated."""
        if self.offload:
            self.offload.unpark()
        self._optimizer.zero_grad()
        self._waiting = 0
        if self._scaler:
            self._scaler.update(self._scaler.get_scale())
        torch.clear_autocast_cache()
        done = f" It had already updated {self._updated} weights." if self._updated else ""
        error.add_note(f"train_step has dropped the gradients of this update.{done}")

    def _casting(self, device: torch.device) -> contextlib.AbstractContextManager[Any]:
        """Without `autocast`, the caller's own holds."""
        dtype = self._settings.autocast
        return contextlib.nullcontext() if dtype is None else torch.autocast(device.type, dtype)

    def _find_reason_to_wait(self, weights: list[Tensor]) -> str | None:
        """Why no weight can be updated before all the gradients are known, apart from clipping."""
        count, clips = self._settings.accumulate, self._settings.max_grad_norm is not None
        storages = [w.untyped_storage().data_ptr() for w in _list_unsharded(weights) if w.numel()]
        reasons = {
            f"they are accumulated over {count} calls": count > 1,
            "the scaler checks them all before any update": self._scaler is not None,
            "two weights share a storage": len(set(storages)) < len(storages),
            "some exist before the step": clips and any(w.grad is not None for w in weights),
        }
        return next((reason for reason, holds in reasons.items() if holds), None)


def _find_need_in_backward(weights: list[Tensor]) -> str | None:
    """Why each gradient must stay where it is until backward ends."""
    if _is_distributed() and _list_unsharded(weights):
        return "other ranks may add to them"
    return HOOKED if any(map(autograd.has_hooks, weights)) else None


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _list_unsharded(weights: list[Tensor]) -> list[Tensor]:
    shards = distributed.find_shards() if _is_distributed() else set()
    return [weight for weight in weights if id(weight) not in shards]
