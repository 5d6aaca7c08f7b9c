"""A graph file has a layer that repeats only once, and unrolls to the file that has all."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowtide
from lowtide._emit.layers import Layers
from support import assert_agrees, compiled, leaf, run_opt

WIDTH, DEPTH = 8, 4


class Block(nn.Module):
    def __init__(self, norm=nn.LayerNorm):
        super().__init__()
        self.norm, self.linear = norm(WIDTH), nn.Linear(WIDTH, WIDTH)
        self.scale, self.rate = 2.0, 0.0

    def forward(self, x):
        y = F.dropout(self.linear(self.norm(x).float()).tanh(), self.rate) * self.scale
        return x + F.dropout(y.sin(), self.rate).to(x.dtype)


def make_stack(norm=nn.LayerNorm, depth=DEPTH, **settings):
    model = nn.Sequential(*(Block(norm) for _ in range(depth)))
    for name, values in settings.items():
        for block, value in zip(model, values, strict=True):
            setattr(block, name, value)
    return model


def write(model, x, dynamic=False):
    torch.compiler.reset()
    compiled(lambda x: model(x.cos()).sin(), dynamic)(x)
    return lowtide.plans()[-1]


def unroll(plan):
    """Scalars have their lines in the file for their locations."""
    text = run_opt(plan, "--mlir-print-debuginfo", "--mlir-print-local-scope")
    return re.sub(r' loc\("[^"]*\.mlir":[\d:]+\)', "", text)


@pytest.mark.parametrize(
    ("make", "dtype", "dynamic", "runs"),
    [
        (make_stack, torch.float32, True, 4),
        (lambda: make_stack(rate=[0.5] * 4), torch.float32, False, 4),
        (make_stack, torch.bfloat16, False, 4),
        (lambda: make_stack(nn.BatchNorm1d), torch.float32, False, 4),
        (lambda: make_stack(scale=[2.0, 3.0, 2.0, 3.0]), torch.float32, False, 4),
        (lambda: make_stack(scale=[0.0, 0.0, -0.0, 0]), torch.float32, False, 2),
        (lambda: nn.Sequential(make_stack(depth=2), make_stack(depth=3)), torch.float32, False, 5),
    ],
    ids=["symbolic", "dropout", "unrounded", "batch-norm", "alternating", "zeros", "nested"],
)
def test_a_file_unrolls_to_the_one_with_every_layer(make, dtype, dynamic, runs, monkeypatch):
    model, x = make(), leaf(6, WIDTH).to(dtype)
    plan = write(model, x, dynamic)
    forward, _, backward = plan._source.text.partition("tide.end_forward")
    assert forward.count("tide.layer") == runs > forward.count("tide.yield")
    assert backward.count("tide.layer") > backward.count("tide.yield")
    monkeypatch.setattr(Layers, "divide", lambda self, nodes: nodes)
    whole = write(model, x, dynamic)
    assert "tide.layer" not in whole._source.text and unroll(plan) == unroll(whole)


def test_a_layer_whose_insides_are_read_later_yields_them():
    class Tapped(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = make_stack()

        def forward(self, x):
            return self.blocks(x.cos()) + self.blocks[2].linear.seen

    model = Tapped()
    model.blocks[2].linear.register_forward_hook(lambda m, _, y: setattr(m, "seen", y))
    assert_agrees(model, leaf(6, WIDTH))
    assert lowtide.plans()[-1]._source.text.partition("end_forward")[0].count("tide.layer") == 3
