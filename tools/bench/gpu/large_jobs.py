"""Train jobs that no card holds whole on the dry GPU: a video, a volume, a crystal and a batch.

    tools/run python -m bench.gpu.large_jobs [JOB ...]

`wan` needs diffusers. Each job takes two steps on a card of its size, with one
line changed. The exit status is 1 if one does not fit.
"""

import argparse
import importlib
import json
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor, nn

import lowtide
from bench.harness import dry_gpu
from bench.harness.tables import Table

GIB = 2**30
ARCHITECTURE = 80


class Job(NamedTuple):
    """A loss with its arguments, and the size of the card that it is to train on."""

    model: nn.Module
    loss: Callable[..., Tensor]
    args: tuple[Tensor, ...]
    gibibytes: int


def wan(frames: int = 81) -> Job:
    """The gradient of a loss on the decoded video, for the latents."""
    vae = importlib.import_module("diffusers").AutoencoderKLWan().bfloat16().requires_grad_(False)
    latents = torch.randn(1, 16, frames // 4 + 1, 60, 104, dtype=torch.bfloat16, requires_grad=True)
    return Job(vae, lambda z: vae.decode(z).sample.float().square().mean(), (latents,), 24)


class UNet(nn.Module):
    """One stage of nnU-Net, around the stages below it."""

    def __init__(self, taken: int, widths: list[int], stride: int = 1) -> None:
        super().__init__()

        def block(taken: int, stride: int) -> nn.Module:
            first, second = nn.Conv3d(taken, width, 3, stride, 1), nn.Conv3d(width, width, 3, 1, 1)
            norms = (nn.InstanceNorm3d(width, affine=True) for _ in range(2))
            return nn.Sequential(
                first, next(norms), nn.LeakyReLU(), second, next(norms), nn.LeakyReLU()
            )

        width, *rest = widths
        self.encode, self.below = block(taken, stride), UNet(width, rest, 2) if rest else None
        if rest:
            self.up, self.decode = nn.ConvTranspose3d(rest[0], width, 2, 2), block(2 * width, 1)

    def forward(self, x: Tensor) -> Any:
        x = self.encode(x)
        return self.decode(torch.cat([self.up(self.below(x)), x], 1)) if self.below else x


def nnunet(sides: tuple[int, ...] = (384, 512, 512)) -> Job:
    """Six stages, with cross-entropy and Dice over three classes."""
    net = nn.Sequential(UNet(1, [32, 64, 128, 256, 320, 320]), nn.Conv3d(32, 3, 1))

    def loss(volume: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            logits = net(volume).float()
        found, wanted = (
            logits.softmax(1),
            labels[:, None] == torch.arange(3, device="cuda").view(3, 1, 1, 1),
        )
        dice = 2 * (found * wanted).sum((2, 3, 4)) / (found + wanted).sum((2, 3, 4))
        return F.cross_entropy(logits, labels) - dice.mean()  # type: ignore[no-any-return]

    return Job(net, loss, (torch.randn(1, 1, *sides), torch.randint(3, (1, *sides))), 24)


class Interaction(nn.Module):
    """As in MACE: a product of a neighbour's features with the edge's direction, along paths that a
    radial network weighs, summed at each atom and then multiplied with itself.
    """

    def __init__(self, channels: int, taken: int, paths: int, made: int) -> None:
        super().__init__()
        hidden = [m for n in (8, 64, 64) for m in (nn.Linear(n, 64, bias=False), nn.SiLU())]
        self.radial = nn.Sequential(*hidden, nn.Linear(64, paths * channels, bias=False))
        self.coupling = nn.Buffer(torch.randn(16, taken * made))
        self.path = nn.Buffer(F.one_hot(torch.arange(made) % paths, paths).float())
        self.mix, self.gather = nn.Linear(channels, channels), nn.Linear(made, 16)
        self.contractions = nn.Parameter(torch.randn(4, 16, 16, 16) / 64)

    def forward(self, x: Tensor, basis: Tensor, harmonics: Tensor, edges: Tensor) -> Tensor:
        coupled = (harmonics @ self.coupling).view(len(basis), x.shape[1], -1)
        weights = self.path @ self.radial(basis).view(len(basis), -1, x.shape[2])
        messages = coupled.mT @ x[edges[0]] * weights
        summed = messages.new_zeros(len(x), *messages.shape[1:]).index_add(0, edges[1], messages)
        a = self.gather(self.mix(summed / 64).mT)
        return torch.einsum("mijk,nck,ncj,nci->nmc", self.contractions, a, a, a)


def forces(atoms: int = 10_000, neighbours: int = 96, channels: int = 128) -> Job:
    layers = nn.ModuleList([Interaction(channels, 1, 4, 16), Interaction(channels, 4, 10, 40)])
    model = nn.ModuleList([nn.Embedding(89, channels), layers, nn.Linear(channels, 1)])

    def loss(places: Tensor, kinds: Tensor, edges: Tensor, wanted: Tensor) -> Tensor:
        offsets = places[edges[0]] - places[edges[1]]
        lengths = offsets.norm(dim=1, keepdim=True)
        basis = (lengths * torch.arange(1, 9, device="cuda")).sin() / lengths
        unit = F.pad(offsets / lengths, (1, 0), value=1)
        harmonics = (unit[:, None] * unit[:, :, None]).flatten(1)
        x, energy = model[0](kinds)[:, None], places.new_zeros(())
        for layer in layers:
            x = layer(x, basis, harmonics, edges)
            energy = energy + model[2](x[:, 0]).sum()
        (slopes,) = torch.autograd.grad(energy, places, create_graph=True)
        return (slopes + wanted).square().mean() + (energy / atoms).square()

    edges = torch.randint(atoms, (2, atoms * neighbours))
    places, wanted = torch.randn(atoms, 3, requires_grad=True), torch.randn(atoms, 3)
    return Job(model, loss, (places, torch.randint(89, (atoms,)), edges, wanted), 80)


def contrastive(pairs: int = 262_144) -> Job:
    bert = hf.BertModel(hf.BertConfig(), add_pooling_layer=False).train()

    def embed(ids: Tensor) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            return F.normalize(bert(input_ids=ids).last_hidden_state.mean(1), dim=-1)

    def loss(queries: Tensor, documents: Tensor) -> Tensor:
        scores = 20 * embed(queries) @ embed(documents).T
        return F.cross_entropy(scores, torch.arange(pairs, device="cuda"))

    return Job(bert, loss, tuple(torch.randint(500, (pairs, 128)) for _ in range(2)), 24)


JOBS: dict[str, Callable[..., Job]] = {f.__name__: f for f in (wan, nnunet, forces, contrastive)}


def run(name: str) -> list[Any]:
    warnings.simplefilter("error", lowtide.UnplannedWarning)
    with torch.device("cuda"):
        job = JOBS[name]()
    step, start = torch.compile(job.loss, backend="lowtide"), time.perf_counter()

    def train() -> None:
        for _ in range(2):
            job.model.zero_grad()
            step(*job.args).backward()

    with dry_gpu.capacity(job.gibibytes * GIB):
        peak = dry_gpu.measure(train)[0]
    plans = lowtide.plans()
    eager, seconds = sum(p.eager_peak_bytes for p in plans), sum(p.seconds for p in plans)
    return [job.gibibytes, eager / GIB, peak / GIB, seconds, time.perf_counter() - start]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*")
    parser.add_argument("--worker", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        print(json.dumps(run(args.worker)))
        return 0
    if unknown := set(args.jobs) - JOBS.keys():
        parser.error(f"there is no {unknown.pop()}; choose from {', '.join(JOBS)}")
    columns = "Card, GiB", "Eager, predicted", "Allocated", "Predicted step, s", "Dry run, s"
    table, fits = Table("Job", *columns), True
    for name in args.jobs or JOBS:
        try:
            figures = dry_gpu.ask(ARCHITECTURE, "bench.gpu.large_jobs", name)
            table.add(name, *(f"{figure:,.1f}" for figure in figures))
        except subprocess.CalledProcessError:
            table.add(name, *["failed"] * len(columns))
            fits = False
    table.print()
    return int(not fits)


if __name__ == "__main__":
    sys.exit(main())
