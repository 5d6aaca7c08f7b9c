"""The forms that a convolution and its neighbours take, and that each gives eager's gradients."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowtide
from lowtide._ir.graph import Tensor
from lowtide._ir.views import translate
from lowtide._ops import timings, workspaces
from lowtide._ops.forms import Forms
from lowtide._rewrite import channels_last, widening
from lowtide._toolchain.targets import Target
from support import assert_agrees, assert_same, capture_graph, compiled, leaf, run_step


def list_ops(graph):
    return [node.op.overloadpacket.__name__ for node in (*graph.forward, *graph.backward)]


def convert(function, *args):
    return channels_last.convert(
        capture_graph(function, *args), (), lambda node: True, Forms(Target())
    )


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


def test_a_translated_view_has_the_same_elements():
    rng, translated = random.Random(0), 0
    for _ in range(500):
        sizes = tuple(rng.choice([1, 2, 3, 4, 6]) for _ in range(4))
        whole = torch.randn(sizes)
        want, storage = cut_at_random(rng, whole), Tensor.dense(torch.float32, sizes)
        view = storage.view(tuple(want.shape), want.stride(), want.storage_offset())
        if (found := translate(view, storage.channels_last())) is not None:
            memory = whole.permute(0, 2, 3, 1).contiguous()
            assert torch.equal(memory.as_strided(found.sizes, found.strides, found.offset), want)
            translated += 1
    assert translated > 400


def test_the_parts_of_a_concatenation_stay_channels_last():
    def join(x, first, second):
        y = F.conv2d(x, first, padding=1)
        return F.conv2d(torch.cat([y.tanh(), y.sigmoid()], 1), second, padding=1)

    args = leaf(2, 4, 6, 6), leaf(4, 4, 3, 3), leaf(4, 8, 3, 3)
    copies = [n.outputs[0] for n in convert(join, *args).backward if "clone" in n.op.name()]
    assert (2, 8, 6, 6) not in [copy.sizes for copy in copies]
    assert_agrees(join, *args)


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
    assert "convolution_backward" not in list_ops(convert(layer, leaf(2, 4, *sizes)))
    assert_agrees(layer, leaf(2, 4, *sizes))


def test_the_gradient_of_a_pointwise_weight_is_not_copied():
    layer = nn.Conv2d(4, 6, 1, bias=False)
    graph = convert(layer, torch.randn(2, 4, 5, 5))
    (gradient,) = graph.gradients.values()
    assert [n.op.name() for n in graph.backward if gradient.storage in n.outputs] == ["aten::mm"]
    assert_agrees(layer, torch.randn(2, 4, 5, 5))


@pytest.mark.parametrize(("seconds", "op"), [(0.5, "mm"), (0.95, "convolution_backward")])
def test_a_weight_gradient_goes_to_whichever_is_clearly_faster(monkeypatch, seconds, op):
    monkeypatch.setattr(timings, "time_call", lambda node: 1)
    monkeypatch.setattr(timings, "time_product", lambda *tensors: seconds)
    layer, x = nn.Conv2d(8, 8, 3, padding=1), torch.randn(4, 8, 6, 6)
    assert {"mm", "convolution_backward"} & set(list_ops(convert(layer, x))) == {op}
    assert_agrees(layer, x)


def assert_as_in_float32(function, *args):
    """The operands are halves, so only the rounding of each result separates the two."""
    want = run_step(lambda *a: function(*(x.float() for x in a)).bfloat16(), args, {})
    assert_same(run_step(compiled(function), args, {}), want, 2e-2)


def test_a_depthwise_gradient_of_halves_is_summed_in_float32():
    def spread(x, weight):
        return F.conv2d(x, weight, padding=2, groups=16)

    args = leaf(2, 16, 12, 12, dtype=torch.bfloat16), leaf(16, 1, 5, 5, dtype=torch.bfloat16)
    (call,) = (n for n in convert(spread, *args).backward if "convolution" in n.op.name())
    assert call.results[1] is None
    assert_as_in_float32(spread, *args)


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


@pytest.mark.parametrize("name", HALF_CALLS)
@pytest.mark.parametrize("gain", [1.2, 4])
def test_halves_are_widened_where_that_is_clearly_faster(monkeypatch, name, gain):
    def time_call(node):
        return 1 if node.inputs[0].dtype is torch.float32 else gain

    monkeypatch.setattr(timings, "time_call", time_call)
    function, shapes = HALF_CALLS[name]
    args = [leaf(*sizes, dtype=torch.bfloat16) for sizes in shapes]
    graph = widening.convert(capture_graph(function, *args), ())
    types = {n.inputs[0].dtype for n in (*graph.forward, *graph.backward) if name in n.op.name()}
    assert types == {torch.float32 if gain == 4 else torch.bfloat16}
    if gain == 4:
        assert_as_in_float32(function, *args)
        # The wide tensors exist only in tiles.
        assert lowtide.plans()[-1].peak_bytes < 5 * sum(x.nbytes for x in args)


@pytest.mark.parametrize(("workspace", "expected"), [(0, torch.bfloat16), (2**28, torch.float32)])
def test_halves_are_widened_where_the_library_pads_them(monkeypatch, workspace, expected):
    def count_on_host(node):
        return workspace if node.inputs[0].dtype is torch.bfloat16 else 0

    monkeypatch.setattr(timings, "time_call", lambda node: 1)
    monkeypatch.setattr(workspaces, "count_on_host", count_on_host)
    function, shapes = HALF_CALLS["convolution"]
    graph = capture_graph(function, *(leaf(*sizes, dtype=torch.bfloat16) for sizes in shapes))
    assert widening.convert(graph, ()).forward[-1].inputs[0].dtype is expected
