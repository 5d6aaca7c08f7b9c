"""The private names of `torch.distributed` that budgets rely on."""

import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.nn.parallel import DistributedDataParallel


def is_active() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def is_in_ddp() -> bool:
    """Whether Dynamo is cutting a model into a graph for each of DDP's buckets."""
    return DistributedDataParallel._get_active_ddp_module() is not None


def as_one_graph() -> contextlib.AbstractContextManager[Any]:
    """Without that cutting. A plan hands over its gradients as it goes, so buckets leave early."""
    return mock.patch.object(DistributedDataParallel, "_active_ddp_module", None)


def around_search_for_unused(
    model: Any, around: Callable[[Callable[[Any], Any], Any], Any]
) -> contextlib.AbstractContextManager[Any]:
    """DDP may follow the history of a model's outputs, and copy them. `around` then calls that."""
    if not isinstance(model, DistributedDataParallel) or not (
        model.find_unused_parameters or model.static_graph
    ):
        return contextlib.nullcontext()
    search = model._post_forward
    return mock.patch.object(model, "_post_forward", lambda outputs: around(search, outputs))


def is_own_hook(hook: Any) -> bool:
    """Whether it is one of `fully_shard`'s, which read no weight that has its gradient."""
    module = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    return module.startswith("torch.distributed.fsdp.")


def _list_groups() -> Iterator[Any]:
    """Each set of weights that `fully_shard` gathers together."""
    registry = sys.modules.get("torch.distributed._composable_state")
    for reference in list(registry._module_state_mapping.values()) if registry else ():
        state = reference()
        groups = getattr(state, "_fsdp_param_groups", None)
        yield from filter(None, groups or [getattr(state, "_fsdp_param_group", None)])


def find_shard_bytes() -> dict[int, int]:
    """By the `id` of each weight that `fully_shard` gathers, what a rank keeps of its gradient."""
    return {
        id(weight._unsharded_param): weight._sharded_param_data.nbytes
        for group in _list_groups()
        for weight in group.fsdp_params
        if hasattr(weight, "_unsharded_param")
    }


def is_gathered(tensor: torch.Tensor) -> bool:
    """Whether `fully_shard` may free its memory at any time."""
    return id(tensor if tensor._base is None else tensor._base) in find_shard_bytes()


def find_shards() -> set[int]:
    """The `id` of each weight as an optimizer has it under `fully_shard`."""
    return {id(weight.sharded_param) for group in _list_groups() for weight in group.fsdp_params}


def holds_wherever_sharded(condition: bool) -> bool:
    """Whether it holds on every rank with which this one shares weights. All of them must ask."""
    meshes = {group.mesh_info.mesh: group.device for group in _list_groups()}
    for mesh, device in meshes.items():
        votes = torch.tensor([int(condition)], device=device)
        for group in mesh.get_all_groups():
            torch.distributed.all_reduce(votes, torch.distributed.ReduceOp.MIN, group)
        condition = bool(votes)
    return condition


def count_forwards() -> Counter[int]:
    """By the `id` of each set of sharded weights, how often it was gathered since a backward."""
    orders = {id(group.comm_ctx): group.comm_ctx for group in _list_groups()}.values()
    return Counter(
        id(group) for each in orders for group in getattr(each, "post_forward_order", ())
    )
