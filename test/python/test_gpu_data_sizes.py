"""A GPU's kernels, recordings and copies to the host, at sizes that depend on data."""

import contextlib

import pytest
import torch

import emulator
import lowtide
from lowtide._run.programs import cuda_graphs
from lowtide._torch import tracer
from support import assert_same, compiled, leaf, run_step

pytestmark = pytest.mark.cuda_executor


def assert_agrees_at(function, sizes, counts, **options):
    planned, x, mask = compiled(function, **options), leaf(*sizes), torch.zeros(sizes[0]).bool()
    for count in counts:
        mask.copy_(torch.randperm(len(x)) < count)
        assert_same(run_step(planned, (x, mask), {}), run_step(function, (x, mask), {}))
    assert not tracer.breaks and {plan.unplanned_reason for plan in lowtide.plans()} == {None}


def test_each_family_of_kernels():
    def function(x, mask):
        y = x[mask]
        return y.sum(), y.square().sum(0), y.softmax(1), y.t().contiguous().sin()

    assert_agrees_at(function, (2048, 40), [0, 1, 33, 2048])


def test_a_recording_is_replayed_only_at_its_own_size(target, monkeypatch):
    record, replays = cuda_graphs._record if target == "cuda" else emulator.record, []

    def counting(work):
        replay = record(work)
        return lambda: (replays.append(None), replay())[1]

    def function(x, mask):
        y = x[: mask.nonzero().shape[0]]
        for dim in 0, 1, 0, 1:
            y = y.softmax(dim) + y
        return y.sum()

    monkeypatch.delenv("LOWTIDE_CHECK")
    monkeypatch.setattr(cuda_graphs, "find_recorder", lambda _: counting)
    with contextlib.nullcontext() if target == "cuda" else emulator.caching_allocator():
        assert_agrees_at(function, (8, 4), [5] * 6 + [6, 5] * 4, cuda_graphs=True)
    assert replays


def test_values_wait_on_the_host():
    weight = torch.randn(64, 64) / 8

    def function(x, mask):
        y = x[mask]
        for _ in range(6):
            y = (y @ weight).tanh()
        return y.sum()

    assert_agrees_at(function, (1024, 64), [0, 1, 700], budget="min", host_budget="8MiB")
    assert lowtide.plans()[0].host_bytes
