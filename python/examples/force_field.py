"""Fit a network over the pairs of atoms to forces, which are the slopes of its own energy."""

import argparse

import torch
from torch import nn

import lowtide

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--size", type=int, default=2000, help="atoms")
atoms = parser.parse_args().size

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
radial = nn.Sequential(nn.Linear(16, 128), nn.SiLU(), nn.Linear(128, 128))
readout = nn.Sequential(nn.Linear(128, 64), nn.SiLU(), nn.Linear(64, 1))
optimizer = torch.optim.AdamW([*radial.parameters(), *readout.parameters()])

places = (torch.rand(atoms, 3) * atoms ** (1 / 3)).requires_grad_()
neighbours = torch.cdist(places, places).topk(33, largest=False).indices[:, 1:]
own, other = torch.arange(atoms).repeat_interleave(32), neighbours.flatten()
springs = (places[own] - places[other]).square().sum() / 64
wanted = -torch.autograd.grad(springs, places)[0]


@torch.compile(backend="lowtide", options={"budget": "min"})
def loss(places: torch.Tensor) -> torch.Tensor:
    distances = (places[own] - places[other]).norm(dim=1, keepdim=True)
    messages = radial((distances - torch.linspace(0, 3, 16)).square().neg().exp())
    energy = readout(torch.zeros(atoms, 128).index_add(0, own, messages) / 32).sum()
    (slopes,) = torch.autograd.grad(energy, places, create_graph=True)
    return (slopes + wanted).square().mean()  # type: ignore[no-any-return]


for _ in range(5):
    value = loss(places)
    value.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"loss {value.item():.4f}")
print(lowtide.plans()[-1].explain())
