"""Written-out attention with sinks runs as fused attention."""

import pytest
import torch
import torch.nn.functional as F

import lowtide
import support
from support import assert_agrees, compiled, leaf


def attend(query, key, value, sinks, mask, drops=0.0, returns_weights=False):
    scores = query @ key.transpose(-1, -2) / 3
    scores = scores if mask is None else scores + mask
    logits = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], dim=-1)
    logits = logits - logits.max(dim=-1, keepdim=True).values
    weights = F.dropout(F.softmax(logits, dim=-1)[..., :-1], drops).to(value.dtype)
    return (weights @ value, weights) if returns_weights else weights @ value


def make_arguments(kind, dtype=torch.float32, length=48):
    places = torch.arange(length)
    distance = (places[:, None] - places).expand(2, 1, length, length)
    shown = {"causal": distance >= 0, "window": (distance >= 0) & (distance < 7)}
    shown["padded"] = shown["causal"] & (places >= 5)  # The first queries see no key at all.
    mask = torch.randn(distance.shape, dtype=dtype) if kind == "bias" else None
    if kind in shown:
        mask = torch.zeros_like(distance, dtype=dtype)
        mask.masked_fill_(~shown[kind], torch.finfo(dtype).min)
    sinks = torch.tensor([-30.0, 0, 2, 30], dtype=dtype, requires_grad=True)
    return *(leaf(2, 4, length, 16, dtype=dtype) for _ in "qkv"), sinks, mask


def is_fused():
    return "bmm" not in support.list_calls(support.simplify())


@pytest.mark.parametrize("kind", ["none", "causal", "window", "padded", "bias"])
def test_it_agrees_under_any_mask(kind):
    assert_agrees(attend, *make_arguments(kind))
    assert is_fused()


def test_it_agrees_in_halves():
    assert_agrees(attend, *make_arguments("padded", torch.bfloat16), tolerance=3e-2)
    assert is_fused()


def test_eager_is_predicted_as_it_is_written():
    args = make_arguments("none", length=512)
    compiled(attend)(*args).sum().backward()
    plan, scores = lowtide.plans()[0], 2 * 4 * 512 * 512 * 4
    assert plan.peak_bytes - plan.library_bytes < scores / 2 and plan.eager_peak_bytes > 3 * scores


def test_results_are_the_same_without_gradients():
    args, planned = make_arguments("window"), compiled(attend)
    with torch.no_grad():
        without = planned(*args)
    assert torch.equal(planned(*args), without)


@pytest.mark.parametrize("more", [{"drops": 0.5}, {"returns_weights": True}])
def test_other_uses_of_the_weights_keep_it_written_out(more):
    assert_agrees(attend, *make_arguments("causal"), kwargs=more, rng="eager")
    assert not is_fused()


def test_without_a_fused_kernel_it_stays_written_out():
    query, key, _, *rest = make_arguments("causal")
    assert_agrees(attend, query, key, leaf(2, 4, 48, 8), *rest)
    assert not is_fused()


def test_a_second_derivative_from_outside_runs_as_it_is_written():
    def differentiate(function):
        [slope] = torch.autograd.grad(function(*args).square().sum(), args[0], create_graph=True)
        return torch.autograd.grad(slope.square().sum(), args[3])[0]

    args = make_arguments("causal")
    with pytest.warns(lowtide.UnplannedWarning):
        got = differentiate(compiled(attend))
    torch.testing.assert_close(got, differentiate(attend), rtol=1e-3, atol=1e-4)
