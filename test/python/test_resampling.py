"""Upsampling and pooling stay one operator or are generated, and never become indexing."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import lowtide
from support import assert_agrees, assert_same, compiled, leaf, run_step

CORNERS = {"mode": "bilinear", "align_corners": True}


def list_calls():
    return {step.name for step in lowtide.plans()[-1]._require_source().report.steps}


@pytest.mark.parametrize(
    ("sizes", "arguments", "call"),
    [
        ((2, 3, 9), {"scale_factor": 4}, None),
        ((2, 3, 5, 7), {"scale_factor": (2, 1), "mode": "nearest-exact"}, None),
        ((2, 3, 3, 1, 5), {"scale_factor": 2}, None),
        ((2, 3, 5, 7), {"scale_factor": 2.1}, "upsample_nearest2d"),
        ((2, 3, 5, 7), {"size": (15, 21)}, "upsample_nearest2d"),
        ((2, 3, 5, 7), {"scale_factor": 3, "mode": "bilinear"}, "upsample_bilinear2d"),
        ((2, 3, 5, 7), {"size": (10, 14), **CORNERS}, "upsample_bilinear2d"),
        ((2, 3, 5, 7), {"size": 9, "mode": "bicubic", "align_corners": True}, "upsample_bicubic2d"),
    ],
)
def test_interpolation(sizes, arguments, call):
    assert_agrees(lambda x: F.interpolate(x.sin(), **arguments).tanh(), leaf(*sizes))
    calls = {name for name in list_calls() if "upsample" in name or "index" in name}
    assert calls == ({f"aten::{call}", f"aten::{call}_backward"} if call else set())


@pytest.mark.parametrize(
    ("sizes", "factors", "mode"),
    [
        ((2, 3, 9), 4, "linear"),
        ((2, 3, 5, 7), 2, "bilinear"),
        ((1, 3, 1, 2), (8, 16), "bilinear"),
        ((2, 1, 5, 7), (1, 2), "bilinear"),
        ((2, 3, 3, 2, 5), (2, 4, 2), "trilinear"),
    ],
)
def test_linear_upsampling_is_generated(sizes, factors, mode):
    assert_agrees(lambda x: F.interpolate(x, scale_factor=factors, mode=mode).tanh(), leaf(*sizes))
    assert not [name for name in list_calls() if "upsample" in name]


@pytest.mark.parametrize(
    ("sizes", "arguments", "is_generated"),
    [
        ((2, 3, 6, 8), {"kernel_size": 2}, True),
        ((3, 6, 8), {"kernel_size": (3, 4), "divisor_override": 5}, True),
        ((2, 3, 6, 9), {"kernel_size": 2}, False),
        ((2, 3, 6, 6), {"kernel_size": 3, "stride": 2, "padding": 1}, False),
        ((2, 3, 6, 6), {"kernel_size": 1, "stride": 2}, False),
    ],
)
def test_average_pooling(sizes, arguments, is_generated):
    assert_agrees(lambda x: F.avg_pool2d(x.tanh(), **arguments), leaf(*sizes))
    assert len([name for name in list_calls() if "pool" in name]) == (0 if is_generated else 2)


def test_max_pooling_chooses_as_eager_does(both_generators):
    cases = [
        ((2, 3, 8, 12), {"kernel_size": 3, "stride": 2, "padding": 1}),
        ((5, 6, 140), {"kernel_size": 2}),
        ((2, 9, 6, 8), {"kernel_size": 3, "stride": 2, "ceil_mode": True}),
        ((2, 3, 9, 2), {"kernel_size": (3, 1), "padding": (1, 0)}),
        ((2, 3, 2, 2), {"kernel_size": 3, "stride": 2, "padding": 1}),
    ]
    values = torch.tensor([math.nan, math.inf, 0.0, -0.0, -0.0, -1, *[-math.inf] * 10])
    images = [values[torch.randint(len(values), sizes)] for sizes, _ in cases]
    images[0][0, 0] = -math.inf
    images[2] = images[2].bfloat16().contiguous(memory_format=torch.channels_last)

    def pool(*xs):
        pairs = zip(xs, cases, strict=True)
        return [F.max_pool2d(x, **case, return_indices=True) for x, (_, case) in pairs]

    found = []
    for function in compiled(pool), pool:
        xs = [image.clone().requires_grad_() for image in images]
        ys, indices = zip(*function(*xs), strict=True)
        tangents = [(torch.arange(y.numel()) % 31 + 1).view(y.shape).to(y) for y in ys]
        signs = [y.signbit() & (y == 0) for y in ys]
        found.append((ys, signs, indices, torch.autograd.grad(ys, xs, tangents)))
    assert_close(*found, rtol=0, atol=0, equal_nan=True)
    assert not [name for name in list_calls() if "pool" in name]


def test_other_max_pools_stay_with_the_library():
    def pool(x):
        return F.max_pool2d(x, 3, 1, 1), F.max_pool2d(x[..., 1:], 2), F.max_pool2d(x, 2, 2, 1, 2)

    assert_agrees(pool, leaf(2, 3, 8, 8))
    steps = lowtide.plans()[-1]._require_source().report.steps
    assert len([step for step in steps if "pool" in step.name]) == 6


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_between_convolutions(mode, dynamic):
    up = nn.Upsample(scale_factor=2, mode=mode)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), up, nn.Tanh(), nn.Conv2d(8, 4, 3))
    assert_agrees(model, leaf(2, 3, 9, 12), dynamic=dynamic)
    assert not [name for name in list_calls() if "index" in name or "nearest" in name]


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_one_plan_serves_every_size(mode):
    def resize(x, like):
        doubled = F.interpolate(x.tanh(), scale_factor=2, mode=mode)
        return F.interpolate(doubled, like.shape[2:], mode=mode) * like

    function = compiled(resize, dynamic=True)
    for side in 7, 6:
        args = leaf(2, 3, side, 5), leaf(2, 3, side + 13, 11)
        assert_same(run_step(function, args, {}), run_step(resize, args, {}))
    assert len(lowtide.plans()) == 1
    assert not [name for name in list_calls() if "index" in name]
