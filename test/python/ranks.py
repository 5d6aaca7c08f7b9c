"""What each rank runs under torchrun, for test_distributed.py. It writes its findings as JSON."""

import copy
import json
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import lowtide
from lowtide._optimizers import updates
from lowtide._torch import autograd
from support import assert_same, compiled, memory_use, mlp

TIGHT = "2.5MiB"  # A step fits only if it keeps no gradients.


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = mlp(1, 128)

    def forward(self, x):
        return x + self.inner(x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.ModuleList(Block() for _ in range(4)), nn.Linear(128, 16)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x).square().mean()


def ddp(model, options):
    wrapped = DistributedDataParallel(model, bucket_cap_mb=1)
    return compiled(wrapped, **options) if options else wrapped


def fsdp(reshards, by_block):
    def wrap(model, options):
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for block in model.blocks:
            if options and by_block:
                block.compile(backend="lowtide", options=options)
            fully_shard(block, mesh=mesh, reshard_after_forward=reshards)
        fully_shard(model, mesh=mesh, reshard_after_forward=reshards)
        return compiled(model, **options) if options and not by_block else model

    return wrap


def list_transfers(action):
    """In order: "run" where Lowtide runs, and "send" where gradients are reduced."""
    with torch.autograd.profiler.profile() as profile:
        action()
    kinds = {
        "lowtide::run": "run",
        "c10d::allreduce_": "send",
        "c10d::_reduce_scatter_base_": "send",
    }
    return [kinds[event.name] for event in profile.function_events if event.name in kinds]


def train(wrap, options):
    torch.compiler.reset()
    torch.manual_seed(0)
    model = Model()
    function, optimizer = wrap(model, options), torch.optim.SGD(model.parameters(), lr=0.05)
    torch.manual_seed(dist.get_rank())
    peaks = []
    for x in torch.randn(3, 2048, 128):
        optimizer.step()
        optimizer.zero_grad()
        peaks.append(memory_use(lambda x=x: function(x).backward())[0])
    return list_local(model, "grad"), peaks, list_transfers(function(x).backward)


def compare(wrap, budget):
    want, eager, _ = train(wrap, None)
    got, peaks, order = train(wrap, {"budget": budget})
    assert_same(got, want)
    return {"eager": eager, "peaks": peaks, "order": order}


def run_collectives(budget):
    def function(model, x):
        group = dist.group.WORLD
        total = collectives.all_reduce(model[0](x).detach(), "sum", group)
        rows = collectives.all_gather_tensor_autograd(model[1](x), 0, group)
        mixed = model[2](rows.tanh()).square()
        return (collectives.reduce_scatter_tensor_autograd(mixed, "sum", 0, group) * total).sum()

    def step(function, model):
        with torch.autograd.profiler.profile() as profile:
            function(model, x).backward()
        names = [e.name for e in profile.function_events if e.name.startswith("c10d::")]
        return {f"parameter {i}": w.grad for i, w in enumerate(model.parameters())}, names

    torch.compiler.reset()
    torch.manual_seed(0)
    model = mlp(3, 64)
    twin, x = copy.deepcopy(model), torch.randn(2, 1024, 64)[dist.get_rank()]
    want, eager = step(function, model)
    got, order = step(compiled(function, budget=budget), twin)
    assert_same(got, want)
    return {"eager": eager, "order": order}


