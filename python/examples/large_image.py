"""Train a denoiser with instance norm on one whole image, with no crops and so no seams."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

import lowtide

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--size", type=int, default=1024, help="pixels along a side")
side = parser.parse_args().size

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
net = nn.Sequential(
    nn.Conv2d(3, 32, 3, padding=1),
    nn.InstanceNorm2d(32, affine=True),
    nn.SiLU(),
    nn.Conv2d(32, 64, 3, stride=2, padding=1),
    nn.SiLU(),
    nn.ConvTranspose2d(64, 32, 2, stride=2),
    nn.SiLU(),
    nn.Conv2d(32, 3, 3, padding=1),
)
optimizer = torch.optim.AdamW(net.parameters())


@torch.compile(backend="lowtide", options={"budget": "min"})
def loss(noisy: torch.Tensor, clean: torch.Tensor) -> torch.Tensor:
    return F.mse_loss(net(noisy), clean)


clean = F.interpolate(torch.randn(1, 3, 8, 8), (side, side), mode="bicubic")
for _ in range(5):
    value = loss(clean + torch.randn_like(clean) / 4, clean)
    value.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"loss {value.item():.4f}")
print(lowtide.plans()[-1].explain())
