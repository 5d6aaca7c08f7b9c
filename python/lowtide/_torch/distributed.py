"""The private names of `torch.distributed` that budgets rely on."""

import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel


def is_active() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def is_in_ddp() -> bool:
    """Whether Dynamo is cutting a model into a graph for each of DDP's buckets."""
    return DistributedDataParallel._get_active_ddp_module() is not None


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


def find_shards() -> set[int]:
    """The `id` of each weight as an optimizer has it under `fully_shard`."""
    return {id(weight.sharded_param) for group in _list_groups() for weight in group.fsdp_params}


def count_forwards() -> Counter[int]:
    """By the `id` of each set of sharded weights, how often it was gathered since a backward."""
    orders = {id(group.comm_ctx): group.comm_ctx for group in _list_groups()}.values()
    return Counter(
        id(group) for each in orders for group in getattr(each, "post_forward_order", ())
    )
