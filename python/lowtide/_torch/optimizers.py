"""An optimizer's step without its hooks, and copies of an optimizer to try things on."""

import copy
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks


def has_step_post_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(vars(optimizer).get("_optimizer_step_post_hooks") or _global_optimizer_post_hooks)


def has_step_pre_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(vars(optimizer).get("_optimizer_step_pre_hooks") or _global_optimizer_pre_hooks)


def step_without_hooks(optimizer: torch.optim.Optimizer) -> None:
    """Hooks for every optimizer's step, such as a profiler's, are not to see this one."""
    step = type(optimizer).step
    (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer)  # type: ignore[attr-defined]


def step_alone(optimizer: torch.optim.Optimizer, weight: Tensor) -> None:
    """Take a step in which no other weight has a gradient."""
    weights = (each for group in optimizer.param_groups for each in group["params"])
    hidden = [(each, each.grad) for each in weights if each is not weight and each.grad is not None]
    try:
        for each, _ in hidden:
            each.grad = None
        step_without_hooks(optimizer)
    finally:
        for each, gradient in hidden:
            each.grad = gradient


def step_on(optimizer: torch.optim.Optimizer, group: dict[str, Any], state: Any) -> None:
    """Take a step as `optimizer` would, if it had only this group and this state."""
    twin = type(optimizer).__new__(type(optimizer))
    vars(twin).update(vars(optimizer), param_groups=[group], state=state)
    step_without_hooks(twin)


def make_twin(
    optimizer: torch.optim.Optimizer, stand_in: Callable[[int, Tensor], Tensor | None]
) -> tuple[torch.optim.Optimizer, dict[Tensor, Tensor]]:
    """A copy whose weights have taken no step, and the weight that each of its own stands for.

    `stand_in` takes the number of a group and a weight, and returns None to leave that out.
    """
    originals: dict[Tensor, Tensor] = {}
    copies: dict[int, Any] = {id(optimizer.state): defaultdict(dict)}
    for number, group in enumerate(optimizer.param_groups):
        copies[id(group["params"])] = []
        for weight in group["params"]:
            own = stand_in(number, weight)
            copies[id(weight)] = torch.empty(0, device="cpu") if own is None else own
            if own is not None:
                originals[own] = weight
                copies[id(group["params"])].append(own)
    twin = copies[id(optimizer)] = type(optimizer).__new__(type(optimizer))
    kept = {k: v for k, v in vars(optimizer).items() if k != "step" and not k.endswith("_hooks")}
    vars(twin).update(copy.deepcopy(kept, copies))
    vars(twin).update({name: {} for name in vars(optimizer) if name.endswith("_hooks")})
    for group in twin.param_groups:
        group.update({name: False for name in ("fused", "capturable") if name in group})
        group.pop("param_names", None)
    shared = {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)}
    twin.state.update(copy.deepcopy(shared, copies))
    for own, weight in originals.items():
        # Most optimizers make their state in the first step, but Adagrad does as it is built.
        if isinstance(optimizer, torch.optim.Adagrad) and optimizer.state.get(weight):
            twin.state[own] = {
                "step": torch.tensor(0.0, device="cpu"),
                "sum": torch.zeros_like(own),
            }
    return twin, originals
