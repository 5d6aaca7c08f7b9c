"""An output that is not differentiated changes nothing."""

import copy
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import lowtide
import support
from support import assert_same_gradients, compiled


class Tasks(nn.Module):
    """Without labels, the second loss has infinite derivatives all the way down."""

    def __init__(self):
        super().__init__()
        self.trunk, self.first, self.second = (nn.Linear(16, 16) for _ in range(3))

    def forward(self, x, labels):
        hidden = self.trunk(x).tanh()
        errors = torch.where(x > 0, self.second(hidden), 0).cumsum(1).square().mean(1)
        return self.first(hidden).square().mean(), (errors * labels).sum().sqrt().log()


def compare(script, wrap=compiled, model=None):
    """Each call of a hook counts too, and must be given a gradient."""
    model, calls = model or Tasks(), ([], [])
    twin = copy.deepcopy(model)
    for own, seen in zip((model, twin), calls, strict=True):
        for name, weight in own.named_parameters():
            weight.register_hook(lambda g, name=name, seen=seen: seen.append((name, g.shape)))
    functions = model, wrap(twin)
    for batch, step in enumerate(script):
        for own, function in zip((model, twin), functions, strict=True):
            own.zero_grad()
            torch.manual_seed(batch)
            step(function, torch.randn(8, 16))
        assert_same_gradients(model, twin)
        assert sorted(calls[0]) == sorted(calls[1])


def first(function, x):
    function(x, torch.zeros(8))[0].backward()


def second(function, x):
    function(x, torch.ones(8))[1].backward()


def both(function, x):
    sum(function(x, torch.ones(8))).backward()


def in_turn(function, x):
    losses = function(x, torch.ones(8))
    losses[1].backward(retain_graph=True)
    losses[0].backward()


def test_in_any_order(budget):
    compare(
        [both, first, second, both, first, first, in_turn], lambda f: compiled(f, budget=budget)
    )


def test_under_a_checkpoint_the_plan_follows_what_is_used():
    def wrap(model):
        planned = compiled(model)
        return lambda *args: checkpoint(planned, *args, use_reentrant=False)

    def twice(function, x):
        sum(function(x + n, torch.zeros(8))[0] for n in range(2)).backward()

    compare([twice] * 3, wrap)
    assert len(lowtide.plans()) == 2


def test_an_earlier_graph_is_not_entered_for_an_unused_output():
    class Broken(Tasks):
        def forward(self, x, labels):
            side = self.second(x).sqrt()
            torch._dynamo.graph_break()
            return self.first(self.trunk(x)).square().mean(), side.sum()

    compare([first, first], model=Broken())


def test_a_tangent_may_come_late():
    def late(function, x):
        losses, made = function(x, torch.ones(8)), []
        # A new thread's nodes are the engine's last, as another device's may be.
        thread = threading.Thread(target=lambda: made.append(3 * losses[1]))
        thread.start()
        thread.join()
        (losses[0] + made[0]).backward()

    compare([late, late])


def test_the_gradient_of_one_head_alone():
    model, args = Tasks(), (torch.randn(8, 16), torch.ones(8))
    want, got = (
        torch.autograd.grad(sum(function(*args)), model.second.weight)
        for function in (model, compiled(model))
    )
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("is_shared", [False, True])
def test_train_step_leaves_an_idle_head_alone(is_shared):
    def find_loss(own, x):
        loss, _ = own(x, torch.zeros(8))
        torch._dynamo.graph_break()
        return loss + (own.second(x).square().mean() if is_shared else 0)

    model = Tasks()
    twin, x = copy.deepcopy(model), torch.randn(8, 16)
    optimizer, other = (torch.optim.AdamW(m.parameters(), 0.01, eps=1e-3) for m in (model, twin))
    step = lowtide.train_step(find_loss, other, **support.DEFAULTS)
    for _ in range(3):
        find_loss(model, x).backward()
        optimizer.step(), optimizer.zero_grad(), step(twin, x)
    torch.testing.assert_close(twin.state_dict(), model.state_dict())
    assert (twin.second.weight in other.state) == is_shared


@pytest.mark.parametrize("extra", [0, 1])
def test_a_function_with_two_outputs_gets_zeros_for_the_unused_one(extra):
    class Pair(torch.autograd.Function):
        @staticmethod
        def forward(_, a, b):
            return 2 * a, 3 * b

        @staticmethod
        def backward(_, g, h):
            return 2 * g, 3 * h + extra

    class Paired(Tasks):
        def forward(self, x, labels):
            a, b = Pair.apply(self.first(x), self.second(x).tanh())
            return a.square().mean(), b.square().mean()

    compare([first, both, first, first], model=Paired())
