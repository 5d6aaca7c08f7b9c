"""What only PyTorch's own CUDA code can check of the kernels and the calls around them."""

import pytest
import torch
import torch.nn.functional as F

import lowtide
from bench.harness import dry_gpu
from loops import Loops
from support import compiled, leaf


class Masked(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, noise):
        mask = noise > 0.5
        ctx.save_for_backward(mask)
        return x * mask.to(x.device)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].to(grad.device), None


def test_a_saved_mask_may_be_a_cpu_tensor(target):
    x, noise = leaf(256, 256), torch.rand(256, 256, device="cpu")
    compiled(lambda x, noise: Masked.apply(x, noise).sum())(x, noise).backward()
    assert lowtide.plans()[-1].unplanned_reason is None and x.grad.is_cuda
    if target == "cuda":
        assert torch.equal(x.grad.cpu(), (noise > 0.5).float())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_cublas_adds_each_tile_to_the_gradient_in_fp32(dtype, monkeypatch, tmp_path):
    loops = Loops(monkeypatch, tmp_path)
    loops.above(2**20)
    x, weight, labels = leaf(2048, 64, dtype=dtype), leaf(4096, 64, dtype=dtype), torch.zeros(2048)
    head = compiled(lambda: F.cross_entropy(F.linear(x, weight).float(), labels.long()))
    head().backward()
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
    ) as profile:
        head().backward()
    sums = [event.input_shapes[0] for event in profile.events() if event.name == "aten::addmm"]
    assert loops.count >= 1 and len(sums) > 1
    assert all(sorted(sizes) == [64, 4096] for sizes in sums)


def test_the_dry_gpu_counts_launches(target):
    if target == "cuda":
        pytest.skip("only the dry GPU counts")
    x = torch.randn(256, 256)

    def function():
        return (x @ x).relu().neg().exp()

    planned = compiled(function)
    planned()
    assert (dry_gpu.count_launches(function), dry_gpu.count_launches(planned)) == (4, 2)
