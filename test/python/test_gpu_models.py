"""Whole models through the CUDA kernels and their launch plan, against eager."""

import copy

import pytest
import torch
from torch import nn

from models import MODELS
from support import assert_agrees, compiled, run_step

NAMES = ["bert", "llama", "conformer", "resnet"]


@pytest.mark.parametrize("name", NAMES)
def test_float32(name):
    model, inputs = MODELS[name]()
    assert_agrees(model.train(), kwargs=inputs, tolerance=1e-3, budget="lean", rng="eager")


def test_symbolic_sizes():
    model, inputs = MODELS["llama"]()
    assert_agrees(model.train(), kwargs=inputs, tolerance=1e-3, dynamic=True)


@pytest.mark.parametrize("name", NAMES)
def test_bfloat16(name):
    """The tolerance is how far eager's own bf16 results are from its fp32 ones."""
    model, inputs = MODELS[name]()
    for module in model.train().modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0

    def run(dtype, wrap=lambda model: model):
        cast = {
            k: v.bfloat16().to(dtype) if v.is_floating_point() else v for k, v in inputs.items()
        }
        return run_step(wrap(copy.deepcopy(model).bfloat16().to(dtype)), [], cast)

    exact, eager, got = run(torch.float32), run(torch.bfloat16), run(torch.bfloat16, compiled)
    floor = 1e-3 * max(value.norm() for key, value in exact.items() if "parameter" in key)
    for key, value in exact.items():
        assert got[key].dtype is eager[key].dtype
        ours, theirs = ((found[key].double() - value).norm() for found in (got, eager))
        assert ours <= 2 * theirs + 0.01 * value.double().norm() + floor, key
