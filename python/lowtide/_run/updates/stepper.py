"""Backward and the update, for `train_step` and for a trainer.

Backward runs in stages that hand over their gradients. Here a hook takes each as it arrives, and
applies it or moves it to the host. The plan is told so: it counts a gradient only until its stage
ends.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn, optim

from lowtide._optimizers import updates
from lowtide._run.account.account import find_account
from lowtide._run.updates import clipping, pinned
from lowtide._run.updates.early import EarlyGradients, Settings, is_small, runs_hooks
from lowtide._run.updates.offload import Division, Offload
from lowtide._toolchain import targets
from lowtide._torch import autograd, distributed


class Stepper:
    """A step is `begin`, forward, `differentiate`, `clip`, `update_large` and the optimizer's own.

    The plans of the forward take `options`, and ask `early`.
    """

    def __init__(
        self,
        settings: Settings,
        kinds: frozenset[str],
        modules: Sequence[nn.Module],
        must_keep: bool = False,
    ) -> None:
        """`kinds` go to the host. `must_keep` says that every gradient is read before the step."""
        self._settings, self._optimizer, options = settings, settings.optimizer, settings.options
        keeps = must_keep or settings.accumulate > 1 or bool(settings.max_grad_norm)
        self.offload = Offload(kinds, options, modules, self._optimizer, keeps) if kinds else None
        division = self.offload.division if self.offload else Division()
        self.options = replace(options, host_budget=options.host_budget - division.total)
        terms = division.state_terms(pinned.is_pinned)
        self.early = EarlyGradients(settings, terms, division.gradients > 0)
        if self.early.clips and not _has_room_for_gradients(self._optimizer):
            self.early.give_way()
        self.groups: dict[Tensor, updates.Group] = {}  # That of each weight.
        self.updated = 0  # The weights that this step has changed so far.
        self._norms: dict[Tensor, Tensor] = {}  # Of gradients that have left the device.
        self._total: Tensor | None = None  # The global norm, if a first backward has measured it.
        self._factor: Tensor | None = None  # By which the gradients have yet to be scaled.

    @property
    def device(self) -> torch.device:
        return next(iter(self.groups)).device

    @property
    def takes_gradients(self) -> bool:
        return bool(self.early.terms.consumed)

    def begin(self, why_kept: str | None = None) -> None:
        """`why_kept` is the caller's reason to update nothing before backward has ended."""
        self.groups = {w: group for group in self._optimizer.param_groups for w in group["params"]}
        self.updated, self._norms, self._total, self._factor = 0, {}, None, None
        if self.offload:
            self.offload.staging.begin(self.groups)
        self.early.begin(self.device.type == "cuda", distributed.is_active(), why_kept=why_kept)

    def settle(self) -> None:
        """Forward has run. If its calls cannot meet the budget together, keep no gradients."""
        ledger = find_account(self.device).find_ledger(self.options)
        if self.early.can_give_way and not ledger.can_meet_budget():
            self.early.give_way()
            ledger.consume(self.early.terms.consumed)

    @contextlib.contextmanager
    def watched(self, has_updated: bool) -> Iterator[None]:
        """Around backward. A step that is measured is judged when this ends."""
        watcher = find_account(self.device).find_ledger(self.options).watcher
        watch = watcher.extend()
        yield
        if watch and watch.is_in_backward:
            watcher.judge(watch, has_updated, self.early.terms.staging_bytes)

    def parking(self) -> contextlib.AbstractContextManager[None]:
        """Around any code: its gradients go to the host, if they are to wait there."""
        if self.offload and self.early.parks:
            return self.early.taken_by(self.offload.park)
        return contextlib.nullcontext()

    def differentiate(self, loss: Tensor, measures: bool = False) -> None:
        """Run backward. If it `measures`, `clip` counts the gradients that were applied too."""
        early, most = self.early, self._settings.max_grad_norm
        if early.parks:
            measures |= most is not None
            measures &= not (runs_hooks(loss) or any(map(autograd.has_hooks, self.groups)))
        elif most is not None and self.takes_gradients:
            self._total, measures = clipping.measure_norm(loss, self.groups, early), False
            self._factor = clipping.find_factor(self._total, most)
        take = self.offload.park if self.offload and early.parks else self._update

        def measure_and_take(weight: Tensor) -> None:
            self._norms.pop(weight, None)
            # A sum on the host may grow further, and is read once, at the end.
            if weight.grad is not None and not (early.parks and _is_on_host(weight.grad)):
                self._norms[weight] = torch.linalg.vector_norm(weight.grad)
            take(weight)

        try:
            with early.taken_by(measure_and_take if measures else take):
                loss.backward()
        finally:
            if self.offload:
                self.offload.staging.end()

    def clip(self) -> Tensor:
        """Return the global norm, where `takes_gradients`.

        The large gradients are scaled as they are applied, which spares those on the host a trip.
        """
        if self._total is None:
            kept = {w: w.grad for w in self.groups if w.grad is not None and w not in self._norms}
            self._norms |= {w: torch.linalg.vector_norm(gradient) for w, gradient in kept.items()}
            self._total = torch.nn.utils.get_total_norm(list(self._norms.values()))
            if (most := self._settings.max_grad_norm) is not None:
                self._factor = clipping.find_factor(self._total, most)
        return self._total

    def update_large(self) -> None:
        """The optimizer's own step is left the small weights, which it takes together."""
        if self.offload:
            self.offload.staging.fetch_gradients()
        try:
            for weight in reversed(self.groups):
                if self.early.obstacle or is_small(weight):
                    clipping.scale(weight.grad, self._factor)
                else:
                    self._update(weight)
        finally:
            self._factor = None
            if self.offload:
                self.offload.staging.end()

    def _update(self, weight: Tensor) -> None:
        has_gradient = weight.grad is not None
        if self.offload:
            self.offload.staging.update(self.groups[weight], weight, self._factor)
        else:
            clipping.scale(weight.grad, self._factor)
            updates.apply(self._optimizer, self.groups[weight], weight)
        self.updated += has_gradient


def _has_room_for_gradients(optimizer: optim.Optimizer) -> bool:
    """False only if they alone are more than the GPU has free."""
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    trained = [w for w in weights if w.is_cuda and w.requires_grad and w.grad is None]
    if not trained or distributed.is_active():
        return True
    free = targets.for_device(trained[0].device, False).available_bytes(0)
    return sum(w.nbytes for w in trained if w.device == trained[0].device) <= free


def _is_on_host(gradient: Tensor) -> bool:
    return pinned.can_move(gradient) and pinned.is_pinned(gradient)
