"""Mixtures of experts on a GPU: what they hold, and which kernels they call."""

import pytest
import torch
from torch import nn

import lowtide
from bench.harness import dry_gpu
from lowtide._verify.models import Mixture, Sinks
from support import compiled

MIB = 2**20


def find_loss(output):
    return output.float().square().mean()


@pytest.mark.parametrize("rank", [0, 4])
def test_a_step_holds_what_was_planned(rank):
    model = Mixture(512, 4096, rank=rank).bfloat16()
    x = torch.randn(2**15, 512, dtype=torch.bfloat16)
    step = compiled(lambda: find_loss(model(x)), budget="min")
    step().backward()
    model.zero_grad()
    before = torch.cuda.memory_allocated()
    peak = dry_gpu.measure(lambda: step().backward())[0] - before
    assert peak <= lowtide.plans()[0].peak_bytes < lowtide.plans()[0].eager_peak_bytes / 3


def test_one_layers_experts_may_be_larger_than_the_device(target):
    if target != "dry-cuda":
        pytest.skip("shrinks the device")
    model = nn.Sequential(*(Mixture(4096, 2**16).bfloat16() for _ in range(2)))
    optimizer = torch.optim.AdamW(model.parameters())
    offload = "optimizer", "weights"
    step = lowtide.train_step(model, optimizer, loss=find_loss, offload=offload, host_budget="1TiB")
    x = torch.randn(256, 4096, dtype=torch.bfloat16)
    with torch.device("cpu"), dry_gpu.capacity(torch.cuda.memory_allocated() + 4000 * MIB):
        step(x), step(x)
    assert lowtide.plans()[-1].peak_bytes < model[0].stacks[0].nbytes


def test_attention_with_sinks_is_fused_and_holds_no_whole_mask(target):
    if target == "dry-cuda":
        dry_gpu.answer_reads(bytes([4]))  # The mask hides later keys, and some earlier ones.
    model, length = Sinks().bfloat16(), 2**18
    x, is_token = torch.randn(1, length, 32).bfloat16(), torch.ones(1, length, dtype=torch.bool)
    step = compiled(model, budget="min")
    assert dry_gpu.find_attention(lambda: step(x, is_token).backward()) <= {"efficient", "cudnn"}
    assert lowtide.plans()[0].peak_bytes < length**2 / 2
    if target == "dry-cuda":
        dry_gpu.answer_reads(bytes([1]))
