"""The forms that a convolution and its neighbours take, and that each gives eager's gradients."""

import dataclasses
import random
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowtide
from lowtide._ops import timings, workspaces
from lowtide._toolchain import calibration
from support import (
    assert_agrees,
    assert_same,
    compiled,
    leaf,
    list_calls,
    run_step,
    simplify,
    traced,
)


@pytest.fixture
def on_cpu(target):
    if target != "host":
        pytest.skip("a GPU keeps its convolutions")


@pytest.fixture
def timed(monkeypatch, on_cpu):
    """Makes up the host's rates, and the seconds of each call."""
    fields = dataclasses.fields(calibration.Rates)
    monkeypatch.setattr(calibration, "host_rates", lambda: calibration.Rates(*[1e10] * len(fields)))
    return lambda seconds: monkeypatch.setattr(timings, "time_call", lambda n, loop=0: seconds(n))


def list_copies(graph):
    """The sizes of what the passes copy. The front end writes no kernels."""
    return re.findall(r"tide.kernel\(%[\w#]+\) space <(\[.*?\])>", graph)


def cut_at_random(rng, x):
    for _ in range(rng.randint(1, 3)):
        dim = rng.randrange(x.dim())
        size = x.shape[dim]
        start = rng.randrange(size)
        choices = [
            x[
                (slice(None),) * dim
                + (slice(start, rng.randint(start + 1, size), rng.randint(1, 2)),)
            ],
            x.transpose(dim, -1),
            x.unflatten(dim, (2, -1)) if size % 2 == 0 else x,
            x.flatten(dim) if x.is_contiguous() else x,
            x.unfold(dim, min(size, 2), 1),
        ]
        x = rng.choice(choices)
    return x


@pytest.mark.parametrize("seed", range(4))
def test_any_view_of_a_convolutions_result_has_eagers_elements(seed):
    def cut(x, weight):
        rng, y = random.Random(seed), F.conv2d(x, weight, padding=1)
        return [cut_at_random(rng, y) * 2 for _ in range(40)]

    args = torch.randn(2, 3, 4, 6), torch.randn((4, 6)[seed % 2], 3, 3, 3)
    assert_agrees(traced(cut, *args), *args)
    assert simplify().count("tide.view") >= 30


def test_convolutions_turn_channels_last_and_outputs_do_not():
    def twice(x, weight):
        return F.conv2d(F.max_pool2d(F.conv2d(x, weight).relu(), 2), weight)

    got, _ = assert_agrees(twice, leaf(4, 8, 12, 12), leaf(8, 8, 3, 3))
    forward = simplify().partition("tide.end_forward")[0]
    assert list_copies(forward) == ["[4, 8, 12, 12]", "[4, 8, 3, 3]"]
    assert got["output 0"].is_contiguous()


def test_the_parts_of_a_concatenation_stay_channels_last():
    def join(x, first, second):
        y = F.conv2d(x, first, padding=1)
        return F.conv2d(torch.cat([y.tanh(), y.sigmoid()], 1), second, padding=1)

    assert_agrees(join, leaf(2, 4, 6, 6), leaf(4, 4, 3, 3), leaf(4, 8, 3, 3))
    assert "[2, 8, 6, 6]" not in list_copies(simplify())


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_upsampling_between_convolutions_copies_nothing(mode, dynamic):
    def grow(x, weight):
        return F.conv2d(F.interpolate(F.conv2d(x, weight), scale_factor=2.0, mode=mode), weight)

    assert_agrees(grow, torch.randn(2, 4, 7, 9), torch.randn(4, 4, 1, 1), dynamic=dynamic)
    assert len(list_copies(simplify())) == 2


def test_dropout_between_convolutions_draws_along_the_channels():
    model = nn.Sequential(nn.Conv2d(4, 8, 1), nn.Dropout(0.5), nn.Conv2d(8, 8, 1, bias=False))
    nn.init.eye_(model[2].weight.view(8, 8))
    y = compiled(model)(torch.randn(2, 4, 30, 30))
    y.sum().backward()
    assert 0.45 < (y == 0).float().mean() < 0.55
    torch.testing.assert_close(model[0].bias.grad, 2.0 * (y != 0).sum((0, 2, 3)))
    assert "tide.random 0 at <[7200, 1, 240, 8]>" in simplify()


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("affine", [False, True])
def test_group_norm_between_convolutions(dynamic, affine):
    norm = nn.GroupNorm(4, 12, affine=affine)
    for weight in norm.parameters():
        nn.init.normal_(weight)
    model = nn.Sequential(nn.Conv2d(3, 12, 3), norm, nn.Mish(), nn.Conv2d(12, 4, 3))
    assert_agrees(model, leaf(3, 3, 50, 47), dynamic=dynamic)


