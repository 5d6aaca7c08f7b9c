"""Causal attention in tiles of queries, and tiles that are cut again."""

import pytest
import torch
import torch.nn.functional as F

import lowtide
from loops import Loops
from support import assert_agrees, assert_same, compiled, leaf, memory_use, run_step


@pytest.fixture
def loops(monkeypatch, tmp_path):
    return Loops(monkeypatch, tmp_path)


def attend(x, key, value, widen, narrow, visible=None):
    """One head of keys, and queries that are far wider than anything else."""
    query = (x @ widen / 3).unflatten(-1, (-1, key.shape[-1])).transpose(1, 2)
    attended = F.scaled_dot_product_attention(
        query, key, value, visible, is_causal=visible is None, enable_gqa=True
    )
    return (attended.transpose(1, 2).flatten(2) @ narrow).square()


def operands(length, dtype=torch.float32):
    sizes = (1, length, 8), (1, 1, length, 8), (1, 1, length, 8), (8, 64), (64, 8)
    return [leaf(*each, dtype=dtype) for each in sizes]


@pytest.mark.parametrize(("length", "dtype"), [(96, "float32"), (101, "float32"), (96, "bfloat16")])
def test_a_causal_tile_reads_only_the_keys_before_it(length, dtype, loops):
    loops.above(1500)
    tolerance = 1e-4 if dtype == "float32" else 4e-2
    assert_agrees(
        attend, *operands(length, getattr(torch, dtype)), tolerance=tolerance, budget="min"
    )
    assert b"flash_attention_for_cpu_backward_piece" in loops.programs


@pytest.mark.parametrize("dynamic", [False, True])
def test_so_does_one_whose_mask_hides_the_later_keys(dynamic, loops, products):
    loops.above(1500)
    planned, at = compiled(attend, dynamic, budget="min"), torch.arange(101)
    padded = (at <= at[:, None]) & (at >= 7)  # The first queries see nothing at all.
    leaky = padded | (at == at[:, None] + 40)
    for visible in leaky, padded:
        assert b"_piece" not in loops.programs
        args = [*operands(101), visible]
        assert_same(run_step(planned, args, {}), run_step(attend, args, {}))
    assert b"_piece" in loops.programs


def test_the_outputs_do_not_depend_on_the_tiles_of_causal_attention(loops):
    loops.above(1500)
    with torch.no_grad():
        compiled(attend, budget="min")(*operands(96, torch.bfloat16))
    assert loops.programs and b"_piece" not in loops.programs


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_masked_tiles_give_the_bits_of_the_whole(dtype, loops, products):
    def attend_alone(x, key, value):
        query = (x * 2).expand(-1, 8, -1, -1).contiguous()
        return F.scaled_dot_product_attention(query, key, value, padded, enable_gqa=True).amax(1)

    at, results = torch.arange(600), []
    padded = (at <= at[:, None]) & (at >= 7)
    given = [torch.randn(1, 1, 600, 8, dtype=dtype) for _ in range(3)]
    for limit in 0, 10_000:
        loops.above(limit)
        results.append(compiled(attend_alone, budget="min")(*given))
    assert b"for_cpu_piece" in loops.programs and torch.equal(*results)


def mix(x, widen, queries, rate):
    """Its keys are as large as its scores, and a loop over samples hides both."""
    keys = (x @ widen).tanh()
    return F.dropout((queries @ keys / 8).sin(), rate).square().mean(-1)


@pytest.mark.parametrize("length", [128, 127])
@pytest.mark.parametrize("rate", [0.0, 0.2])
def test_a_tile_of_one_sample_is_cut_again(length, rate, loops):
    args = [leaf(16, 128, 2), leaf(2, 256), leaf(16, length, 128), rate]
    loops.above(0)
    want = run_step(compiled(mix, budget="min") if rate else mix, args, {})
    loops.above(2000)
    planned = compiled(mix, budget="min")
    assert_same(run_step(planned, args, {}), want)
    peak, _ = memory_use(lambda: planned(*args).sum().backward())
    gradients = sum(arg.nbytes for arg in args[:3])
    plan, scores = lowtide.plans()[-1], length * 256 * 4  # Uncut, a sample holds four times this.
    assert peak <= plan.peak_bytes < gradients + plan.library_bytes + 2 * scores
