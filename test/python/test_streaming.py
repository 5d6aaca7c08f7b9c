"""Regions that run tile by tile, and saved values that are narrowed, on each target."""

import copy
import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowtide
import support
from loops import Loops
from models import MODELS
from support import assert_agrees, assert_same, compiled, leaf, memory_use, mlp, run_step


@pytest.fixture(params=["host", "emulated-cuda"])
def each_target(request, target, monkeypatch):
    if request.param != "host" and target != "host":
        pytest.skip("--target has chosen")
    if request.param != "host":
        monkeypatch.setattr(support, "DEFAULTS", {"target": request.param})


@pytest.fixture
def loops(monkeypatch, tmp_path):
    return Loops(monkeypatch, tmp_path)


class Head(nn.Module):
    def __init__(self, width=8, classes=301, returns_logits=False):
        super().__init__()
        self.project, self.returns_logits = nn.Linear(width, classes), returns_logits

    def forward(self, x, labels):
        logits = self.project(x)
        loss = F.cross_entropy(logits.flatten(0, -2).float(), labels.flatten(), ignore_index=0)
        return (loss, logits) if self.returns_logits else loss


def attention(q, k, v, mask, p=0.0):
    return F.dropout((q @ k.mT / 2 + mask).softmax(-1), p) @ v


def stem():
    layers = [nn.Conv2d(1, 16, 3, 1, 1), nn.ReLU(), nn.Conv2d(16, 8, 3, 2, 1), nn.ReLU()]
    return nn.Sequential(*layers, nn.MaxPool2d(2))


