"""Jobs that the planner cuts by samples, edges and space: eager's results in far less memory."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowtide
import support
from long_programs import KINDS
from loops import Loops
from support import assert_agrees, assert_same, compiled, leaf, memory_use, run_step


def assert_shrinks(model, *args, by, tolerance=1e-4):
    """The peak is a real step's, and is within the plan."""
    twin = compiled(copy.deepcopy(model), budget="min")
    assert_same(run_step(twin, args, {}), run_step(model, args, {}), tolerance)
    peak, eager = (memory_use(lambda f=f: run_step(f, args, {}))[0] for f in (twin, model))
    assert peak <= lowtide.plans()[-1].peak_bytes + 2**20
    assert peak * by < eager


class Encoder(nn.Module):
    def __init__(self, dropout=0.0, is_symmetric=False):
        super().__init__()
        layer = nn.TransformerEncoderLayer(32, 2, 64, dropout, "gelu", batch_first=True)
        self.embed, self.layers = nn.Embedding(50, 32), nn.TransformerEncoder(layer, 3)
        self.is_symmetric = is_symmetric

    def forward(self, queries, documents):
        left, right = (
            F.normalize(self.layers(self.embed(t)).mean(1)) for t in (queries, documents)
        )
        scores, wanted = 5 * left @ right.T, torch.arange(len(left))
        loss = F.cross_entropy(scores, wanted)
        return loss + F.cross_entropy(scores.T, wanted) if self.is_symmetric else loss


@pytest.mark.parametrize("is_symmetric", [False, True])
def test_an_encoder_runs_by_samples(is_symmetric):
    assert_shrinks(Encoder(0.0, is_symmetric), *torch.randint(50, (2, 250, 24)), by=15)


def test_dropout_does_not_depend_on_the_samples_in_a_tile(monkeypatch, tmp_path):
    model, texts, loops = Encoder(0.2), torch.randint(50, (2, 30, 8)), Loops(monkeypatch, tmp_path)
    found = []
    for limit, held in (0, 0), (2000, 20_000):
        loops.above(limit, held)
        found.append(run_step(compiled(copy.deepcopy(model)), texts, {}))
    assert loops.count >= 4
    assert_same(*found)


def test_a_tile_of_one_sample_makes_values_again(monkeypatch, tmp_path):
    layers = nn.Sequential(*(m for _ in range(16) for m in (nn.Linear(16, 16), nn.Tanh())))
    model = nn.Sequential(layers, nn.AdaptiveAvgPool1d(1))
    x, loops, peaks = torch.randn(8, 16, 256).mT.contiguous(), Loops(monkeypatch, tmp_path), []
    scale = torch.rand(8, 1, 1)
    for held in 100_000, 10_000:
        loops.above(4096, held)
        assert_agrees(lambda x, scale: model(x * scale).sum(1), leaf(*x.shape), scale)
        peaks.append(lowtide.plans()[-1].peak_bytes - lowtide.plans()[-1].library_bytes)
    assert peaks[1] < peaks[0]


class Messages(nn.Module):
    def __init__(self, reduce):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(128, 64), nn.SiLU(), nn.Linear(64, 64))
        self.reduce, (self.source, self.target) = reduce, torch.randint(100, (2, 20_000))

    def forward(self, x):
        messages = self.net(torch.cat([x[self.source], x[self.target]], 1))
        places, zeros = self.target[:, None].expand_as(messages), torch.zeros_like(x)
        if self.reduce != "softmax":
            return zeros.scatter_reduce(0, places, messages, self.reduce, include_self=False)
        top = zeros.scatter_reduce(0, places, messages.detach(), "amax", include_self=False)
        shares = (messages - top[self.target]).exp()
        shares = shares / zeros.index_add(0, self.target, shares)[self.target]
        return zeros.index_add(0, self.target, shares * x[self.source])


@pytest.mark.parametrize("reduce", ["sum", "mean", "amax", "softmax"])
def test_messages_run_by_edges(reduce):
    assert_shrinks(Messages(reduce).double(), leaf(100, 64, dtype=torch.float64), by=12)


