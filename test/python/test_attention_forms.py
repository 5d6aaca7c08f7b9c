"""Lowtide's own operators for a GPU's attention, with values, on kernels that run on the host."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import attention_kernels
from attention_kernels import KERNELS
from loops import Loops
from lowtide._ops import forms
from support import assert_same, compiled, leaf, run_step

aten, ours = torch.ops.aten, torch.ops.lowtide


@pytest.fixture
def calls():
    with attention_kernels.on_the_host() as found:
        yield found


def make_operands(batch, heads, groups, length, is_by_token=True):
    shapes = [(batch, n, length, 8) for n in (heads, groups, groups)]
    lay = attention_kernels.by_token if is_by_token else torch.clone
    return [lay(torch.randn(shape)) for shape in shapes]


def make_mask(batch, length):
    """Causal, with padding on the right."""
    hidden = torch.full((batch, 1, length, length), -math.inf).triu(1)
    return hidden.masked_fill(torch.arange(length) >= max(length - 3, 1), -math.inf)


def run_in_pieces(kernel, operands, mask, tangent, tile):
    query, key, value = operands
    settings, forwards, backwards = (mask is None, None, False), [], []
    for first in range(0, query.shape[2], tile):
        own, its_tangent, rows = (
            t if t is None else t[:, :, first : first + tile] for t in (query, tangent, mask)
        )
        given = own, key, value, rows
        saved = getattr(ours, f"{kernel}_attention_piece")(*given, *settings, first)
        backward = getattr(ours, f"{kernel}_attention_backward_piece")
        forwards.append(saved[0])
        backwards.append(backward(its_tangent, *given, *saved, *settings, first))
    of_query, *of_keys = zip(*backwards, strict=True)
    return [torch.cat(forwards, 2), torch.cat(of_query, 2), *map(sum, of_keys)]


FORMS = [
    (k, is_masked)
    for k in KERNELS
    for is_masked in (False, True)
    if (k, is_masked) != ("flash", True)
]


@pytest.mark.parametrize(("kernel", "is_masked"), FORMS)
@pytest.mark.parametrize(("length", "tile"), [(89, 4), (40, 8), (5, 1), (2, 1), (7, 5)])
@pytest.mark.parametrize(
    ("batch", "groups", "is_by_token"), [(1, 4, True), (2, 2, True), (2, 1, False)]
)
def test_pieces_give_the_whole(kernel, is_masked, length, tile, batch, groups, is_by_token, calls):
    operands = make_operands(batch, 4, groups, length, is_by_token)
    mask, tangent = (
        make_mask(batch, length) if is_masked else None,
        torch.randn(batch, 4, length, 8),
    )
    leaves = [tensor.clone().requires_grad_() for tensor in operands]
    whole = F.scaled_dot_product_attention(*leaves, mask, is_causal=not is_masked, enable_gqa=True)
    wanted = [whole, *torch.autograd.grad(whole, leaves, tangent)]
    assert_close(run_in_pieces(kernel, operands, mask, tangent, tile), wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize(("batch", "is_by_token"), [(1, True), (1, False), (2, True)])
def test_cudnn_meets_few_shapes_and_fewer_at_a_new_length(is_masked, batch, is_by_token, calls):
    counts = []
    for length in (256, 243, 201):
        before, mask = len(set(calls)), make_mask(batch, length) if is_masked else None
        operands = make_operands(batch, 4, 2, length, is_by_token)
        run_in_pieces("cudnn", operands, mask, torch.randn(batch, 4, length, 8), tile=4)
        counts.append(len(set(calls)) - before)
    assert counts[0] <= 20 and max(counts[1:]) <= 4


def attend(kernel, x, weight, mask, is_causal):
    heads = (x @ weight).unflatten(2, (-1, 8)).transpose(1, 2)
    operands = heads[:, :4], heads[:, 4:8], heads[:, 8:]
    op = getattr(aten, f"_scaled_dot_product_{kernel}_attention")
    more = (
        ()
        if kernel == "flash"
        else (mask if mask is None else mask.expand(-1, 4, x.shape[1], -1), True)
    )
    return op(*operands, *more, 0.0, is_causal)[0].transpose(1, 2).flatten(2).tanh().sum(-1)


def compare_streamed(kernel, loops, is_masked=False, is_causal=True):
    loops.above(1024)
    args = leaf(2, 200, 6), leaf(6, 96), torch.randn(2, 1, 1, 200) if is_masked else None, is_causal
    function = functools.partial(attend, kernel)
    want = run_step(function, args, {})
    assert_same(run_step(compiled(function, budget="min"), args, {}), want)


@pytest.mark.parametrize(("kernel", "is_masked"), FORMS)
def test_a_plan_meets_what_the_kernels_assume(kernel, is_masked, calls, monkeypatch, tmp_path):
    loops = Loops(monkeypatch, tmp_path)
    compare_streamed(kernel, loops, is_masked, is_causal=not is_masked)
    assert loops.count >= 1 and f"lowtide::{kernel}_attention_backward".encode() in loops.programs


@pytest.fixture
def untried(monkeypatch):
    monkeypatch.setattr(forms, "_verdicts", {})


def test_a_form_that_disagrees_is_dropped_and_its_verdict_kept(untried, monkeypatch, tmp_path):
    def misread_rectangles(given):
        is_rectangle = "out" in given and given["query"].shape[2] != given["key"].shape[2]
        return given | ({"out": given["out"].flip(2)} if is_rectangle else {})

    loops, message = Loops(monkeypatch, tmp_path), r"in causal pieces differs.*fault of Lowtide's"
    with attention_kernels.on_the_host(misread_rectangles):
        with pytest.warns(RuntimeWarning, match=message):
            compare_streamed("flash", loops)
        assert b"backward_piece" not in loops.programs

        monkeypatch.setattr(forms, "_verdicts", {})
        monkeypatch.setattr(forms, "try_forms", None)
        with pytest.warns(RuntimeWarning, match=message):
            compare_streamed("flash", loops)


def test_an_operator_that_disagrees_gives_way_to_pytorchs_own(untried, monkeypatch, tmp_path):
    def misread_made_up_state(given):
        is_ours = "out" in given and attention_kernels.is_called_by_lowtide()
        return given | ({"logsumexp": given["logsumexp"] + 1} if is_ours else {})

    loops = Loops(monkeypatch, tmp_path)
    with (
        attention_kernels.on_the_host(misread_made_up_state),
        pytest.warns(RuntimeWarning, match="Lowtide's"),
    ):
        compare_streamed("efficient", loops)
    assert b"lowtide::efficient" not in loops.programs and b"efficient_attention" in loops.programs
