"""Upsampling and pooling stay one operator or are generated, and never become indexing."""

import pytest
import torch.nn.functional as F
from torch import nn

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