def run_with_own_plans(wrap):
    """Each rank has its own budget and length. What it communicates in each step, in order."""

    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.ModuleList(mlp(1, width) for width in (256, 320, 384))
            self.head = nn.Linear(256, 4096)

        def forward(self, x):
            a, b, c = (part(x[:, : part[0][1].in_features]) for part in self.parts)
            if wrap is with_buckets:
                c = collectives.all_gather_tensor_autograd(c.mean(0), 0, dist.group.WORLD)
            return self.head(a).logsumexp(-1).mean() + b.square().mean() + c.square().mean()

    def train(budget):
        torch.compiler.reset()
        torch.manual_seed(0)
        model, order = Branches(), []
        if budget:
            model.compile(backend="lowtide", options={"budget": budget})
        function = wrap(model)
        for step in range(3):
            model.zero_grad()
            x = torch.randn(1024 if rank else 8 + step, 384)
            order.append(list_collectives(lambda x=x: function(x).backward()))
        return list_local(model, "grad"), order

    rank = dist.get_rank()
    with torch._dynamo.config.patch(optimize_ddp=False):
        (want, _), (got, order) = train(None), train("min" if rank else "1GiB")
    assert_same(got, want)
    return order


def with_buckets(model):
    return DistributedDataParallel(model, bucket_cap_mb=1)


def with_hooks(model):
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(lambda weight: dist.all_reduce(weight.grad))
    return model


def list_collectives(action):
    with torch.autograd.profiler.profile() as profile:
        action()
    events = sorted(profile.function_events, key=lambda event: event.time_range.start)
    return [event.name for event in events if event.name.startswith("c10d::")]


def run_tensor_parallel():
    def train(options):
        torch.compiler.reset()
        torch.manual_seed(0)
        model, x = Model(), torch.randn(4096, 128)
        styles = {"inner.0.1": ColwiseParallel(), "inner.0.4": RowwiseParallel()}
        for block in model.blocks:
            parallelize_module(block, init_device_mesh("cpu", (2,)), styles)
        function = compiled(model, **options) if options else model
        function(x).backward()
        model.zero_grad()
        return memory_use(lambda: function(x).backward())[0], list_local(model, "grad")

    (eager, want), (peak, got) = train(None), train({"budget": "lean"})
    assert_same(got, want)
    return {"eager": eager, "peak": peak}


def list_local(model, attribute):
    tensors = (getattr(weight, attribute) for weight in model.parameters())
    local = (getattr(tensor, "to_local", tensor.clone)().clone() for tensor in tensors)
    return {f"parameter {index}": tensor for index, tensor in enumerate(local)}


def run_train_step(repeats, clip=None, budget="auto"):
    """How many weights were updated during backward."""

    def make():
        torch.manual_seed(0)
        model = Model()
        fsdp(reshards=True, by_block=False)(model, None)
        model.blocks.extend([model.blocks[1]] * repeats)
        return model, torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-4)

    def apply(*args, original=updates.apply):
        early.append(autograd.is_in_backward())
        original(*args)

    torch.compiler.reset()
    (model, optimizer), (twin, other), early = make(), make(), []
    step = lowtide.train_step(twin, other, max_grad_norm=clip, budget=budget)
    torch.manual_seed(dist.get_rank())
    for x in torch.randn(2, 256, 128):
        model(x).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad()
        early.clear()
        with mock.patch.object(updates, "apply", apply):
            step(x)
    assert_same(list_local(twin, "data"), list_local(model, "data"), 1e-3)
    return sum(early)


if __name__ == "__main__":
    warnings.simplefilter("error", lowtide.UnplannedWarning)
    dist.init_process_group("gloo")
    found = {
        "collectives": run_collectives("min"),
        "own plans": [run_with_own_plans(with_buckets), run_with_own_plans(with_hooks)],
        "tensor parallel": run_tensor_parallel(),
        "early": [run_train_step(0), run_train_step(0, 0.01, "min"), run_train_step(1)],
        "one is short": run_train_step(0, 0.01, ["1GiB", TIGHT][dist.get_rank()]),
        "ddp": compare(ddp, "auto"),
        "ddp within a size": compare(ddp, "20MiB"),
        "fsdp": compare(fsdp(reshards=True, by_block=False), "auto"),
        "fsdp without resharding": compare(fsdp(reshards=False, by_block=False), "auto"),
        "fsdp by block": compare(fsdp(reshards=True, by_block=True), "lean"),
    }
    Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(found))
    dist.destroy_process_group()
