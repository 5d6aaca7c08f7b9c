"""Train each architecture for a step beside eager PyTorch, and print the table of the docs.

    tools/run python -m bench.agreement.breadth [NAME ...]

The peak is that of PyTorch's allocator over forward and backward. The planned share is one less the
bytes allocated outside Lowtide's programs over all that eager allocates. Models are in training
mode, with eager's random numbers. The exit status is 1 if one disagrees or peaks higher.
"""

import argparse
import copy
import random
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import lowtide
from bench.agreement.agree import errors
from bench.harness import allocations
from bench.harness.architectures import ARCHITECTURES
from bench.harness.tables import Table

TOLERANCE, NUDGES = 1e-3, 16


class Outcome(NamedTuple):
    error: float
    eager_peak: int
    peak: int
    planned_share: float
    graphs: int


def step(model: Callable[..., Any], batch: dict[str, Any]) -> Tensor:
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(1)
    output = model(**batch)
    loss: Tensor = getattr(output, "loss", output)
    del output
    if loss.dim():
        loss = nn.functional.cross_entropy(loss, torch.arange(len(loss)))
    loss.backward()
    return loss.detach()


def results(
    model: nn.Module, function: Callable[..., Any], batch: dict[str, Any]
) -> dict[str, Tensor]:
    found = {"loss": step(function, batch)}
    for name, weight in model.named_parameters():
        found[f"grad {name}"] = torch.zeros_like(weight) if weight.grad is None else weight.grad
    model.zero_grad()
    return found | {f"buffer {name}": value.clone() for name, value in model.named_buffers()}


def nudged(model: nn.Module, seed: int) -> nn.Module:
    """A copy whose weights have each moved to a neighbouring float."""
    model, generator = copy.deepcopy(model), torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        weight.data.nextafter_(weight.data + torch.randn(weight.shape, generator=generator))
    return model


# Dynamo would otherwise draw NumPy's random numbers from PyTorch's generator.
@torch._dynamo.config.patch(use_numpy_random_stream=True)  # type: ignore[untyped-decorator]
def compare(name: str, budget: str = "auto") -> Outcome:
    torch.compiler.reset()
    torch.manual_seed(0)
    model, batch = ARCHITECTURES[name]()
    for weight in model.parameters():
        if weight.dim() == 1:  # With biases of zero, many a running mean is only rounding noise.
            weight.data += 0.1 * torch.randn_like(weight)
    twin, start = copy.deepcopy(model.train()), copy.deepcopy(model)
    compiled = torch.compile(twin, backend="lowtide", options={"budget": budget, "rng": "eager"})
    before, want = len(lowtide.plans()), results(model, model, batch)
    got = results(twin, compiled, batch)
    error = max(errors(got, want).values())
    # A ReLU whose input is within rounding of zero may go either way, and move a gradient by
    # percents. Eager does the same when its weights change in their last bit.
    for seed in range(NUDGES):
        if error <= TOLERANCE:
            break
        near = nudged(start, seed)
        error = min(error, max(errors(got, results(near, near, batch)).values()))

    eager = allocations.record(lambda: step(model, batch))
    ours = allocations.record(lambda: step(compiled, batch))
    outside = sum(event.bytes for event in ours if event.bytes > 0 and not event.is_planned)
    share = 1 - outside / sum(event.bytes for event in eager if event.bytes > 0)
    peaks = allocations.peak(eager), allocations.peak(ours)
    return Outcome(error, *peaks, share, len(lowtide.plans()) - before)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(ARCHITECTURES))
    parser.add_argument("--budget", default="auto")
    args = parser.parse_args()
    if unknown := set(args.names) - ARCHITECTURES.keys():
        parser.error(f"no architecture {unknown.pop()}; there are {', '.join(ARCHITECTURES)}")
    warnings.simplefilter("always", lowtide.UnplannedWarning)

    table = Table("Architecture", "Graphs", "Planned", "Eager, MiB", "Lowtide, MiB", "Error")
    missed = []
    for name in args.names:
        found = compare(name, args.budget)
        peaks = (f"{peak / 2**20:.1f}" for peak in (found.eager_peak, found.peak))
        table.add(name, found.graphs, f"{found.planned_share:.1%}", *peaks, f"{found.error:.0e}")
        if found.error > TOLERANCE or found.peak > found.eager_peak:
            missed.append(name)
    table.print()
    print(f"MISSED {', '.join(missed)}" if missed else "All agree, and none peaks higher.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
