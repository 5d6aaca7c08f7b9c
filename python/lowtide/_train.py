"""`lowtide.train_step`: forward, backward and the update under one plan.

Backward runs in stages that hand over their gradients. Here a hook applies each as it arrives and
drops it, and the plan is told so: it counts a gradient only until its stage ends.
"""

import contextlib
import functools
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, optim

from lowtide import _backend
from lowtide._errors import BudgetError
from lowtide._options import Options, check_autocast, check_steps, parse_offload
from lowtide._run import pinned, updates
from lowtide._run.clipping import Rehearsal, find_factor, sparing_others
from lowtide._run.offload import Offload
from lowtide._run.readers import Readers
from lowtide._run.step import Handover
from lowtide._torch import distributed
from lowtide._trace.fake_copy import find_modules

_Groups = dict[Tensor, updates.Group]  # That of each weight.

_SMALL_ELEMENTS = 2**14
_READ_LATER = "backward reads some weights detached or through an alias, and those are updated last"
_CLIPPED = "they are clipped by their global norm"
_GATHERED_TWICE = "a sharded module runs more than once in a step"


def train_step(
    model: Callable[..., Any],
    optimizer: optim.Optimizer,
    *,
    loss: Callable[[Any], Tensor] | None = None,
    budget: str | float = "auto",
    accumulate: int = 1,
    max_grad_norm: float | None = None,
    autocast: torch.dtype | None = None,
    scaler: torch.amp.GradScaler | None = None,
    offload: str | Collection[str] = (),
    **options: Any,
) -> "TrainStep":
    """Return a function that takes the model's arguments, trains on them, and gives the loss.

    `loss` maps the model's output to a scalar; by default that is the output, or its `.loss`. With
    `accumulate=n`, every n-th call updates the weights, by the mean of the n gradients.
    `max_grad_norm` clips them by their global norm. `offload` names what lives on the host between
    steps, within `host_budget`: "optimizer", "weights" or both. `options` are those of the backend.
    """
    if not callable(model):
        raise TypeError(f"model must be a module or a function, not a {type(model).__name__}")
    if not isinstance(optimizer, optim.Optimizer):
        raise TypeError(f"optimizer must be a torch.optim one, not a {type(optimizer).__name__}")
    if isinstance(optimizer, optim.LBFGS):
        raise TypeError("LBFGS needs a closure; give it one over torch.compile(backend='lowtide')")
    if loss is not None and not callable(loss):
        raise TypeError(f"loss must be a function of the output, not a {type(loss).__name__}")
    check_steps(accumulate, max_grad_norm)
    check_autocast(autocast)
    if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
        raise TypeError(f"scaler must be a torch.amp.GradScaler, not a {type(scaler).__name__}")
    handover = Handover()
    chosen = Options.parse({"budget": budget, **options})
    modules, kinds, moved = find_modules((model, loss)), parse_offload(offload), None
    if kinds:
        if scaler is not None and scaler.is_enabled():
            raise ValueError("offload cannot wait for a scaler's check; train in bfloat16")
        moved = Offload(kinds, chosen, modules, optimizer, accumulate > 1 or bool(max_grad_norm))
        handover.is_pinned, handover.offloaded_bytes = pinned.is_pinned, moved.division.total
        chosen = replace(chosen, host_budget=chosen.host_budget - moved.division.total)
    forward = _backend.compile_function(make_loss_function(model, loss), chosen, handover)
    step = TrainStep(forward, handover, optimizer, accumulate, max_grad_norm, autocast, scaler)
    step._modules, step._offload, step._rehearses = modules, moved, chosen.budget == "min"
    return step


