"""The calls of a `train_step`: it casts, accumulates, and cleans up after a failed step."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowtide._run.updates import interrupts
from lowtide._run.updates.early import Settings
from lowtide._run.updates.stepper import Stepper


class Training:
    """`forward` gives the loss, and its plans ask `stepper.early`."""

    def __init__(
        self, forward: Callable[..., Tensor], stepper: Stepper, settings: Settings
    ) -> None:
        self._forward, self._stepper, self._settings = forward, stepper, settings
        self._optimizer, self._scaler = settings.optimizer, settings.scaler
        self.offload = stepper.offload
        self._waiting = 0  # The calls since the last update.
        self.grad_norm: Tensor | None = None

    def run(self, args: Any, kwargs: Any) -> Tensor:
        stepper, count = self._stepper, self._settings.accumulate
        stepper.begin()
        if self.offload:
            args, kwargs = self.offload.to_device((args, kwargs))
        with torch.enable_grad():
            with self._casting(stepper.device):
                loss = stepper.early.follow(lambda: self._forward(*args, **kwargs))
            share = loss / count if count > 1 else loss
            share = self._scaler.scale(share) if self._scaler else share
        stepper.settle()
        is_last = self._waiting + 1 == count
        # Under the caller's autocast, backward would leave no region in full precision.
        uncast = torch.autocast(stepper.device.type, enabled=False)
        with stepper.watched(is_last), interrupts.deferred(), uncast:
            try:
                stepper.differentiate(share)
                self._waiting = (self._waiting + 1) % count
                if is_last:
                    self._clip()
                    self._step()
            except BaseException as error:
                self._discard(error)
                raise
        return loss.detach()

    def _clip(self) -> None:
        if (most := self._settings.max_grad_norm) is None:
            return
        if self._stepper.takes_gradients:
            self.grad_norm = self._stepper.clip()
            return
        if self._scaler:
            self._scaler.unscale_(self._optimizer)
        self.grad_norm = torch.nn.utils.clip_grad_norm_(list(self._stepper.groups), most)

    def _step(self) -> None:
        if self._scaler:
            self._scaler.step(self._optimizer)
            self._scaler.update()
        else:
            self._stepper.update_large()
            self._optimizer.step()
        self._optimizer.zero_grad()
        torch.clear_autocast_cache()

    def _discard(self, error: BaseException) -> None:
        """A part of a gradient cannot be told from what earlier calls have accumulated."""
        self._optimizer.zero_grad()
        self._waiting = 0
        if self._scaler:
            self._scaler.update(self._scaler.get_scale())
        torch.clear_autocast_cache()
        count = self._stepper.updated
        done = f" It had already updated {count} weights." if count else ""
        error.add_note(f"train_step has dropped the gradients of this update.{done}")

    def _casting(self, device: torch.device) -> contextlib.AbstractContextManager[Any]:
        """Without `autocast`, the caller's own holds."""
        dtype = self._settings.autocast
        return contextlib.nullcontext() if dtype is None else torch.autocast(device.type, dtype)
