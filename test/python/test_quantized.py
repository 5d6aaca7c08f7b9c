"""LoRA over packed weights, which are unpacked one layer at a time."""

import bitsandbytes as bnb
import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torchao.quantization import Int8WeightOnlyConfig, quantize_, to_nf4
from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import linear_nf4

import lowtide
from support import assert_same, compiled, memory_use

WIDTH, LAYERS = 512, 6


class Nf4(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.weight = nn.Parameter(to_nf4(linear.weight.detach()), requires_grad=False)

    def forward(self, x):
        return linear_nf4(x, self.weight)


def with_bitsandbytes(linear, nested):
    settings = {"compute_dtype": torch.float32, "compress_statistics": nested, "quant_type": "nf4"}
    packed = bnb.nn.Linear4bit(WIDTH, WIDTH, **settings)
    packed.load_state_dict(linear.state_dict())
    return packed.requires_grad_(False).to("cpu")


def with_int8(linear):
    quantize_(linear, Int8WeightOnlyConfig())
    return linear


PACKERS = {
    "bitsandbytes": lambda linear: with_bitsandbytes(linear, nested=False),
    "bitsandbytes nested": lambda linear: with_bitsandbytes(linear, nested=True),
    "torchao int8": with_int8,
    "torchao nf4": Nf4,
}


class Adapted(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.base = pack(nn.Linear(WIDTH, WIDTH).requires_grad_(False))
        self.down, self.up = nn.Linear(WIDTH, 4), nn.Linear(4, WIDTH)

    def forward(self, x):
        return (self.base(x) + self.up(self.down(x))).tanh()


def take_gradients(model):
    found = {f"parameter {n}": w.grad for n, w in model.named_parameters() if w.requires_grad}
    model.zero_grad()
    return found


@pytest.mark.parametrize("target_name", ["auto", "emulated-cuda"])
@pytest.mark.parametrize("name", PACKERS)
def test_qlora(name, target_name, monkeypatch):
    model, x = (
        nn.Sequential(*(Adapted(PACKERS[name]) for _ in range(LAYERS))),
        torch.randn(32, WIDTH),
    )
    step = compiled(lambda: model(x).square().sum(), budget="min", target=target_name)
    model(x).square().sum().backward()
    want = take_gradients(model)
    step().backward()
    assert_same(take_gradients(model), want)
    assert len(lowtide.plans()) == 1
    monkeypatch.delenv("LOWTIDE_CHECK")
    unpacked = WIDTH * WIDTH * 4
    assert memory_use(lambda: step().backward())[0] < unpacked * LAYERS / 2


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_subclass_that_is_trained_and_returned(dynamic):
    def function(weight, x):
        return (x @ weight).sin()

    def pair(*sizes):
        return TwoTensor(torch.randn(sizes), torch.randn(sizes))

    def run(function):
        torch.manual_seed(0)
        weight = pair(8, 5).requires_grad_()
        x = pair(3, 8).requires_grad_()
        output = function(weight, x)
        output.backward(pair(3, 5))
        pairs = enumerate((output, weight.grad, x.grad))
        return {f"{i} {part}": getattr(both, part).detach() for i, both in pairs for part in "ab"}

    assert_same(run(compiled(function, dynamic=dynamic)), run(function))
