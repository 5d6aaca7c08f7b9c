"""Kernels that Lowtide did not write pass through a plan."""

import torch
import triton
import triton.language as tl
from torch.nn.attention.flex_attention import flex_attention

import lowtide
from support import compiled


@triton.jit
def double(source, target, count, block: tl.constexpr):
    at = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(target + at, 2 * tl.load(source + at, at < count), at < count)


def test_they_are_planned_for_a_gpu():
    def function(x, weight):
        doubled = torch.empty_like(x)
        double[(x.numel() // 256,)](x, doubled, x.numel(), 256)
        heads = doubled @ weight
        return flex_attention(heads, heads, heads, lambda score, b, h, q, k: score + q - k).sum()

    x = torch.randn(1, 2, 2048, 16, dtype=torch.half)
    weight = torch.randn(16, 16, dtype=torch.half, requires_grad=True)
    scores = 2 * 2048 * 2048 * 2
    predicted = lowtide.plan(function, [x, weight])
    compiled(function)(x, weight).backward()
    [plan] = lowtide.plans()
    assert plan.planned_share == 1 and weight.grad is not None
    for each in predicted, plan:
        assert each.peak_bytes - each.library_bytes < scores / 4
