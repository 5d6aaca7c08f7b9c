"""Forward, backward and the update, for `train_step`.

Backward runs in stages that hand over their gradients. Here a hook applies each as it arrives and
drops it, and the plan is told so: it counts a gradient only until its stage ends.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowtide._optimizers import updates
from lowtide._run.account.account import find_account
from lowtide._run.updates import clipping, interrupts
from lowtide._run.updates.early import EarlyGradients, Settings, is_small
from lowtide._run.updates.offload import Offload
from lowtide._torch import distributed

_Groups = dict[Tensor, updates.Group]  # That of each weight.


class Training:
    """The calls of one `train_step`. `forward` gives the loss, and its plans ask `early`."""

    def __init__(
        self,
        forward: Callable[..., Tensor],
        early: EarlyGradients,
        settings: Settings,
        offload: Offload | None,
    ) -> None:
        self._forward, self._early, self._settings, self.offload = forward, early, settings, offload
        self._optimizer, self._scaler = settings.optimizer, settings.scaler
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
        settings, early, device = self._settings, self._early, next(iter(groups)).device
        early.begin(device.type == "cuda", distributed.is_active())
        with torch.enable_grad():
            with self._casting(device):
                loss = early.follow(lambda: self._forward(*args, **kwargs))
            share = loss / settings.accumulate if settings.accumulate > 1 else loss
            share = self._scaler.scale(share) if self._scaler else share
        ledger = find_account(device).find_ledger(settings.options)
        if early.can_give_way and not ledger.can_meet_budget():
            early.give_way()
            ledger.consume(early.terms.consumed)
        watch = ledger.watcher.extend()
        # Under the caller's autocast, backward would leave no region in full precision.
        with interrupts.deferred(), torch.autocast(device.type, enabled=False):
            self._updated = 0
            try:
                if early.clips and early.terms.consumed:
                    self._clip_in_two_backwards(groups, share)
                else:
                    self._differentiate(groups, share)
            except BaseException as error:
                self._discard(error)
                raise
        if watch and watch.is_in_backward:
            ledger.watcher.judge(watch, not self._waiting, early.terms.staging_bytes)
        return loss.detach()

    def _differentiate(self, groups: _Groups, loss: Tensor) -> None:
        offload = self.offload if self._early.parks else None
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
        self._step(groups)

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
        self._step(groups)

    def _update(self, groups: _Groups, weight: Tensor) -> None:
        has_gradient = weight.grad is not None
        if self.offload:
            self.offload.staging.update(groups[weight], weight)
        else:
            updates.apply(self._optimizer, groups[weight], weight)
        self._updated += has_gradient

    def _step(self, groups: _Groups) -> None:
        """The optimizer's own step takes the small weights together, and serves its hooks."""
        optimizer, scaler = self._optimizer, self._scaler
        if scaler:
            scaler.step(optimizer)
            scaler.update()
        else:
            for weight in () if self._early.obstacle else groups:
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