def normed_stem():
    return nn.Sequential(nn.Conv2d(1, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(4))


class Residual(nn.Sequential):
    def forward(self, x):
        for block in self:
            x = x + block(x)
        return x


REGIONS = {
    "loss head": lambda: (Head(), leaf(3, 32, 8), torch.randint(301, (3, 32))),
    "a prime number of rows": lambda: (Head(), leaf(97, 8), torch.randint(301, (97,))),
    "returned logits": lambda: (Head(returns_logits=True), leaf(96, 8), torch.randint(301, (96,))),
    "attention": lambda: (attention, *(leaf(4, 2, 48, 4) for _ in "qkv"), leaf(4, 1, 1, 48)),
    "feed-forward": lambda: (Residual(*mlp(2, 16)), leaf(5, 40, 16)),
    "stem": lambda: (stem(), leaf(6, 1, 12, 12)),
    "batch norm, along its channels": lambda: (normed_stem(), leaf(4, 1, 14, 14)),
}


@pytest.mark.parametrize("name", REGIONS)
def test_region(name, each_target, loops):
    loops.above(4000)
    assert_agrees(*REGIONS[name](), budget="min")
    assert loops.count >= 1


@pytest.mark.parametrize("name", ["bert", "llama", "conformer", "convnext", "resnet"])
@pytest.mark.parametrize("limit", [200, 2500])
def test_whole_models(name, limit, loops):
    loops.above(limit)
    model, inputs = MODELS[name]()
    assert_agrees(model.train(), kwargs=inputs, tolerance=1e-3, rng="eager")
    assert loops.count >= 1 or name == "resnet"


def test_tiles_follow_symbolic_sizes(each_target, loops):
    loops.above(4000)
    model = Head()
    twin = compiled(copy.deepcopy(model), dynamic=True)
    for batch, length in [(7, 30), (2, 3), (5, 17)]:
        args = [leaf(batch, length, 8), torch.randint(1, 301, (batch, length))]
        assert_same(run_step(twin, args, {}), run_step(model, args, {}))
    assert len(lowtide.plans()) == 1 and loops.count == 1


@pytest.mark.parametrize("length", [48, 45])
def test_dropout_does_not_depend_on_the_tiling(length, each_target, loops):
    args, results = [*(leaf(6, 1, length, 4) for _ in "qkv"), leaf(6, 1, 1, length), 0.5], []
    for limit in (0, 2500, 5000):
        loops.above(limit)
        results.append(run_step(compiled(attention, dynamic=False), args, {}))
    assert loops.count >= 4
    assert_same(results[1], results[0], 1e-5)
    assert_same(results[2], results[0], 1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_halves_lose_nothing_over_many_tiles(dtype, loops):
    """The loss is scaled before any gradient is rounded, and the tiles' sum is kept in fp32."""
    loops.above(1000)
    model, x, labels = Head(classes=1000), torch.randn(2048, 8), torch.randint(1000, (2048,))

    def gradient(function, dtype):
        with torch.autocast(torch.get_default_device().type, dtype, enabled=dtype is not None):
            loss = function(x, labels)
        return torch.autograd.grad(loss * 1024, model.project.weight)[0]

    exact, eager = gradient(model, None), gradient(model, dtype)
    assert (gradient(compiled(model), dtype) - exact).norm() < 1.5 * (eager - exact).norm()
    assert loops.count >= 1


@pytest.mark.parametrize("is_linear", [True, False])
def test_the_head_of_backward_runs_in_forward_only_if_it_is_linear(is_linear, each_target, loops):
    class Reshaped(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad * 2 if is_linear else grad.clamp(-1e-3, 1e-3)

    def function(x, w):
        return F.cross_entropy(Reshaped.apply(x @ w), labels)

    loops.above(4000)
    args, labels = [leaf(96, 8), leaf(8, 301)], torch.randint(301, (96,))
    got, want = compiled(function)(*args), function(*args)
    for scale in (-300.0, 0.0, 0.01):
        gradients = (torch.autograd.grad(y * scale, args, retain_graph=True) for y in (got, want))
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5 * abs(scale))
    assert loops.count == (1 if is_linear else 2)


def labelled(logits, labels):
    return F.cross_entropy(logits, labels, reduction="sum")


def chosen_rows(logits, labels):
    return logits.square().masked_fill(labels.unsqueeze(1) < 0, 0).sum()


def weighted_rows(logits, labels):
    return (logits.square() * (labels.unsqueeze(1) >= 0)).sum()


@pytest.mark.parametrize("loss", [labelled, chosen_rows, weighted_rows])
def test_a_tangent_that_is_not_finite_reaches_what_it_does_in_eager(loss, each_target, loops):
    def function(x, w, labels):
        return loss(x @ w, labels)

    loops.above(4000)
    planned, args = compiled(function), [leaf(96, 8), leaf(8, 301)]
    for ignored in (40, 96):
        labels = torch.randint(301, (96,)).masked_fill(torch.arange(96) < ignored, -100)
        for tangent in map(torch.tensor, (torch.inf, -torch.inf, torch.nan)):
            got, want = (
                torch.autograd.grad(f(*args, labels), args, tangent) for f in (planned, function)
            )
            torch.testing.assert_close(got, want, equal_nan=True)
    assert loops.count == 1


def test_summed_steps_without_labels_have_no_gradient():
    def function(w, batches, labels):
        return sum(labelled(x @ w, labels) for x in batches)

    w, batches, labels = leaf(8, 31), list(torch.randn(3, 9, 8)), torch.full((9,), -100)
    (compiled(function)(w, batches, labels) / (labels >= 0).sum()).backward()
    assert torch.equal(w.grad, torch.zeros_like(w))


PARTS = ["real", "imag"]
STEPS = [
    lambda rng, x, w: x @ w[: x.shape[-1], : rng.choice([6, 24, 40])],
    lambda rng, x, w: F.linear(x, w[: rng.choice([6, 40]), : x.shape[-1]]).tanh(),
    lambda rng, x, w: (x @ x.mT / 8).softmax(-1) @ x,
    lambda rng, x, w: x.transpose(*rng.sample(range(3), 2)).sin(),
    lambda rng, x, w: x - x.mean(rng.randrange(3), keepdim=True),
    lambda rng, x, w: x.softmax(rng.randrange(3)) * 4,
    lambda rng, x, w: x.narrow(dim := rng.randrange(3), 1, x.shape[dim] - 1).cos(),
    lambda rng, x, w: F.pad(x, rng.choice([(0, 1), (0, 0, 2, 0), (0, 0, 0, 0, 1, 1)]))[..., :40],
    lambda rng, x, w: x.reshape(x.shape[1], x.shape[0], -1).relu() + torch.arange(x.shape[-1]) / 9,
    lambda rng, x, w: x * (x @ w[: x.shape[-1], :1]).sigmoid() + x.sum(0),
    lambda rng, x, w: getattr(torch.fft.fft(x, dim=rng.randrange(3)), rng.choice(PARTS)) / 3,
    lambda rng, x, w: torch.view_as_real(torch.fft.rfft(x)).flatten(-2)[..., 1:40].sin(),
    lambda rng, x, w: torch.view_as_complex(torch.stack([x, x.cos()], -1)).exp().imag.tanh(),
]


@pytest.mark.parametrize("seed", range(int(os.environ.get("LOWTIDE_TEST_SEEDS", "20"))))
def test_random_programs(seed, loops):
    def function(x, w):
        rng = random.Random(seed)
        for _ in range(7):
            x = rng.choice(STEPS[:3] if rng.random() < 0.3 else STEPS)(rng, x, w / 5)
        return x.sum(rng.choice([0, 1, 2, None, None]))

    loops.above(random.Random(seed).choice([100, 400, 1000]))
    args = leaf(8, 12, 10), leaf(60, 60)
    assert_agrees(support.traced(function, *args), *args, tolerance=1e-3)


@pytest.mark.parametrize("returns_logits", [False, True])
@pytest.mark.usefixtures("library_products")
def test_the_planner_streams_logits_by_itself(returns_logits, monkeypatch):
    monkeypatch.delenv("LOWTIDE_CHECK")
    model, x = Head(16, 4096, returns_logits), leaf(2048, 16)
    planned, labels = compiled(model, budget="min"), torch.randint(4096, (2048,))

    def step():
        (planned(x, labels)[0] if returns_logits else planned(x, labels)).backward()

    step()
    model.zero_grad()
    peak, plan, logits = memory_use(step)[0], lowtide.plans()[0], 2048 * 4096 * 4
    assert peak <= plan.peak_bytes - plan.library_bytes + 4096
    assert peak < logits * (1.05 if returns_logits else 0.1)


@pytest.mark.parametrize("activation", [F.relu, F.relu6, lambda x: F.leaky_relu(x, 0.1)])
def test_a_mask_is_saved_as_bits(activation, each_target):
    def function(x, w):
        return activation(x @ w * 4).sum(0)

    x, w, held = leaf(1000, 8), leaf(8, 256), []
    assert_agrees(function, x, w, budget="1GiB")
    planned = compiled(function, budget="1GiB")
    assert memory_use(lambda: held.append(planned(x, w)))[1] < 1.25 * 1000 * 256 / 8


def test_eager_dropout_masks_are_saved_as_bits():
    def function(x):
        return torch.native_dropout(x, 0.5, True)[0].sum(0)

    x, held = leaf(1024, 256), []
    assert_agrees(function, x, rng="eager")
    planned = compiled(function, rng="eager")
    assert memory_use(lambda: held.append(planned(x)))[1] < 1.25 * x.numel() / 8


@pytest.mark.parametrize(("side", "width"), [(16, 1), (18, 2), (256, 2), (258, 4)])
def test_pooling_indices_take_the_fewest_bytes(side, width, each_target):
    def function(x):
        return F.max_pool2d(x, 2).square().sum((2, 3))

    x, held = leaf(1, -(-(2**17) // side**2), side, side), []
    assert_agrees(function, x, budget="1GiB")
    planned = compiled(function, budget="1GiB")
    assert memory_use(lambda: held.append(planned(x)))[1] < x.numel() / 4 * (4 + width + 0.5)


def test_an_autocast_weight_is_saved_once_however_often_it_is_used():
    def function(x, w):
        with torch.autocast(x.device.type, torch.bfloat16):
            for _ in range(4):
                x = (x @ w / 16).tanh()
        return x.float()

    x, w, held = leaf(2, 256), leaf(256, 256), []
    assert_agrees(function, x, w, tolerance=0.03, budget="1GiB")
    planned = compiled(function, budget="1GiB")
    assert memory_use(lambda: held.append(planned(x, w)))[1] < 1.25 * w.numel() * 2


def rotate(x, turns):
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(turns), turns.detach())).flatten(
        -2
    )


def filter_low(x, turns):
    return torch.fft.irfft(torch.fft.rfft(x)[..., 1:9] * turns[:, :8], x.shape[-1])


def mix_parts(x, turns):
    spectrum = torch.fft.fft(x)
    return spectrum.real * spectrum.imag.roll(1, -1) + spectrum.imag[..., :1] * turns[:, :1]


def read_bits(x, turns):
    halves = x.detach().view(torch.int16)[..., 1::2] > 16000
    return x * halves + (x.detach().view(torch.int32) < 0) * turns[:, :1]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("middle", [rotate, filter_low, mix_parts, read_bits])
def test_values_that_are_read_as_another_type_are_streamed(middle, dynamic, each_target, loops):
    def block(x, up, turns, down):
        return middle(x @ up, turns).tanh() @ down

    def count(limit, held=0):
        loops.above(limit, held)
        assert_agrees(block, *args, dynamic=dynamic, budget="min")
        return lowtide.plans()[-1].peak_bytes - lowtide.plans()[-1].library_bytes

    args = leaf(38, 5, 4), leaf(4, 512), leaf(5, 256), leaf(512, 3)
    whole, short, _ = count(0), count(6000), count(6000, 50_000)
    # Half of a symbolic width is a symbol of its own, so only some of these can be cut.
    assert short < whole / 2 or dynamic
