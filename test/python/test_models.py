"""Unmodified models at small sizes, against eager."""

import pytest
import torch

import lowtide
from models import MODELS
from support import assert_agrees


@pytest.mark.parametrize("name", MODELS)
def test_model(name, budget):
    model, inputs = MODELS[name]()
    assert_agrees(model.train(), kwargs=inputs, tolerance=1e-3, budget=budget, rng="eager")
    assert {plan.planned_share for plan in lowtide.plans()} == {1}


@pytest.mark.parametrize("name", MODELS)
def test_model_with_symbolic_sizes(name):
    model, inputs = MODELS[name]()
    assert_agrees(model.train(), kwargs=inputs, tolerance=1e-3, dynamic=True, rng="eager")


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.1), (torch.float16, 0.02)])
def test_half_precision(dtype, tolerance, autocast):
    model, inputs = MODELS["bert"]()
    model = model.eval() if autocast else model.eval().to(dtype)
    with torch.autocast(torch.get_default_device().type, dtype, enabled=autocast):
        got, _ = assert_agrees(model, kwargs=inputs, tolerance=tolerance)
    assert got["output 1"].dtype is dtype
