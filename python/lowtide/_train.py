"""`lowtide.train_step`: forward, backward and the update under one plan."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, optim

from lowtide import _backend
from lowtide._options import Options, check_autocast, check_steps, parse_offload
from lowtide._run.updates.early import Settings
from lowtide._run.updates.stepper import Stepper
from lowtide._run.updates.training import Training
from lowtide._trace.fake_copy import find_modules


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
    check_model(model)
    if not isinstance(optimizer, optim.Optimizer):
        raise TypeError(f"optimizer must be a torch.optim one, not a {type(optimizer).__name__}")
    if isinstance(optimizer, optim.LBFGS):
        raise TypeError("LBFGS needs a closure; give it one over torch.compile(backend='lowtide')")
    check_loss_function(loss)
    check_steps(accumulate, max_grad_norm)
    check_autocast(autocast)
    if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
        raise TypeError(f"scaler must be a torch.amp.GradScaler, not a {type(scaler).__name__}")
    chosen, kinds = Options.parse({"budget": budget, **options}), parse_offload(offload)
    scaler = scaler if scaler is not None and scaler.is_enabled() else None
    if kinds and scaler:
        raise ValueError("offload cannot wait for a scaler's check; train in bfloat16")
    settings = Settings(optimizer, chosen, accumulate, max_grad_norm, autocast, scaler)
    return TrainStep(_Recipe(model, loss, kinds, settings))


@dataclass(frozen=True)
class _Recipe:
    model: Callable[..., Any]
    loss: Callable[[Any], Tensor] | None
    offload: frozenset[str]
    settings: Settings

    def build(self) -> Training:
        stepper = Stepper(self.settings, self.offload, find_modules((self.model, self.loss)))
        function = make_loss_function(self.model, self.loss)
        planned = _backend.compile_function(function, stepper.options, stepper.early)
        return Training(lambda *a, **k: check_loss(planned(*a, **k)), stepper, self.settings)

    def check_copy(self) -> None:
        """A function is not copied, so it goes on using the original's weights."""
        used = {w for module in find_modules((self.model, self.loss)) for w in module.parameters()}
        groups = self.settings.optimizer.param_groups
        if any(used.isdisjoint(group["params"]) for group in groups if group["params"]):
            raise TypeError(
                "this copy of a train_step would run the original's weights, since a function "
                "refers to them; give train_step a module, or make a new one for the copy"
            )


class TrainStep:
    """What `train_step` returns. A copy trains copies of the model and the optimizer."""

    def __init__(self, recipe: _Recipe) -> None:
        self._recipe = recipe
        self._training: Training | None = recipe.build()

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if self._training is None:  # As it was copied, its model may not have been whole yet.
            self._recipe.check_copy()
            self._training = self._recipe.build()
        return self._training.run(args, kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {"_recipe": self._recipe, "_training": None}

    @property
    def grad_norm(self) -> Tensor | None:
        """With `max_grad_norm`, the norm of the last update's gradients before clipping."""
        return self._training.grad_norm if self._training else None


def check_model(model: object) -> None:
    if not callable(model):
        raise TypeError(f"model must be a module or a function, not a {type(model).__name__}")


def check_loss_function(loss: object) -> None:
    if loss is not None and not callable(loss):
        raise TypeError(f"loss must be a function of the output, not a {type(loss).__name__}")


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
