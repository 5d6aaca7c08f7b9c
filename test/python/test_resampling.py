"""Upsampling stays one operator or is generated, and never becomes indexing."""

import pytest
import torch.nn.functional as F
from torch import nn

import lowtide
from support import assert_agrees, leaf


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
        ((2, 3, 5, 7), {"scale_factor": 2, "mode": "bilinear"}, "upsample_bilinear2d"),
        ((2, 3, 5, 7), {"size": 9, "mode": "bicubic", "align_corners": True}, "upsample_bicubic2d"),
    ],
)
def test_interpolation(sizes, arguments, call):
    assert_agrees(lambda x: F.interpolate(x.sin(), **arguments).tanh(), leaf(*sizes))
    calls = {name for name in list_calls() if "upsample" in name or "index" in name}
    assert calls == ({f"aten::{call}", f"aten::{call}_backward"} if call else set())


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_between_convolutions(mode, dynamic):
    up = nn.Upsample(scale_factor=2, mode=mode)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), up, nn.Tanh(), nn.Conv2d(8, 4, 3))
    assert_agrees(model, leaf(2, 3, 9, 12), dynamic=dynamic)
