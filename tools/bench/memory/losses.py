"""Losses over large logits, each written the plain way, beside eager.

    tools/run python -m bench.memory.losses [LOSS ...] [--batches 1 4] [--symbolic]

Memory is the peak of PyTorch's allocator beyond the gradients, as a share of one set of logits.
The exit status is 1 if a target is missed.
"""

import argparse
import itertools
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from bench.harness import allocations
from bench.harness.clock import seconds
from bench.harness.losses import LOSSES, Batch, make_batch
from bench.harness.tables import Table

MAX_SHARE, MAX_SLOWDOWN, MAX_ERROR = 1 / 8, 1.35, 1e-3
Loss = Callable[[Batch], Tensor | tuple[Tensor, ...]]


class Figures(NamedTuple):
    share: float
    seconds: float
    gradients: list[Tensor]


def measure(loss: Loss, batch: Batch, logits_bytes: int) -> Figures:
    trained = [tensor for tensor in batch if tensor.requires_grad]

    def step() -> None:
        for tensor in trained:
            tensor.grad = None
        result = loss(batch)
        (result[0] if isinstance(result, tuple) else result).backward()

    step()
    time = seconds(step, tries=2)
    for tensor in trained:
        tensor.grad = None
    peak = allocations.peak(allocations.record(step))
    gradients = [tensor.grad for tensor in trained if tensor.grad is not None]
    return Figures((peak - sum(each.nbytes for each in gradients)) / logits_bytes, time, gradients)


def compare(ours: Figures, theirs: Figures) -> float:
    """The largest difference in a gradient, relative to that gradient's largest element."""
    pairs = zip(ours.gradients, theirs.gradients, strict=True)
    return max(float((a - b).abs().max() / b.abs().max()) for a, b in pairs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("losses", nargs="*", help=f"by default, {', '.join(LOSSES)}")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--symbolic", action="store_true", help="of batch and length")
    parser.add_argument("--budget", default="lean")
    for name, usual in {"tokens": 2048, "width": 128, "words": 16384}.items():
        parser.add_argument(f"--{name}", type=int, default=usual)
    args = parser.parse_args()
    if unknown := set(args.losses) - LOSSES.keys():
        parser.error(f"there is no {unknown.pop()}; choose from {', '.join(LOSSES)}")

    table = Table("Loss", "Batch", "Eager's memory", "Lowtide's", "Time over eager's", "Error")
    holds = True
    for name, size in itertools.product(args.losses or LOSSES, args.batches):
        torch.compiler.reset()
        batch, elements = make_batch(name, size, args.tokens, args.width, args.words, args.symbolic)
        run = partial(measure, batch=batch, logits_bytes=4 * elements)
        options = {"budget": args.budget}
        eager = run(LOSSES[name])
        ours = run(torch.compile(LOSSES[name], backend="lowtide", options=options))
        error = compare(ours, eager)
        ratio = ours.seconds / eager.seconds
        shares = f"{eager.share:.2f}", f"{ours.share:.3f}"
        table.add(name, size, *shares, f"{ratio:.2f}", f"{error:.0e}")
        holds &= ours.share < MAX_SHARE and ratio <= MAX_SLOWDOWN and error <= MAX_ERROR
    table.print()
    return int(not holds)


if __name__ == "__main__":
    sys.exit(main())
