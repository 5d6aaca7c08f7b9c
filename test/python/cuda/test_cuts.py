"""Edges and strips keep to a small budget with a GPU's kernels, whose scatters race."""

import pytest
import torch
from torch import nn

from bench.harness import dry_gpu
from support import compiled

MIB = 2**20


def messages():
    net, x = nn.Linear(128, 128), torch.randn(2000, 128, requires_grad=True)
    source, target = torch.randint(2000, (2, 500_000))
    return lambda: torch.zeros_like(x).index_add(0, target, net(x[source]).tanh()).square().mean()


def image():
    layers = nn.Conv2d(3, 64, 3, padding=1), nn.GroupNorm(8, 64), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    net = nn.Sequential(*layers, nn.ConvTranspose2d(64, 64, 2, 2), nn.SiLU(), nn.Conv2d(64, 1, 3))
    x = torch.randn(1, 3, 1024, 1024)
    return lambda: net(x).square().mean()


@pytest.mark.parametrize("make", [messages, image])
def test_no_large_value_is_whole(make):
    step = compiled(make(), budget=200 * MIB)
    step().backward()
    before = torch.cuda.memory_allocated()
    assert dry_gpu.measure(lambda: step().backward())[0] - before <= 200 * MIB
