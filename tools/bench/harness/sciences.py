"""Architectures from beyond text and photographs: volumes, proteins, points, fields and clicks."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class VolumeNet(nn.Module):
    """A 3-D U-Net with instance norm, which goes up by transposed convolutions."""

    def __init__(self, widths: tuple[int, ...] = (16, 32, 64)) -> None:
        super().__init__()

        def block(given: int, made: int, stride: int = 1) -> nn.Module:
            convolution = nn.Conv3d(given, made, 3, stride, 1)
            return nn.Sequential(convolution, nn.InstanceNorm3d(made, affine=True), nn.LeakyReLU())

        pairs = list(zip(widths[:0:-1], widths[-2::-1], strict=True))
        self.down = nn.ModuleList(map(block, (1, *widths), widths, (1, *[2] * len(pairs))))
        self.rise = nn.ModuleList(nn.ConvTranspose3d(deep, skip, 2, 2) for deep, skip in pairs)
        self.up = nn.ModuleList(block(2 * skip, skip) for _, skip in pairs)
        self.head = nn.Conv3d(widths[0], 4, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = [x := block(x) for block in self.down][:-1]
        for rise, block in zip(self.rise, self.up, strict=True):
            x = block(torch.cat([rise(x), skips.pop()], 1))
        return self.head(x)  # type: ignore[no-any-return]


class PairBlock(nn.Module):
    """A block of a protein's pair stack: a triangle update, triangle attention and a transition."""

    def __init__(self, width: int = 64, heads: int = 4) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(4))
        self.edges, self.update, self.project, self.merge, self.widen, self.narrow = (
            nn.Linear(width * a, width * b)
            for a, b in ((1, 5), (1, 1), (1, 4), (1, 1), (1, 4), (4, 1))
        )
        self.bias = nn.Linear(width, heads, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        a, of_a, b, of_b, gate = self.edges(self.norms[0](x)).chunk(5, -1)
        triangles = torch.einsum("ikc,jkc->ijc", a * of_a.sigmoid(), b * of_b.sigmoid())
        x = x + gate.sigmoid() * self.update(self.norms[1](triangles))
        *parts, gate = self.project(pairs := self.norms[2](x)).chunk(4, -1)
        bias = self.bias(pairs).permute(2, 0, 1)
        query, key, value = (part.unflatten(-1, (len(bias), -1)).transpose(1, 2) for part in parts)
        weights = (query @ key.mT * query.shape[-1] ** -0.5 + bias).softmax(-1)
        x = x + self.merge(gate.sigmoid() * (weights @ value).transpose(1, 2).flatten(2))
        return x + self.narrow(self.widen(self.norms[3](x)).relu())  # type: ignore[no-any-return]


class EdgeConvolution(nn.Module):
    """A layer for point clouds, which takes the greatest message from each point's neighbours."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.mix, self.norm = nn.Linear(2 * width, width), nn.LayerNorm(width)

    def forward(self, x: Tensor, neighbours: Tensor) -> Tensor:
        others = x[torch.arange(len(x), device=x.device)[:, None, None], neighbours]
        own = x[:, :, None].expand_as(others)
        messages = self.norm(self.mix(torch.cat([own, others - own], -1)))
        return F.leaky_relu(messages, 0.2).max(2).values


class RadianceField(nn.Module):
    """A network of sines over points along rays, whose colours are blended by their densities."""

    def __init__(self, width: int = 128, octaves: int = 10) -> None:
        super().__init__()
        self.frequencies = nn.Buffer(2.0 ** torch.arange(octaves))
        self.layers = nn.ModuleList(nn.Linear(n, width) for n in (6 * octaves, *[width] * 3))
        self.head = nn.Linear(width, 4)

    def forward(self, x: Tensor) -> Tensor:
        angles = (x[..., None] * self.frequencies).flatten(-2)
        x = torch.cat([angles.sin(), angles.cos()], -1)
        for layer in self.layers:
            x = (3 * layer(x)).sin()
        colour, density = self.head(x).split([3, 1], -1)
        depth = F.softplus(density) / x.shape[1]
        weights = (1 - (-depth).exp()) * (depth - depth.cumsum(1)).exp()
        return (weights * colour.sigmoid()).sum(1)  # type: ignore[no-any-return]


class FourierLayer(nn.Module):
    """A layer of a neural operator, which mixes the channels of a field's lowest modes."""

    def __init__(self, width: int = 32, modes: int = 12) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width, width, modes, modes, 2) / width)
        self.local = nn.Conv2d(width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        weight = torch.view_as_complex(self.weight)
        low = torch.fft.rfft2(x.float())[..., : weight.shape[-2], : weight.shape[-1]]
        mixed = torch.einsum("bixy,ioxy->boxy", low, weight)
        return F.gelu(torch.fft.irfft2(mixed, x.shape[-2:]) + self.local(x))


class Recommender(nn.Module):
    """Embeddings of categories, which a cross network multiplies with each other."""

    def __init__(self, fields: int = 24, rows: int = 2000, width: int = 32, rank: int = 64) -> None:
        super().__init__()
        self.table = nn.Embedding(fields * rows, width)
        self.starts = nn.Buffer(rows * torch.arange(fields))
        self.crosses = nn.ModuleList(
            nn.Sequential(nn.Linear(fields * width, rank), nn.Linear(rank, fields * width))
            for _ in range(3)
        )
        self.head = nn.Linear(fields * width, 1)

    def forward(self, categories: Tensor, clicks: Tensor) -> Tensor:
        x = first = self.table(categories + self.starts).flatten(1)
        for cross in self.crosses:
            x = x + first * cross(x)
        return F.binary_cross_entropy_with_logits(self.head(x)[:, 0], clicks)
