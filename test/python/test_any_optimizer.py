"""`train_step` with optimizers that it has no rule for, and with clipping in two backwards."""

import copy

import bitsandbytes as bnb
import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

import lowtide
import support
from lowtide._optimizers import apart, updates
from support import memory_use

LOG = []


class Signs(optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.01})

    def find_scale(self, gradients):
        return 1

    @torch.no_grad()
    def step(self):
        weights = [w for w in self.param_groups[0]["params"] if w.grad is not None]
        scale = self.find_scale([weight.grad for weight in weights])
        for weight in weights:
            mean = self.state[weight].setdefault("mean", torch.zeros_like(weight))
            weight.sub_(mean.lerp_(weight.grad * scale, 0.5).tanh(), alpha=0.01)


class Clips(Signs):
    def find_scale(self, gradients):
        return min(1, 100 / nn.utils.get_total_norm(gradients))


class Counts(Signs):
    def find_scale(self, gradients):
        self.param_groups[0]["calls"] = self.param_groups[0].get("calls", 0) + 1
        return 1


class Logs(Signs):
    def step(self):
        LOG.append(self)
        super().step()


def wide(layers=8):
    return nn.Sequential(
        *(part for _ in range(layers) for part in (nn.Linear(256, 256, bias=False), nn.Tanh()))
    )


def train_both(model, make, clip=None, rows=16, **options):
    twin = copy.deepcopy(model)
    optimizer, other = make(model.parameters()), make(twin.parameters())
    options = support.DEFAULTS | options | {"max_grad_norm": clip, "rng": "eager"}
    step = lowtide.train_step(twin, other, loss=lambda y: y.square().sum(), **options)
    for seed, x in enumerate(torch.randn(3, rows, 256)):
        inputs = [x.clone().requires_grad_() for _ in range(2)]
        torch.manual_seed(seed)
        model(inputs[0]).square().sum().backward()
        norm = clip and nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad()
        state = torch.get_rng_state()
        torch.manual_seed(seed)
        step(inputs[1])
        assert torch.equal(state, torch.get_rng_state())
        assert_close(step.grad_norm, norm, rtol=1e-4, atol=0)
        assert_close(inputs[1].grad, inputs[0].grad, rtol=1e-2, atol=2e-3)
    assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=1e-3)
    return lambda: step(x)


@pytest.mark.parametrize(
    "make",
    [
        Signs,
        lambda w: optim.Muon(w, lr=1e-4, ns_steps=1),
        lambda w: bnb.optim.AdamW8bit(w, lr=1e-4),
    ],
    ids=["own", "muon", "8-bit"],
)
def test_gradients_are_applied_as_they_arrive(make):
    step = train_both(wide(16), make, budget="min")
    assert lowtide.plans()[0].keeps_gradients is None
    assert memory_use(step)[0] < 16 * 256 * 256 * 4 * 0.6


@pytest.mark.parametrize(("kind", "reason"), [(Clips, "apart"), (Counts, "apart"), (Logs, "LOG")])
def test_an_optimizer_that_ties_its_weights_together_takes_one_step(kind, reason):
    LOG.clear()
    train_both(wide(2), kind)
    assert reason in lowtide.plans()[0].keeps_gradients
    assert len(LOG) == (6 if kind is Logs else 0)


@pytest.mark.parametrize("budget", ["min", "size"])
def test_clipping_without_room_for_all_the_gradients(budget, monkeypatch):
    model = nn.Sequential(nn.BatchNorm1d(256), nn.Dropout(0.2), wide(32))
    for layer in model[2][::2]:
        nn.init.orthogonal_(layer.weight)
    gradients = 32 * 256 * 256 * 4
    budget = 3 * gradients // 4 if budget == "size" else budget
    step = train_both(model, lambda w: optim.SGD(w, lr=0.1), clip=0.05, budget=budget)
    assert lowtide.plans()[-1].keeps_gradients is None
    monkeypatch.delenv("LOWTIDE_CHECK")
    assert memory_use(step)[0] < gradients / 2


class SkipsOverflow(Signs):
    def find_scale(self, gradients):
        return float(all(gradient.isfinite().all() for gradient in gradients))


class ClipsLater(Clips):
    def find_scale(self, gradients):
        states = [self.state[w] for w in self.param_groups[0]["params"] if w.grad is not None]
        for state in states:
            state["count"] = state.get("count", 0) + 1
        return super().find_scale(gradients) if states[0]["count"] > 1000 else 1


class ClippedSGD(optim.SGD):
    def step(self):
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 1)
        super().step()


class LogsInAHelper(Signs):
    def find_scale(self, gradients):
        return LOG.append(self) or 1


def test_the_trial_sees_past_the_rate_the_frozen_weights_and_the_count():
    weights = [*wide(3).parameters()]
    assert "apart" in apart.Trials(SkipsOverflow(weights)).judge()
    assert "LOG" in apart.Trials(LogsInAHelper(weights)).judge()
    later = ClipsLater(weights)
    assert (trials := apart.Trials(later)).find_coupling() is None
    for weight in weights:
        later.state[weight] = {"count": 1000, "mean": torch.zeros_like(weight)}
    assert "apart" in trials.find_coupling()
    for weight in weights[1:]:
        weight.requires_grad_(False)
    assert "apart" in apart.Trials(ClippedSGD(weights, lr=0)).judge()


def test_pytorchs_optimizers_would_pass_the_trial():
    assert {apart.Trials(kind([*wide(3).parameters()])).judge() for kind in apart._KNOWN} == {None}


class ClipsLargeWeights(Clips):
    def find_scale(self, gradients):
        return super().find_scale([g for g in gradients if g.numel() >= 4096])


class CountsOnItsClass(Signs):
    calls = 0

    def find_scale(self, gradients):
        type(self).calls += 1
        return 1


class Draws(Signs):
    def find_scale(self, gradients):
        import random

        return random.random()


class KeepsHalf(Signs):
    def zero_grad(self):
        for weight in self.param_groups[0]["params"]:
            weight.grad /= 2


@pytest.mark.filterwarnings("ignore:.*duplicate parameters")
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (ClipsLargeWeights, "apart"),
        (CountsOnItsClass, "'calls'"),
        (Draws, "'random'"),
        (KeepsHalf, "zero_grad"),
        (lambda weights: optim.SGD(2 * weights), "twice"),
    ],
)
def test_what_keeps_an_optimizer_from_updating_early(make, reason):
    assert reason in updates.find_obstacle(make([*wide(3).parameters()]))
    assert CountsOnItsClass.calls == 0
