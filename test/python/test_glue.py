"""Code that only hands tensors on is left to Python, so a new length of list compiles nothing."""

import torch
from torch._dynamo.utils import counters
from torch.testing import assert_close

import lowtide
from support import compiled, leaf

SPLITS = [[3, 4], [2, 5, 3], [4, 2, 2, 6], [5, 3, 2, 2, 3], [2, 2, 3, 2, 4, 2], [2] * 7]


def encode(x, weight):
    return (x @ weight).tanh().square().sum()


def count_traces(function):
    """After each batch. The gradients are compared with eager's."""
    step, weight, counts = compiled(function, None), leaf(8, 8), []
    counters.clear()
    for lengths in SPLITS:
        parts = [leaf(length, 8) for length in lengths]
        got, want = (
            torch.autograd.grad(f(parts, weight), [*parts, weight]) for f in (step, function)
        )
        assert_close(got, want, atol=1e-4, rtol=1e-4)
        counts.append(counters["frames"]["total"])
    return counts


def test_what_it_calls_is_planned_for_every_list():
    counts = count_traces(lambda parts, weight: encode(torch.cat(parts), weight))
    assert counts[3] == counts[-1]
    assert lowtide.plans()[-1].unplanned_reason is None
    assert "aten::mm" in lowtide.plans()[-1]._require_source().text


def test_code_that_computes_stays_compiled():
    count_traces(lambda parts, weight: encode(torch.cat(parts).sin(), weight))
    assert len(lowtide.plans()) == len(SPLITS)
