"""Any loss and any mask streams, however it is written."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import lowtide
from bench.harness.losses import LOSSES, make_batch
from loops import Loops
from support import assert_agrees, compiled, leaf

pytestmark = pytest.mark.filterwarnings("error:.*a fault of Lowtide")


@pytest.fixture
def loops(monkeypatch, tmp_path):
    return Loops(monkeypatch, tmp_path)


def planned_bytes():
    return lowtide.plans()[-1].peak_bytes - lowtide.plans()[-1].library_bytes


def assert_same_step(got, want, tensors):
    got, want = (result if isinstance(result, tuple) else (result,) for result in (got, want))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)
    for ours, eager in zip(*(torch.autograd.grad(r[0], tensors) for r in (got, want)), strict=True):
        torch.testing.assert_close(ours, eager, rtol=0, atol=1e-4 * eager.abs().max().item())


@pytest.mark.parametrize(("size", "is_symbolic"), [(1, False), (4, True)])
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_never_holds_its_logits(name, size, is_symbolic, loops):
    loops.above(4000)
    batch, elements = make_batch(name, size, 512, 4, 500, is_symbolic)
    got, want = compiled(LOSSES[name], budget="min")(batch), LOSSES[name](batch)
    assert_same_step(got, want, [batch.hidden, batch.weight])
    assert planned_bytes() < 4 * elements / 2


SLICES = {
    "the end": lambda z: z[:, 3:],
    "the middle": lambda z: z[1:, 2:-5],
    "of a slice": lambda z: z[:, :-1][:, 1:] * 2,
    "two halves": lambda z: z[:2] - z[2:].tanh(),
    "neighbours": lambda z: z[:, 1:] + z[:, :-1],
    "joined to others": lambda z: torch.cat([z, z.atan()]),
    "joined along the rows": lambda z: torch.cat([z[:, :1].cos(), z[:, :-1]], 1),
    "with rows that are not finite": lambda z: (
        (z * torch.arange(32)[:, None])[:, 1:].square().log()
    ),
}


@pytest.mark.parametrize("name", SLICES)
def test_rows_outside_a_slice_reach_nothing(name, loops):
    def function(x, w):
        return SLICES[name](x @ w).logsumexp(-1).square().sum(-1)

    loops.above(2000)
    assert_agrees(function, leaf(4, 32, 8), leaf(8, 200))
    assert loops.count >= 1


@pytest.mark.parametrize("reduce", [torch.amax, torch.amin, torch.logsumexp])
def test_a_reduction_across_the_tiles_gets_a_second_pass(reduce, loops):
    def function(a, b):
        scores = a @ b.T
        return (scores - reduce(scores, 0)).tanh().sum() + reduce(scores, 1).square().sum()

    loops.above(2000)
    assert_agrees(function, leaf(300, 4), leaf(300, 4), budget="min")
    assert planned_bytes() < 300 * 300 * 4 / 2


def masked_layers(x, w, documents):
    positions = torch.arange(x.shape[1])
    mask = (positions <= positions[:, None]) & (
        documents[:, None, :, None] == documents[:, None, None]
    )
    for _ in range(10):
        q, k, v = (x @ w).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2) / 4
    return x.square().mean()


@pytest.mark.parametrize(("batch", "length"), [(1, 2048), (2, 2047)])
def test_a_mask_that_every_layer_reads_is_never_whole(batch, length):
    documents = (torch.arange(length) // 300).repeat(batch, 1)
    args = leaf(batch, length, 8), (torch.randn(8, 24) / 4).requires_grad_(), documents
    assert_agrees(masked_layers, *args, budget="min")
    assert planned_bytes() < batch * length**2


def test_heads_that_share_their_keys_are_cut_together(loops):
    def function(q, k, v):
        found = F.scaled_dot_product_attention(q.sin(), k, v, is_causal=True, enable_gqa=True)
        return found.square().sum((2, 3))

    loops.above(1000)
    assert_agrees(function, leaf(1, 12, 64, 8), leaf(1, 4, 64, 8), leaf(1, 4, 64, 8))
    assert loops.count >= 1


def test_a_weight_is_unpacked_next_to_its_use():
    table, x, scale = torch.linspace(-0.1, 0.1, 16), leaf(8, 512), leaf(512)
    packed = [torch.nn.Parameter(torch.randint(16, (512, 512)).byte(), False) for _ in range(12)]

    def function(x, scale):
        for codes in packed:
            x = F.linear(x * scale, table[codes.long()]).tanh()
        return x.sum()

    assert_agrees(function, x, scale, budget="min", tolerance=1e-3)
    assert planned_bytes() < 4 * 512 * 512 * 4


def test_sizes_that_were_made_equal_may_differ_later():
    def function(x, index):
        return x.gather(1, index).sum()

    planned, x = compiled(function), leaf(9, 5)
    for rows in (9, 6):
        index = torch.randint(5, (rows, 1))
        for tensor in (x, index):
            torch._dynamo.mark_dynamic(tensor, 0)
        assert_same_step(planned(x, index), function(x, index), [x])


def test_the_explanation_names_what_keeps_a_value_whole():
    def function(x, w):
        return (x @ w).flatten().cumsum(0).sin().sum()

    plan = lowtide.plan(function, [leaf(2048, 8), leaf(8, 2048)], budget="min", device="cpu")
    advice = " ".join(plan.explain().split())
    assert "whole: aten::cumsum" in advice and "cannot run in tiles" in advice
    assert f"test_losses_stream.py:{function.__code__.co_firstlineno + 1}" in advice


def test_a_sample_of_the_claimed_loops_holds(target):
    if target != "host":
        pytest.skip("runs no plan")
    entries = ["sort", "renorm", "nn.functional.scaled_dot_product_attention", "--pick", "30"]
    words = [sys.executable, "-m", "bench.agreement.loops", *entries]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0 and " 0 loops" not in done.stdout, done.stdout + done.stderr
