"""A function that loops over a symbolic size becomes one call, so that compiles stop."""

import functools
import random

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import lowtide
from lowtide._torch import tracer
from support import compiled, leaf, memory_use

SCALE, LOG = 0.5, []


@pytest.fixture(autouse=True)
def without_default_device(target):
    if target in ("cuda", "dry-cuda"):
        pytest.skip("a default device is a mode, under which no function becomes one call")
    counters.clear()
    LOG.clear()


def scan(x, weight, chunk=16):
    length = x.shape[0]
    chunks = F.pad(x, (0, 0, 0, -length % chunk)).view(-1, chunk, x.shape[1])
    out, state = torch.zeros_like(chunks), x.new_zeros(x.shape[1])
    for i in range(len(chunks)):
        out[i] = (chunks[i] @ weight + state).tanh()
        state = state * SCALE + chunks[i].sum(0)
    return out.flatten(0, 1)[:length], state


def vary(x):
    torch._dynamo.maybe_mark_dynamic(x, 0)
    return x


def assert_follows(function, step, lengths):
    weight = leaf(8, 8)
    for length in lengths:
        x = vary(leaf(length, 8))
        got, want = step(x, weight), function(x, weight)
        assert_close(got, want, atol=1e-4, rtol=1e-4)
        got, want = (torch.autograd.grad(each, (x, weight)) for each in (got, want))
        assert_close(got, want, atol=1e-4, rtol=1e-4)


def trace_only(function):
    """The function with no plan, and a list of whether each of its graphs has such a call."""
    found = []

    @tracer.adjusted
    def backend(module, _):
        found.append("run_recorded" in module.code)
        return module.forward

    lowtide.plans(), compiled(function)  # Loads the backend's adjustments.
    return torch.compile(function, backend=backend), found


def test_a_loop_over_chunks_is_planned_twice():
    def loss(x, weight):
        out, state = checkpoint(lambda x: scan(x.sin(), weight), x, use_reentrant=False)
        return out.square().sum() + state.sum()

    assert_follows(loss, compiled(loss), [20, 100, 3, 64, 128, 77])
    assert [plan.unplanned_reason for plan in lowtide.plans()] == [None, None]
    assert counters["frames"]["total"] == 2


def test_the_call_keeps_its_casts_its_globals_and_its_budget(monkeypatch):
    def run(x, weight):
        with torch.autocast("cpu"):
            return scan(x, weight, 512)[0].square().sum()

    step, weight = compiled(run), leaf(64, 64)
    for length in 600, 1100:
        step(vary(leaf(length, 64)), weight).backward()
    x = vary(leaf(2048, 64))
    (want,), loss = torch.autograd.grad(run(x, weight), x), step(x, weight)
    with monkeypatch.context() as patch:
        patch.setitem(globals(), "SCALE", 2.0)
        assert_close(torch.autograd.grad(loss, x)[0], want)
    monkeypatch.delenv("LOWTIDE_CHECK")
    peak, _ = memory_use(lambda: torch.autograd.grad(step(x, weight), (x, weight)))
    assert len(lowtide.plans()) == 2
    assert 0.8 < peak / lowtide.plans()[1].peak_bytes < 1.02


def test_a_result_that_the_loss_does_not_use_sends_no_gradient():
    step = compiled(lambda x, weight: [each * 2 for each in scan(x, weight)])
    for length in 20, 40:
        x, weight = vary(leaf(length, 8)), leaf(8, 8)
        step(x, weight)[1].sum().backward()
        assert weight.grad is None
        assert_close(x.grad, torch.autograd.grad(2 * scan(x, weight)[1].sum(), x)[0])


@pytest.mark.runs_no_graph
def test_one_count_stays_traced():
    step, found = trace_only(lambda x, weight: scan(x, weight)[0])
    for is_training in True, False:
        with torch.set_grad_enabled(is_training):
            step(vary(leaf(20, 8)), leaf(8, 8))
    assert found == [False, False]


@pytest.mark.runs_no_graph
def test_a_size_that_only_seemed_constant_is_found():
    def stack(x):
        return torch.stack([x[i] * 2 for i in range(len(x))])

    def loss(x, weight):
        y = stack(x)
        return (y @ weight).sum() / len(y)

    step, found = trace_only(loss)
    assert_follows(loss, step, [3, 8, 5, 2])
    assert found == [False, True]


@pytest.mark.runs_no_graph
def test_a_changed_global_is_seen(monkeypatch):
    def loss(x, weight):
        return scan(x, weight)[0].sum()

    step, found = trace_only(loss)
    assert_follows(loss, step, [20, 40])
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    assert_follows(loss, step, [40])
    assert found[:2] == [False, True]


LATE = {
    "in a branch of one line": lambda h, i: h * SCALE if i >= 4 else h,
    "in a list": lambda h, i: h * FACTORS[i],
    "in a dict": lambda h, i: h * BY_STEP.get(i, 1),
}
FACTORS, BY_STEP = [1] * 8, {}


@pytest.mark.runs_no_graph
@pytest.mark.parametrize("name", LATE)
def test_a_change_is_seen_in_what_only_a_longer_loop_reads(name, monkeypatch):
    act = LATE[name]

    def loop(x):
        return torch.stack([act(x[i], i) for i in range(len(x))])

    def loss(x, weight):
        return (loop(x) @ weight).sum()

    monkeypatch.setitem(globals(), "FACTORS", [1] * 8)
    step, _ = trace_only(loss)
    assert_follows(loss, step, [2, 3, 4, 6])
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    monkeypatch.setitem(BY_STEP, 5, 3)
    FACTORS[5] = 3
    assert_follows(loss, step, [6])


@functools.cache
def cached_ones():
    return torch.ones(8)


def log_when_long(x, i):
    if i == 4:
        LOG.append(i)
    return x


def stop_gradient(x, i):
    with torch.no_grad():
        y = x.sin()
    return x * y


IMPURE = {
    "draws": lambda x, i: F.dropout(x),
    "draws in Python": lambda x, i: x * random.random(),
    "changes its argument": lambda x, i: x.mul_(2),
    "logs": lambda x, i: LOG.append(i) or x,
    "logs at one size": log_when_long,
    "stops a gradient": stop_gradient,
    "fills a cache": lambda x, i: x * cached_ones(),
    "reads what the frame has changed": lambda x, i: x * len(LOG),
    "gives a size of its own": lambda x, i: x.repeat(i + 1),
}


@pytest.mark.runs_no_graph
@pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")
@pytest.mark.parametrize("name", IMPURE)
def test_no_function_becomes_one_call_that(name):
    act = IMPURE[name]

    def loop(x):
        return torch.cat([act(x[i], i) for i in range(len(x))])

    def run(x):
        LOG.append(0)
        return loop(y := x * 1), y

    def observe(function, length):
        torch.manual_seed(0), random.seed(0), LOG.clear()
        x = vary(leaf(length, 8))
        result, y = function(x)
        return result, y, torch.autograd.grad(result.sum(), x), torch.tensor(LOG)

    step, found = trace_only(run)
    for length in 2, 3, 5:
        assert_close(observe(step, length), observe(run, length))
    assert len(found) >= 3  # PyTorch 2.11 ends a graph at a draw in Python.
    assert not found[-1]
