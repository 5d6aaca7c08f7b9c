"""Calls that are no plain operators run inside the plan."""

import copy

import pytest
import torch
from torch import nn
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing import assert_close

import lowtide
from support import assert_agrees, assert_same_gradients, compiled, leaf, memory_use, mlp

NOTES = []


@torch.library.custom_op("test_enclosed::note", mutates_args=())
def note(x: torch.Tensor) -> torch.Tensor:
    NOTES.append(len(x))
    return x.clone()


note.register_fake(torch.empty_like)
note.register_autograd(lambda _, tangent: tangent)
_register_effectful_op(torch.ops.test_enclosed.note.default, _EffectType.ORDERED)


@torch.library.custom_op("test_enclosed::double", mutates_args=("xs",))
def double(xs: list[torch.Tensor]) -> None:
    for x in xs:
        x.mul_(2)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.rest = mlp(1), mlp(1), mlp(2)

    def forward(self, x):
        return self.rest(torch.cond(x.sum() > 0, self.left, self.right, (x,)))


@pytest.mark.parametrize(("sign", "dynamic"), [(1, False), (-1, True)])
def test_cond(sign, dynamic, budget):
    x = (sign * torch.rand(24, 32)).requires_grad_()
    with torch._dynamo.config.patch(specialize_float=True):  # Dynamo's cond takes no others.
        assert_agrees(Branching(), x, budget=budget, dynamic=dynamic)


def test_a_branch_keeps_its_budget():
    model, x = Branching(), torch.rand(4096, 32)
    step = compiled(lambda: model(x).sum(), budget="min")
    step().backward()
    model.zero_grad()
    assert memory_use(lambda: step().backward())[0] <= 1.02 * lowtide.plans()[0].peak_bytes


def test_while_loop():
    def halve(x, weight):
        done = torch.while_loop(lambda v: v.abs().max() > 0.1, lambda v: (v / 2,), (x.detach(),))
        return (done[0] + x) @ weight

    assert_agrees(halve, leaf(4, 8), leaf(8, 8))


def test_effects_happen_once_and_in_order(budget):
    model = mlp(2)
    twin, x = copy.deepcopy(model), torch.randn(64, 32)

    def loss(model):
        hidden = note(model[0](x))
        note(hidden[:3])
        return note(model[1](hidden)[:5]).square().sum()

    loss(model).backward()
    NOTES.clear()
    compiled(loss, budget=budget)(twin).backward()
    assert NOTES == [64, 3, 5]
    assert_same_gradients(model, twin)


def test_an_operator_that_changes_a_list_of_views():
    def function(x):
        scales = x.detach().cos()
        double([scales[:2], scales[3:]])
        return x * scales

    assert_agrees(function, leaf(6, 4))


def test_flex_attention_stays_fused(target):
    if target != "host":
        pytest.skip("Inductor compiles it for the device of its tensors")
    query = torch.randn(1, 4, 1024, 16)
    mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, 1024, 1024, device="cpu")

    def attend(x):
        return flex_attention(x.sin(), x, x, lambda s, b, h, q, k: s.tanh(), mask).cos()

    planned, scores = compiled(attend), (query.sin() @ query.mT / 4).tanh()
    hidden = torch.ones(1024, 1024, dtype=torch.bool).triu(1)
    want = (scores.masked_fill(hidden, -torch.inf).softmax(-1) @ query).cos()
    assert_close(planned(query), want, rtol=1e-4, atol=1e-4)
    assert memory_use(lambda: planned(query))[0] < scores.nbytes / 4