@pytest.mark.parametrize(
    ("kind", "sizes", "settings"),
    [
        (nn.Conv1d, (11,), {"kernel_size": 3, "stride": 3}),
        (nn.Conv2d, (9, 12), {"kernel_size": 3, "stride": (2, 3), "padding": 1}),
        (nn.Conv2d, (9, 12), {"kernel_size": (2, 3), "dilation": 2, "padding": (0, 3)}),
        (nn.Conv2d, (8, 8), {"kernel_size": 1, "stride": 2}),
        (nn.Conv3d, (5, 6, 7), {"kernel_size": 2, "stride": 2}),
    ],
)
def test_a_frozen_convolution_does_not_read_its_input_again(kind, sizes, settings):
    layer = kind(4, 6, **settings).requires_grad_(False)
    assert_agrees(layer, leaf(2, 4, *sizes))
    assert list_calls(simplify()) == ["convolution"] * 2


def test_a_pointwise_convolution_is_three_products_and_its_weight_is_not_copied(on_cpu):
    assert_agrees(F.conv2d, leaf(4, 8, 9, 9), leaf(16, 8, 1, 1))
    assert list_calls(graph := simplify()) == ["mm"] * 3
    assert "[16, 8, 1, 1]" not in list_copies(graph)


@pytest.mark.parametrize(("seconds", "op"), [(0.5, "mm"), (0.95, "convolution_backward")])
def test_a_weight_gradient_goes_to_whichever_is_clearly_faster(timed, seconds, op):
    timed(lambda node: seconds if node.op is torch.ops.aten.mm.default else 1)
    assert_agrees(nn.Conv2d(8, 8, 3, padding=1), torch.randn(4, 8, 60, 60))
    assert list_calls(simplify()) == ["convolution", op]


def assert_as_in_float32(function, *args):
    """The operands are halves, so only the rounding of each result separates the two."""
    want = run_step(lambda *a: function(*(x.float() for x in a)).bfloat16(), args, {})
    assert_same(run_step(compiled(function), args, {}), want, 2e-2)


def test_a_depthwise_gradient_of_halves_is_summed_in_float32(on_cpu):
    def spread(x, weight):
        return F.conv2d(x, weight, padding=2, groups=16)

    args = leaf(2, 16, 12, 12, dtype=torch.bfloat16), leaf(16, 1, 5, 5, dtype=torch.bfloat16)
    assert_as_in_float32(spread, *args)
    assert "reducing [1, 2]" in simplify()


HALF_CALLS = {
    "convolution": (
        lambda x, weight, bias: F.conv2d(x, weight, bias, stride=2, padding=1),
        [(6, 8, 128, 96), (8, 8, 3, 3), (8,)],
    ),
    "attention": (
        lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, mask.detach()),
        [(96, 8, 32, 64)] * 3 + [(96, 1, 1, 32)],
    ),
}


def list_operand_types(name):
    return set(re.findall(rf"tide.call .*{name}.* : \(tensor<[\dx]+(\w+)>", simplify()))


@pytest.mark.parametrize("name", HALF_CALLS)
@pytest.mark.parametrize("gain", [1.2, 4])
@pytest.mark.usefixtures("library_products")
def test_halves_are_widened_where_that_is_clearly_faster(timed, name, gain):
    timed(lambda node: 1 if node.inputs[0].dtype is torch.float32 else gain)
    function, shapes = HALF_CALLS[name]
    args = [leaf(*sizes, dtype=torch.bfloat16) for sizes in shapes]
    assert_as_in_float32(function, *args)
    assert list_operand_types(name) == {"f32" if gain == 4 else "bf16"}
    # The wide tensors exist only in tiles.
    assert lowtide.plans()[-1].peak_bytes < 5 * sum(x.nbytes for x in args)


@pytest.mark.parametrize(("workspace", "expected"), [(0, "bf16"), (2**28, "f32")])
def test_halves_are_widened_where_the_library_pads_them(
    monkeypatch, tmp_path, timed, workspace, expected
):
    def take(node, device):
        return workspace if node.inputs[0].dtype is torch.bfloat16 else 0

    timed(lambda node: 1)
    monkeypatch.setenv("LOWTIDE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(workspaces, "_run", take)
    monkeypatch.setattr(workspaces, "_known", {})
    function, shapes = HALF_CALLS["convolution"]
    compiled(function)(*(torch.randn(sizes, dtype=torch.bfloat16) for sizes in shapes))
    assert list_operand_types("convolution") == {expected}


ODD_CALLS = {
    "turned weights": (lambda x, w: F.conv1d(x, w.mT, padding=1, groups=2), (1, 8, 6), (8, 3, 4)),
    "doubles": (lambda x, w: F.conv1d(x.double(), w.double().mT, None, 3, 1), (3, 8, 2), (8, 2, 8)),
    "wide padding": (lambda x, w: F.conv2d(x, w, None, 1, 2, 2), (3, 1, 4, 4), (4, 1, 1, 3)),
}


@pytest.mark.parametrize("name", ODD_CALLS)
def test_the_library_does_every_form_of_an_odd_convolution_right(name):
    function, *shapes = ODD_CALLS[name]
    assert_agrees(function, *(leaf(*sizes) for sizes in shapes))
