"""Seeded random networks over an image, over the edges of a graph, or along a sequence.

They run in fp64, where no rounding error comes near a branch, so every gradient must agree closely.
"""

import random

import torch
import torch.nn.functional as F
from torch import nn


class Chain(nn.Module):
    """Steps that are drawn one by one on a real value, so that each fits what came before."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.rng, self.steps, self.parts = random.Random(seed), [], nn.ModuleList()

    def own(self, module):
        self.parts.append(module.double())
        return module

    def grow(self, x, kinds):
        for kind in kinds:
            self.steps.append(kind(self, x))
            with torch.no_grad():
                x = self.steps[-1](x)
        return x

    def forward(self, x):
        for step in self.steps:
            x = step(x)
        return x


def layer(name, x):
    return getattr(nn, f"{name}{x.dim() - 2}d")


def convolve(net, x, width=None):
    rng, least = net.rng, min(x.shape[2:])
    size, dilation = rng.choice([1, 2, 3, 3, 4]), rng.choice([1, 1, 2])
    size, dilation = (size, dilation) if least > 7 else (1, 1)
    stride, groups = rng.choice([1, 1, 2]) if least > 11 else 1, 2 - x.shape[1] % 2
    mode = rng.choice(["zeros", "zeros", "zeros", "reflect", "replicate"])
    settings = size, stride, rng.randint(0, min(size - 1, 2)), dilation, rng.choice([1, 1, groups])
    made = width or rng.choice([6, 8, 12])
    return net.own(layer("Conv", x)(x.shape[1], made, *settings, rng.random() < 0.7, mode))


def transpose(net, x):
    size, stride = net.rng.choice([(2, 2), (3, 1), (3, 2), (4, 2), (1, 2)])
    stride = stride if x.numel() < 30_000 else 1
    padding, added = net.rng.randint(0, size // 2), net.rng.randrange(stride)
    return net.own(layer("ConvTranspose", x)(x.shape[1], 6, size, stride, padding, added))


def pool(net, x):
    size, stride, padding = net.rng.choice([(2, 2, 0), (3, 2, 1), (3, 1, 1), (2, 1, 0), (3, 3, 0)])
    kind, ceil_mode = net.rng.choice(["MaxPool", "AvgPool"]), net.rng.random() < 0.3
    if min(x.shape[2:]) < 8:
        return torch.tanh
    return layer(kind, x)(size, stride, padding, ceil_mode=ceil_mode)


def upsample(net, x):
    smooth = ["linear", "bilinear", "trilinear"][x.dim() - 3]
    mode = net.rng.choice(["nearest", smooth, "bicubic" if x.dim() == 4 else smooth])
    factor = net.rng.choice([2, 2, 3]) if x.numel() < 20_000 else 1
    return nn.Upsample(scale_factor=factor, mode=mode)


def pad(net, x):
    widths = [net.rng.randint(0, 2) for _ in range(2 * x.dim() - 4)]
    mode = net.rng.choice(["constant", "constant", "reflect", "replicate"])
    value = net.rng.choice([0, 0.5]) if mode == "constant" else None
    return torch.tanh if min(x.shape[2:]) < 3 else lambda x: F.pad(x, widths, mode, value)


def crop(net, x):
    ends = [slice(net.rng.randint(0, 2), n - net.rng.randint(0, 1)) for n in x.shape[2:]]
    return torch.tanh if min(x.shape[2:]) < 8 else lambda x: x[(..., *ends)]


def normalize(net, x):
    width = x.shape[1]
    kinds = [
        layer("BatchNorm", x)(width),
        layer("InstanceNorm", x)(width, affine=True),
        nn.GroupNorm(2 - width % 2, width),
    ]
    return nn.Sequential(net.own(net.rng.choice(kinds)), nn.LeakyReLU(0.1))


def activate(net, _):
    return net.rng.choice(
        [
            F.relu,
            F.silu,
            lambda x: x * torch.rsqrt(x.square().mean(1, keepdim=True) + 1e-3),
            lambda x: x * x.amax(1, keepdim=True).sigmoid(),
            lambda x: x.softmax(1),
        ]
    )


def skip(net, x):
    first, second = (net.own(layer("Conv", x)(x.shape[1], x.shape[1], 3, padding=1)) for _ in "ab")
    if net.rng.random() < 0.5:
        return lambda x: x + second(F.silu(first(x)))
    return lambda x: torch.cat([x, second(first(x).tanh())], 1)


def draw_image(seed):
    net = Chain(seed)
    rng = net.rng
    sides = rng.choice([[400], [60, 20], [20, 60], [48, 32], [40, 8, 8]])
    sizes = rng.choice([1, 1, 2]), 2, *(side + rng.choice([0, 0, 1, 3]) for side in sides)
    x = torch.randn(sizes, dtype=torch.float64, requires_grad=rng.random() < 0.5)
    kinds = [convolve, convolve, transpose, pool, upsample, pad, crop, normalize, activate, skip]
    net.grow(x, [lambda net, x: convolve(net, x, 12), *rng.choices(kinds, k=rng.randint(2, 5))])
    if rng.random() < 0.5:
        net.steps.append(lambda x: x.square().mean())
    return net, x


def send(net, x):
    """Gathers, a network over the edges, and a sum, mean, extreme or softmax at each node."""
    rng, (nodes, width) = net.rng, x.shape
    source, target = torch.randint(nodes - 1, (2, rng.randint(700, 1500)))  # One node has no edge.
    gather = rng.choice(
        [
            lambda x, at: x[at],
            lambda x, at: x.index_select(0, at),
            lambda x, at: x.gather(0, at[:, None].expand(-1, x.shape[1])),
        ]
    )
    network = net.own(nn.Sequential(nn.Linear(2 * width, 24), nn.SiLU(), nn.Linear(24, width)))
    places, way = target[:, None].expand(-1, width), rng.randrange(6)
    reduce, keeps = rng.choice(["sum", "mean", "amax", "amin"]), rng.random() < 0.3

    def step(x):
        messages = network(torch.cat([gather(x, source), gather(x, target)], 1))
        start = x if keeps else torch.zeros_like(x)
        if way == 0:
            return start.index_add(0, target, messages).tanh()
        if way == 1:
            return start.index_put((target,), messages, accumulate=True).tanh()
        if way == 2:
            top = torch.zeros_like(x).scatter_reduce(
                0, places, messages, "amax", include_self=False
            )
            shares = (messages - gather(top, target)).exp()
            total = torch.zeros_like(x).scatter_add(0, places, shares)
            return start.index_add(0, target, shares / gather(total, target) * gather(x, source))
        return start.scatter_reduce(0, places, messages, reduce, include_self=keeps).tanh()

    return step


def draw_graph(seed):
    net = Chain(seed)
    x = torch.randn(40, 8, dtype=torch.float64, requires_grad=net.rng.random() < 0.5)
    net.grow(x, [send] * net.rng.randint(1, 3))
    if net.rng.random() < 0.5:
        net.steps.append(lambda x: x.square().mean())
    return net, x


def scan(net, _):
    return net.rng.choice(
        [
            lambda x: x.cumsum(1) / 4,
            lambda x: x.logcumsumexp(1),
            lambda x: x.sigmoid().cumprod(1),
            lambda x: x.cummax(1).values,
            lambda x: x * x[..., 0].cumsum(1).tanh()[..., None],
        ]
    )


def recur(net, x):
    cell = net.own(nn.GRUCell(x.shape[2], x.shape[2]))

    def step(x):
        states = [None]
        for part in x.unbind(1):
            states.append(cell(part, states[-1]))
        return torch.stack(states[1:], 1)

    return step


def attend(net, x):
    project = net.own(nn.Linear(x.shape[2], 3 * x.shape[2]))

    def step(x):
        q, k, v = project(x).chunk(3, -1)
        return x + F.pad(q @ k.mT / 4, (1, 0)).softmax(-1)[..., 1:] @ v

    return step


def mix(net, x):
    width = x.shape[2]
    block = net.own(nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU()))
    return lambda x: x + block(x)


def draw_sequence(seed):
    net = Chain(seed)
    rng = net.rng
    x = torch.randn(rng.randint(50, 90), 4, 16, dtype=torch.float64)
    net.grow(x, [mix, *rng.choices([scan, scan, recur, attend, mix], k=rng.randint(2, 4))])
    net.steps.append(
        rng.choice(
            [
                lambda x: x.mean(1),
                lambda x: x.square().mean(),
                lambda x: (x.mean(1) @ x[:, 0].T).log_softmax(0).diagonal().mean(),
            ]
        )
    )
    return net, x


KINDS = {"image": draw_image, "graph": draw_graph, "sequence": draw_sequence}