class TrainStep:
    """What `train_step` returns."""

    def __init__(
        self,
        forward: Callable[..., Any],
        handover: Handover,
        optimizer: optim.Optimizer,
        accumulate: int,
        max_grad_norm: float | None,
        autocast: torch.dtype | None,
        scaler: torch.amp.GradScaler | None,
    ) -> None:
        self._forward, self._handover, self._optimizer = forward, handover, optimizer
        self._accumulate, self._max_grad_norm, self._autocast = accumulate, max_grad_norm, autocast
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self._waiting = 0  # The calls since the last update.
        # What forwards have shown: the weights, by `id`, whose update must wait, or why all must.
        self._read_later: set[int] = set()
        self._why_all_wait: str | None = None
        self._modules: list[torch.nn.Module] = []
        self._offload: Offload | None = None
        self._rehearses = False  # Whether a first backward finds the norm to clip by.
        self.grad_norm: Tensor | None = None
        """With `max_grad_norm`, the norm of the last update's gradients before clipping."""

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        groups = {w: group for group in self._optimizer.param_groups for w in group["params"]}
        if self._offload is None:
            return self._train(groups, args, kwargs)
        self._offload.staging.begin(groups)
        try:
            return self._train(groups, *self._offload.to_device((args, kwargs)))
        finally:
            self._offload.staging.end()

    def _train(self, groups: _Groups, args: Any, kwargs: Any) -> Tensor:
        obstacle = updates.find_obstacle(self._optimizer)
        kept, device = obstacle or self._find_reason_to_keep(list(groups)), _find_device(groups)
        offload = self._offload if self._offload and self._offload.division.gradients else None
        if offload:
            loss = self._differentiate(groups, None, lambda _, w: offload.park(w), args, kwargs)
        elif kept == _CLIPPED:
            buffers = (buffer for module in self._modules for buffer in module.buffers())
            return self._clip(groups, Rehearsal(device, buffers), args, kwargs)
        else:
            loss = self._differentiate(groups, kept, self._update, args, kwargs)
        self._waiting = (self._waiting + 1) % self._accumulate
        if self._waiting == 0:
            if offload:
                offload.unpark()
            self._finish(groups, fuses=obstacle is None)
        return loss

    def _update(self, group: updates.Group, weight: Tensor) -> None:
        if self._offload:
            self._offload.staging.update(group, weight)
        else:
            updates.apply(self._optimizer, group, weight)

    def _clip(self, groups: _Groups, rehearsal: Rehearsal, args: Any, kwargs: Any) -> Tensor:
        """In one backward if all the gradients fit the budget, and otherwise in two."""
        handover = self._handover
        handover.before_write, handover.must_fit = rehearsal.remember, not self._rehearses
        try:
            if not self._rehearses:
                try:
                    loss = self._differentiate(groups, _CLIPPED, self._update, args, kwargs)
                except BudgetError:
                    self._rehearses, handover.must_fit = True, False
                    self._optimizer.zero_grad()
                    rehearsal.undo()
                else:
                    self._finish(groups, fuses=True)
                    return loss
            self._differentiate(groups, None, lambda _, w: rehearsal.measure(w), args, kwargs, True)
        finally:
            handover.before_write, handover.must_fit = None, False
        for weight in groups:
            rehearsal.measure(weight)
        assert self._max_grad_norm is not None
        self.grad_norm = rehearsal.find_norm()
        factor = find_factor(self.grad_norm, self._max_grad_norm)
        rehearsal.undo()

        def scale(weight: Tensor) -> None:
            if weight.grad is not None:
                weight.grad.mul_(factor)

        def update(group: updates.Group, weight: Tensor) -> None:
            scale(weight)
            self._update(group, weight)

        loss = self._differentiate(groups, None, update, args, kwargs)
        for weight in groups:
            scale(weight)
        self._step(groups, fuses=True)
        return loss

    def _differentiate(
        self,
        groups: _Groups,
        kept: str | None,
        take: Callable[[updates.Group, Tensor], None],
        args: Any,
        kwargs: Any,
        is_rehearsal: bool = False,
    ) -> Tensor:
        """Run forward and backward. Unless they are `kept`, `take` each gradient as it arrives."""
        early = [
            weight
            for weight in (() if kept else groups)
            if weight.requires_grad and not _is_small(weight) and id(weight) not in self._read_later
        ]
        handover, device = self._handover, _find_device(groups)
        handover.why_kept = kept or (_READ_LATER if self._read_later else None)
        handover.consumed = frozenset(map(id, early))
        with torch.enable_grad(), contextlib.ExitStack() as stack:
            with self._casting(device):
                loss = self._find_loss(early, args, kwargs)
            for weight in early:
                if id(weight) in handover.consumed:
                    hook = functools.partial(take, groups[weight])
                    stack.callback(weight.register_post_accumulate_grad_hook(hook).remove)
            # Under the caller's autocast, backward would leave no region in full precision.
            stack.enter_context(torch.autocast(device.type, enabled=False))
            share = loss / self._accumulate if self._accumulate > 1 else loss
            if is_rehearsal:
                stack.enter_context(sparing_others(loss, groups))
            (self._scaler.scale(share) if self._scaler else share).backward()
        return loss.detach()

    def _find_loss(self, early: list[Tensor], args: Any, kwargs: Any) -> Tensor:
        """Run forward, and take from the handover those of `early` that backward still needs."""
        if not early:
            return check_loss(self._forward(*args, **kwargs))
        if id(early[0]) in distributed.find_shards():
            # Backward reads gathered copies, and gathers again only for a module that ran again.
            before = distributed.count_forwards()
            loss = check_loss(self._forward(*args, **kwargs))
            if max((distributed.count_forwards() - before).values(), default=0) > 1:
                self._keep_all(_GATHERED_TWICE)
            return loss
        readers = Readers(early, self._keep, self._keep_all)
        with readers.following():
            loss = check_loss(self._forward(*args, **kwargs))
        readers.inspect_eager(loss)
        return loss

    def _keep(self, weight: Tensor) -> None:
        self._read_later.add(id(weight))
        self._handover.consumed -= {id(weight)}
        self._handover.why_kept = self._why_all_wait or _READ_LATER

    def _keep_all(self, reason: str) -> None:
        self._why_all_wait = self._handover.why_kept = reason
        self._handover.consumed = frozenset()

    def _casting(self, device: torch.device) -> contextlib.AbstractContextManager[Any]:
        """Without `autocast`, the caller's own holds."""
        if self._autocast is None:
            return contextlib.nullcontext()
        return torch.autocast(device.type, self._autocast)

    def _find_reason_to_keep(self, weights: list[Tensor]) -> str | None:
        """Clipping comes last, since it is the one reason that a second backward can remove."""
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        shards = distributed.find_shards() if is_distributed else set()
        whole = [weight for weight in weights if id(weight) not in shards]
        storages = [weight.untyped_storage().data_ptr() for weight in whole if weight.numel()]
        clips = self._max_grad_norm is not None
        reasons = {
            f"they are accumulated over {self._accumulate} calls": self._accumulate > 1,
            "the scaler checks them all before any update": self._scaler is not None,
            "other ranks may add to them": is_distributed and bool(whole),
            "two weights share a storage": len(set(storages)) < len(storages),
            self._why_all_wait: self._why_all_wait is not None,
            "some exist before the step": clips
            and any(weight.grad is not None for weight in weights),
            _CLIPPED: clips,
        }
        found = next((reason for reason, holds in reasons.items() if holds), None)
        return f"{_CLIPPED}, and {found}" if clips and found != _CLIPPED else found

    def _finish(self, groups: _Groups, fuses: bool) -> None:
        if self._max_grad_norm is not None:
            if self._scaler:
                self._scaler.unscale_(self._optimizer)
            self.grad_norm = torch.nn.utils.clip_grad_norm_(list(groups), self._max_grad_norm)
        self._step(groups, fuses)

    def _step(self, groups: _Groups, fuses: bool) -> None:
        """The optimizer's own step takes the small weights together, and serves its hooks."""
        optimizer, scaler = self._optimizer, self._scaler
        if scaler:
            scaler.step(optimizer)
            scaler.update()
        else:
            for weight, group in groups.items() if fuses else ():
                if not _is_small(weight):
                    self._update(group, weight)
            if self._offload:
                self._offload.staging.end()
            optimizer.step()
        optimizer.zero_grad()
        torch.clear_autocast_cache()


def _find_device(groups: _Groups) -> torch.device:
    return next(iter(groups)).device


def _is_small(weight: Tensor) -> bool:
    """The update of a bias or a scale costs a launch, and frees next to nothing."""
    return weight.dim() <= 1 and weight.numel() <= _SMALL_ELEMENTS


def make_loss_function(model: Callable[..., Any], loss: Callable[[Any], Tensor] | None) -> Any:
    def train_step(*args: Any, **kwargs: Any) -> Any:
        output = model(*args, **kwargs)
        return getattr(output, "loss", output) if loss is None else loss(output)

    return train_step


def check_loss(loss: object) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise ValueError(f"the loss must be a tensor of one element, not {found}; give `loss=`")
    if not loss.requires_grad:
        raise ValueError("the loss depends on no weight that requires a gradient")
    return loss
