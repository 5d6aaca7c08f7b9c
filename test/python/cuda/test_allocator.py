"""What PyTorch's CUDA allocator really holds for a plan."""

import gc
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torchvision.models import resnet18

import lowtide
from bench.harness import dry_gpu
from support import compiled, leaf, mlp


@pytest.fixture(autouse=True)
def unchecked(target, monkeypatch):
    monkeypatch.delenv("LOWTIDE_CHECK", raising=False)


def measure_step(function, *args, weights=()):
    """What later steps allocate and reserve beyond what outlasts them."""

    def steps():
        for _ in range(3):
            function(*args).backward()
            for tensor in (*args, *weights):
                tensor.grad = None

    steps()
    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    return [most - held for most, held in zip(dry_gpu.measure(steps), before, strict=True)]


def attend(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).sum()


def heads(*counts):
    return [leaf(1, count, 4000, 64, dtype=torch.bfloat16) for count in counts]


CALLS = {
    "embedding": lambda: (
        lambda w, ids: F.embedding(ids, w).sin().sum(),
        leaf(5000, 512),
        torch.randint(5000, (8, 2048)),
    ),
    "sort": lambda: (lambda x: x.sort().values.sin().sum(), leaf(2**22)),
    "sort of rows": lambda: (lambda x: x.sort().values.sin().sum(), leaf(256, 8192)),
    "sort of few rows": lambda: (lambda x: x.sort().values.sin().sum(), leaf(16, 2**17)),
    "sort of columns": lambda: (lambda x: x.sort(0).values.sin().sum(), leaf(8192, 256)),
    "attention": lambda: (attend, *heads(8, 8, 8)),
    "grouped attention": lambda: (attend, *heads(8, 2, 2)),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_workspace_is_planned_whether_or_not_the_gpu_is_there(name):
    function, *args = CALLS[name]()
    allocated, _ = measure_step(compiled(function, budget="min"), *args)
    for plan in (lowtide.plans()[-1], lowtide.plan(function, args, budget="min")):
        assert allocated <= plan.peak_bytes - plan.library_bytes + 2**16 <= 1.3 * allocated


def test_a_workspace_that_no_table_knows_is_learned():
    x = leaf(2**22)
    allocated, _ = measure_step(compiled(lambda x: x.median() + x.kthvalue(5)[0], budget="min"), x)
    assert 2 * x.nbytes < allocated <= lowtide.plans()[-1].peak_bytes + 2**16


def test_deterministic_attention_is_planned_with_its_accumulators():
    args = heads(8, 8, 8)
    usual, _ = measure_step(attend, *args)
    torch.use_deterministic_algorithms(True)
    try:
        allocated, _ = measure_step(compiled(attend), *args)
        plans = lowtide.plans()[-1], lowtide.plan(attend, args)
    finally:
        torch.use_deterministic_algorithms(False)
    assert 2 * usual < allocated <= min(plan.peak_bytes - plan.library_bytes for plan in plans)


def lean_resnet():
    model = resnet18()
    function = compiled(lambda x: model(x).sum(), budget="lean")
    return partial(measure_step, function, leaf(128, 3, 224, 224), weights=[*model.parameters()])


def lean_mlp():
    model = mlp(6, 1024)
    function = compiled(lambda x: model(x).sum(), budget="lean")
    return partial(measure_step, function, leaf(32768, 1024), weights=[*model.parameters()])


leaves_holes = pytest.mark.xfail(
    reason="under PyTorch 2.16, the results of convolutions leave holes; see docs/limits.md",
    raises=AssertionError,
)


@pytest.mark.parametrize("make", [lean_mlp, pytest.param(lean_resnet, marks=leaves_holes)])
def test_static_sizes_reserve_little_more_than_they_allocate(make):
    allocated, reserved = make()()
    assert reserved <= 1.1 * allocated


def test_a_full_device_takes_the_holes_back(target):
    if target != "dry-cuda":
        pytest.skip("changes the size of the device")
    measure = lean_resnet()
    allocated, _ = measure()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    with dry_gpu.capacity(total - free + int(1.1 * allocated)):
        assert measure()[0] == allocated


def test_cuda_graphs_stay_within_the_plan():
    model, x = mlp(12, 1024), leaf(4096, 1024)
    function = compiled(lambda x: model(x).sum(), cuda_graphs=True, budget="lean")
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()

    def steps():
        for _ in range(12):
            function(x).backward()
            model.zero_grad()
            x.grad = None

    _, reserved = dry_gpu.measure(steps)
    pools = {tuple(segment["segment_pool_id"]) for segment in torch.cuda.memory_snapshot()}
    assert len(pools) <= 2 and reserved - before <= 1.1 * lowtide.plans()[-1].peak_bytes
