"""Loads a checkpoint into an optimizer whose state lives on the host.

`load_state_dict` puts each weight's state on that weight's device, where all of it may not fit. So
while it runs, the optimizer is shown stand-ins for its weights that are on the CPU.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, optim

from lowtide._run.updates import pinned
from lowtide._torch import tree_map


def keep_on_host(optimizer: optim.Optimizer, host: pinned.Host) -> None:
    """From now on, its `load_state_dict` takes no memory on the device for what can be pinned."""
    owner, load = weakref.ref(optimizer), type(optimizer).load_state_dict

    @functools.wraps(load)
    def load_state_dict(state_dict: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        own = owner()
        assert own is not None
        lists = [group["params"] for group in own.param_groups]
        weights = {_stand_in(w): w for each in lists for w in each if pinned.can_move(w)}
        _rename(lists, {weight: stand_in for stand_in, weight in weights.items()})
        try:
            load(own, tree_map(_unpin, state_dict), *args, **kwargs)
        finally:
            _rename([*lists, *(group["params"] for group in own.param_groups)], weights)
            entries = [(weights.get(key, key), state) for key, state in own.state.items()]
            own.state.clear()
            own.state.update(entries)
        for group in own.param_groups:
            for weight in filter(pinned.can_move, group["params"]):
                _place(own.state.get(weight, {}), group, host)

    vars(optimizer)["load_state_dict"] = load_state_dict


def bring_back(optimizer: optim.Optimizer, host: pinned.Host) -> None:
    """Undo `keep_on_host`, and put the state on the device."""
    vars(optimizer).pop("load_state_dict", None)
    for state in filter(lambda each: isinstance(each, dict), optimizer.state.values()):
        state.update({name: host.move_back(x) for name, x in state.items() if pinned.can_move(x)})


def _stand_in(weight: Tensor) -> Tensor:
    return torch.empty((), dtype=weight.dtype, device="cpu").expand(weight.shape)


def _rename(lists: list[list[Tensor]], names: dict[Tensor, Tensor]) -> None:
    for weights in lists:
        weights[:] = [names.get(weight, weight) for weight in weights]


def _unpin(value: Any) -> Any:
    """An optimizer may copy what it loads, and a copy of a pinned tensor is on the device."""
    return value.cpu() if pinned.can_move(value) and pinned.is_pinned(value) else value


@torch.no_grad()
def _place(state: dict[str, Any], group: dict[str, Any], host: pinned.Host) -> None:
    """PyTorch's optimizers count their steps on the CPU, unless they are fused or capturable."""
    counts_on_device = group.get("fused") or group.get("capturable")
    for name, value in state.items():
        if isinstance(value, Tensor) and (name != "step" or counts_on_device):
            state[name] = host.move(value)