class UNet(nn.Module):
    def __init__(self, axes, norm):
        super().__init__()
        convolve, transpose = (getattr(nn, f"{name}{axes}d") for name in ("Conv", "ConvTranspose"))
        self.encode = nn.Sequential(convolve(1, 16, 3, padding=1), norm(16), nn.SiLU())
        pool, below = getattr(nn, f"MaxPool{axes}d")(2), convolve(16, 8, 3, padding=2, dilation=2)
        self.below = nn.Sequential(pool, below, nn.SiLU(), transpose(8, 16, 2, 2))
        self.decode = nn.Sequential(convolve(32, 16, 3, padding=1), nn.SiLU(), convolve(16, 1, 1))

    def forward(self, x):
        skipped = self.encode(x)
        return (self.decode(torch.cat([self.below(skipped), skipped], 1)) - x).square().mean()


@pytest.mark.parametrize(
    ("sizes", "norm"),
    [
        ((1, 1, 60_000), nn.Identity),
        ((2, 1, 400, 100), nn.BatchNorm2d),
        ((1, 1, 500, 120), lambda width: nn.GroupNorm(4, width)),
        ((1, 1, 200, 20, 16), nn.InstanceNorm3d),
    ],
)
def test_a_unet_runs_in_strips(sizes, norm):
    assert_shrinks(UNet(len(sizes) - 2, norm), torch.randn(sizes), by=2.5, tolerance=2e-3)


@pytest.mark.parametrize(("kind", "seed"), [("image", 0), ("image", 3), ("graph", 2)])
def test_on_a_gpus_kernels(kind, seed, monkeypatch, tmp_path):
    monkeypatch.setattr(support, "DEFAULTS", support.DEFAULTS or {"target": "emulated-cuda"})
    (net, x), (twin, _), loops = KINDS[kind](seed), KINDS[kind](seed), Loops(monkeypatch, tmp_path)
    loops.above(1500, held=6000)
    assert_same(run_step(compiled(twin), [x], {}), run_step(net, [x], {}), tolerance=1e-9)
    assert loops.count > 0


class Padded(nn.Module):
    def forward(self, q, k):
        return F.pad(q @ k.mT, (1, 0)).softmax(-1)[..., 1:] @ k


class Blank(nn.Module):
    def forward(self, q, k):
        return (q @ k.mT).log_softmax(-1)[..., 0].cumsum(-1)


@pytest.mark.parametrize("model", [Padded(), Blank()], ids=["pad", "slice"])
def test_a_region_goes_through(model):
    assert_shrinks(model, leaf(8, 400, 8), leaf(8, 500, 8), by=8)


@pytest.mark.parametrize("way", ["scatter_add", "index_add"])
def test_a_scatter_of_halves_rounds_once(way, monkeypatch, tmp_path):
    def total(x, places):
        places = places if way == "index_add" else places[:, None].expand_as(x)
        return getattr(x[:2], way)(0, places, x.tanh().sign())

    loops, places = Loops(monkeypatch, tmp_path), torch.arange(8192) % 2
    loops.above(256, held=16)
    found = compiled(total)(torch.full((8192, 1), 32, dtype=torch.bfloat16), places)
    assert loops.count == 1 and (found == 4096 + 32).all()


def test_images_of_changing_sizes_keep_to_a_budget():
    layers = [m for n in (1, 32, 32) for m in (nn.Conv2d(n, 32, 3, padding=1), nn.SiLU())]
    model = nn.Sequential(*layers, nn.Conv2d(32, 1, 3, stride=2))
    twin = compiled(copy.deepcopy(model), budget="20MiB")
    counts = []
    for sides in (400, 200), (390, 210), (380, 190), (380, 190):
        model.zero_grad(), twin.zero_grad()
        x = torch.randn(1, 1, *sides)
        assert_same(run_step(twin, [x], {}), run_step(model, [x], {}), 1e-3)
        counts.append(len(lowtide.plans()))
    assert counts == [1, 2, 3, 3] and all(p.peak_bytes <= 20 * 2**20 for p in lowtide.plans())


@pytest.mark.parametrize("batch", [1, 2])
def test_a_volume_with_one_channel_out_holds_no_more_than_eager(batch):
    layers = nn.Conv3d(4, 16, 3, padding=1), nn.SiLU(), nn.Conv3d(16, 1, 3, padding=1)
    model, x = nn.Sequential(*layers), torch.randn(batch, 4, 96, 64, 8)
    twin = compiled(copy.deepcopy(model))
    assert_same(run_step(twin, [x], {}), run_step(model, [x], {}), 1e-3)
    peak, eager = (memory_use(lambda f=f: run_step(f, [x], {}))[0] for f in (twin, model))
    assert peak <= eager
