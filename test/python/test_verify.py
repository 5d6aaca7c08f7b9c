"""`lowtide.verify`, `lowtide check`, and the trials of library calls that come before a plan."""

import copy
import sys
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lowtide
from lowtide import _cli
from lowtide._ops import forms, trials
from lowtide._verify import models
from support import assert_agrees, leaf


def make_model():
    layers = nn.Linear(16, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Dropout(), nn.Linear(32, 4)
    return nn.Sequential(*layers)


def squared(output):
    return output.float().square().mean()


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_it_agrees_and_leaves_everything_as_it_was(autocast):
    model, x = make_model(), leaf(256, 16)
    model[0].weight.grad = gradient = torch.ones(32, 16)
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    found = lowtide.verify(model, [x], loss=squared, autocast=autocast)

    assert found.agrees and found.is_planned and "agrees with eager" in str(found)
    assert found.gradients.keys() == {*dict(model.named_parameters()), "argument 0"}
    assert "1.running_mean" in found.buffers
    assert min(found.peak_bytes, found.eager_peak_bytes, found.seconds, found.eager_seconds) > 0
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)
    assert model[0].weight.grad is gradient and gradient.eq(1).all()
    assert x.grad is None and model[4].weight.grad is None


class Faulty(nn.Linear):
    """Its loss is right when compiled, and the gradient of its bias is 2% off."""

    def forward(self, x):
        fault = 0.02 * (self.bias - self.bias.detach()) if torch.compiler.is_compiling() else 0
        return squared(super().forward(x) + fault)


def test_it_names_a_wrong_gradient_beside_a_right_loss():
    found = lowtide.verify(Faulty(16, 8), [torch.randn(64, 16)])
    assert not found and not found.agrees and found.loss.agrees and found.gradients["weight"].agrees
    assert found.gradients["bias"].error == pytest.approx(0.02, rel=0.01)
    assert "differs from eager in 1 of 3" in str(found)


@pytest.mark.runs_no_graph
def test_it_says_when_no_plan_ran():
    with torch.compiler.set_stance("force_eager"):
        found = lowtide.verify(make_model(), [torch.randn(8, 16)], loss=squared)
    assert not found.is_planned and "ran unplanned" in str(found)


@pytest.mark.runs_no_graph
def test_bad_arguments_are_named():
    model, x = make_model(), torch.randn(8, 16)
    with pytest.raises(TypeError, match="args must be a tuple"):
        lowtide.verify(model, x)
    with pytest.raises(ValueError, match="one element"):
        lowtide.verify(model, [x])
    with pytest.raises(ValueError, match="loss is nan"):
        lowtide.verify(model, [x * torch.nan], loss=squared)
    with pytest.raises(ValueError, match="lazy weights"):
        lowtide.verify(nn.LazyLinear(4), [x], loss=squared)
    assert model[1].num_batches_tracked == 0


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_a_gradient_that_is_all_rounding_raises_no_alarm(autocast):
    blocks = [(nn.Conv2d(n, 8, 3), nn.BatchNorm2d(8), nn.ReLU()) for n in (3, 8)]
    model = nn.Sequential(*blocks[0], *blocks[1], nn.AdaptiveAvgPool2d(1))
    assert lowtide.verify(model, [torch.randn(4, 3, 16, 16)], loss=squared, autocast=autocast)


def test_a_model_that_is_compiled_frozen_in_part_and_updated_in_backward():
    model, calls = make_model(), []
    model.compile(backend="lowtide")
    model[4].bias.requires_grad_(False).grad = gradient = torch.ones(4)
    model[0].weight.register_post_accumulate_grad_hook(calls.append)
    assert lowtide.verify(model, [torch.randn(64, 16)], loss=squared)
    assert model[4].bias.grad is gradient and not calls
    assert len(model[0].weight._post_accumulate_grad_hooks) == 1


def run_check(*words):
    with mock.patch.object(sys, "argv", ["lowtide", "check", "--device=cpu", *words]):
        return _cli.main()


def test_check_exits_with_one_only_if_a_case_fails(monkeypatch, capsys):
    words = "--only", "kernels, float32"
    assert run_check(*words) == 0 and "1 passed, 0 failed" in capsys.readouterr().out
    monkeypatch.setattr(models, "Dense", lambda: Faulty(72, 8))
    assert run_check(*words) == 1 and "FAILED" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["kernels, float32", "pinned", "offloaded", "experts in", "sinks"])
def test_check_passes_in_the_emulator(name):
    assert run_check("--target=emulated-cuda", "--only", name) == 0


def test_a_call_that_writes_wrongly_into_given_memory_allocates_its_own(monkeypatch, tmp_path):
    def call_with_fault(op, args):
        results = call(op, args)
        if op is torch.ops.aten.mm.out:
            args[-1].add_(1)
        return results

    call = trials.call
    monkeypatch.setenv("LOWTIDE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(forms, "_verdicts", {})
    monkeypatch.setattr(trials, "call", call_with_fault)
    with pytest.warns(RuntimeWarning, match="aten.mm.default with out= differs"):
        assert_agrees(lambda x, y: (x @ y).sin(), leaf(24, 16), leaf(16, 8))
    lowtide.plans()[-1].save_mlir(tmp_path / "graph.mlir")
    products = [line for line in (tmp_path / "graph.mlir").open() if '"aten::mm"' in line]
    assert products and not any("out =" in line for line in products)
