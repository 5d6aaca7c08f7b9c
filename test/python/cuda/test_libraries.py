"""What reaches CUDA's libraries and allocator. conftest.py checks each call of attention."""

import io
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import lowtide
from bench.harness import dry_gpu
from loops import Loops
from lowtide._ops import trials
from lowtide._run.updates import pinned
from lowtide._toolchain import targets
from lowtide._trace.attention_rules import choose_kernel
from support import compiled, leaf, mlp

MIB = 2**20


@pytest.fixture(autouse=True)
def unchecked(target, monkeypatch):
    monkeypatch.delenv("LOWTIDE_CHECK", raising=False)


def measure_later_step(loss):
    loss().backward()
    before = torch.cuda.memory_allocated()
    return dry_gpu.measure(lambda: loss().backward())[0] - before


@pytest.mark.parametrize("kv_heads", [1, 8])
@pytest.mark.parametrize("kernel", ["efficient", "flash", "cudnn"])
def test_attention_in_tiles_keeps_to_its_kernel_and_its_plan(
    kernel, kv_heads, monkeypatch, tmp_path
):
    Loops(monkeypatch, tmp_path).above(2 * MIB)
    x, counts = torch.randn(1, 4097, 64).half(), (8, kv_heads, kv_heads)
    weights = [leaf(64, count * 128, dtype=torch.half) for count in counts]

    def find_loss():
        q, k, v = ((x @ w).unflatten(2, (-1, 128)).transpose(1, 2) for w in weights)
        k, v = (t.expand_as(q) if kernel == "efficient" else t for t in (k, v))
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return y.transpose(1, 2).flatten(2).float().square().mean()

    loss = compiled(find_loss, budget="min")
    with sdpa_kernel(getattr(SDPBackend, f"{kernel.upper()}_ATTENTION")):
        assert measure_later_step(loss) <= lowtide.plans()[-1].peak_bytes
        with torch.autograd.profiler.profile() as profile:
            loss().backward()
    names = [event.name() for event in profile.kineto_results.events()]
    assert names.count(f"aten::_scaled_dot_product_{kernel}_attention_backward") > 1


def test_an_absent_gpu_is_given_the_kernel_that_pytorch_picks():
    major, minor = torch.cuda.get_device_capability()
    dtypes, flags = (torch.half, torch.bfloat16, torch.float), (False, True)
    for dtype, width, kv_heads, is_masked, dropout in itertools.product(
        dtypes, (20, 64, 128, 224, 256, 512), (8, 2), flags, (0.0, 0.1)
    ):
        q, k = (leaf(1, heads, 1024, width, dtype=dtype) for heads in (8, kv_heads))
        mask = q.new_empty(1, 1, 1024, 1024) if is_masked else None
        real = torch._fused_sdp_choice(q, k, k, mask, dropout, not is_masked, enable_gqa=True)
        ours = choose_kernel(10 * major + minor, (q, k, k), mask, not is_masked, dropout)
        assert SDPBackend(real).name.lower().startswith(ours), (dtype, width, kv_heads, is_masked)


def test_the_copies_that_bmm_makes_are_planned():
    z, weight = torch.randn(384, 384, 128), leaf(2, 128, 128)
    loss = compiled(lambda: torch.einsum("ikc,jkc->ijc", *(z @ w for w in weight)).square().mean())
    assert measure_later_step(loss) <= lowtide.plans()[-1].peak_bytes


def test_no_trial_makes_up_pivots(monkeypatch):
    tried, call = [], trials.call
    monkeypatch.setattr(trials, "call", lambda op, args: tried.append(op.name()) or call(op, args))
    x, pivots = leaf(64, 32, 32), torch.ones(64, 32, dtype=torch.int32)
    compiled(lambda: torch.lu_unpack(x, pivots)[2].sum() + x.median())()
    assert "aten::median" in tried and "aten::lu_unpack" not in tried


def test_the_capacity_is_what_the_process_is_allowed():
    torch.cuda.set_per_process_memory_fraction(0.25)
    try:
        compiled(lambda x: x.sin().sum())(leaf(64)).backward()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert 0 < lowtide.plans()[-1].capacity_bytes <= torch.cuda.mem_get_info()[1] / 4


def is_expandable(tensor):
    return next(
        segment["is_expandable"]
        for segment in torch.cuda.memory_snapshot()
        if 0 <= tensor.data_ptr() - segment["address"] < segment["total_size"]
    )


def test_only_a_plans_own_memory_is_in_expandable_segments():
    model, x = mlp(2, 1024), leaf(4096, 1024)
    y = compiled(model)(x)
    assert any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
    y.sum().backward()
    assert not any(map(is_expandable, (y, torch.empty(MIB), torch.empty(64))))


@pytest.mark.parametrize("is_on", [False, True])
def test_the_users_setting_of_the_allocator_holds(is_on):
    torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{is_on}")
    try:
        x = leaf(4096, 1024)
        compiled(lambda: x.sin().sum())().backward()
        assert is_expandable(x.grad) == is_expandable(torch.empty(64 * MIB)) == is_on
    finally:
        for setting in ("expandable_segments:False", ""):
            torch._C._accelerator_setAllocatorSettings(setting)


def test_a_pin_may_be_larger_than_the_driver_takes_at_once(target):
    if target != "dry-cuda":
        pytest.skip("pins 512 GiB")
    host = pinned.Host(targets.for_device(torch.device("cuda", 0), False))
    assert host.link.pin(2**39).nbytes == 2**39


def test_an_offloaded_job_resumes_where_its_state_does_not_fit(target):
    if target != "dry-cuda":
        pytest.skip("changes the size of the device")
    model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(64)))
    optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(64, 1024)
    options = {"offload": ("optimizer", "weights"), "host_budget": "2GiB"}
    step = lowtide.train_step(model, optimizer, loss=torch.sum, **options)
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    with torch.device("cpu"), dry_gpu.capacity(total - free + 400 * MIB):
        step(x)
        torch.save(optimizer.state_dict(), file := io.BytesIO())
        optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        assert all(pinned.is_pinned(optimizer.state[w]["exp_avg"]) for w in model.parameters())
        step(x)
