"""Train a Conformer on lengths that vary fourfold, beside eager, and follow the memory.

    tools/run python tools/bench/long_run.py [--steps 2000] [--budget lean]

Each allocation is replayed through a model of PyTorch's CUDA caching allocator, as if the model
were `--scale` times as large, since that allocator's pages would swamp a model that trains in
minutes. The exit status is 1 if a target is missed.
"""

import argparse
import random
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

import allocations
import lowtide
from allocations import Event
from caching_allocator import Block, CachingAllocator
from workloads import Conformer

BATCH, SHORTEST, LONGEST, LABELS = 4, 128, 512, 12
UNSCALED_BYTES = 4096  # Scalars and statistics stay small at any size.
MAX_COMPILES, MAX_GROWTH, MAX_RESERVED = 3, 1.01, 1.05
MIB = 2**20


@dataclass
class Run:
    setup: list[Event]
    steps: list[list[Event]]
    lengths: list[int]
    plans: list[lowtide.Plan]  # Of the training graph.


def train(budget: str | None, steps: int, evaluate_every: int, layers: int = 2) -> Run:
    torch.manual_seed(0)
    rng, built = random.Random(0), []
    setup = allocations.record(lambda: built.append(Conformer(layers, 64)))
    model: Callable[..., torch.Tensor] = built[0]
    optimizer = torch.optim.AdamW(built[0].parameters(), 1e-4, fused=True)
    if budget:
        model = torch.compile(model, backend="lowtide", options={"budget": budget})

    def step(index: int, length: int) -> None:
        scores = model(torch.randn(BATCH, length, 80)).transpose(0, 1)
        targets, lengths = torch.randint(1, 1024, (BATCH, LABELS)), (len(scores),) * BATCH
        loss = F.ctc_loss(scores, targets, lengths, (LABELS,) * BATCH)  # type: ignore[arg-type]
        del scores
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if (index + 1) % evaluate_every == 0:
            built[0].eval()
            with torch.no_grad():
                model(torch.randn(BATCH, rng.randint(SHORTEST, LONGEST), 80))
            built[0].train()

    # The lengths start short, which costs the most compiles, and the longest comes early.
    lengths = [SHORTEST + 1, SHORTEST, *(rng.randint(SHORTEST, LONGEST) for _ in range(steps - 2))]
    lengths[steps // 4] = LONGEST
    known = len(lowtide.plans())
    events = [allocations.record(partial(step, *pair)) for pair in enumerate(lengths)]
    return Run(setup, events, lengths, [p for p in lowtide.plans()[known:] if p.saved_bytes])


def find_peaks(run: Run) -> Iterator[int]:
    held = sum(event.bytes for event in run.setup)
    for events in run.steps:
        yield held + allocations.peak(events)
        held += sum(event.bytes for event in events)


def replay(run: Run, scale: int, *, expands: bool, is_tight: bool) -> tuple[int, int, int]:
    """The most bytes reserved, the most allocated, and those that outlast the last step."""
    allocator, reserved, allocated = CachingAllocator(is_tight), 0, 0
    live: dict[int, Block] = {}
    for index, events in enumerate([run.setup, *run.steps]):
        if index == 2 and expands:  # As Lowtide does once sizes are symbolic.
            allocator.expands = True
            allocator.empty_cache()
        for address, size, _ in events:
            if size > 0:
                live[address] = allocator.allocate(size * scale if size > UNSCALED_BYTES else size)
                reserved = max(reserved, allocator.reserved)
                allocated = max(allocated, allocator.allocated)
            elif address in live:
                allocator.free(live.pop(address))
    return reserved, allocated, allocator.allocated


def count_planned(run: Run, scale: int, lasting: int) -> int:
    plan = run.plans[-1]
    return lasting + scale * (plan.peak_bytes - plan.library_bytes + BATCH * LONGEST * 80 * 4)


def find_growth(run: Run) -> float:
    peaks, seen = list(find_peaks(run)), run.lengths.index(LONGEST) + 1
    return max(peaks[seen:]) / max(peaks[:seen])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--budget", default="auto")
    parser.add_argument("--scale", type=int, default=256)
    args = parser.parse_args()
    if args.steps < 12 or args.scale < 1:
        parser.error("--steps must be at least 12, and --scale at least 1")
    runs = {
        name: train(b, args.steps, 100) for name, b in (("eager", None), ("lowtide", args.budget))
    }

    print("| Run | Segments | Allocated, MiB | Reserved on a full device | With room to spare |")
    print("|---|---|--:|--:|--:|")
    for name, run in runs.items():
        for expands in (False, True):
            tight, allocated, lasting = replay(run, args.scale, expands=expands, is_tight=True)
            roomy, _, _ = replay(run, args.scale, expands=expands, is_tight=False)
            sizes = " | ".join(f"{size / MIB:,.0f}" for size in (allocated, tight, roomy))
            print(f"| {name} | {'expandable' if expands else 'ordinary'} | {sizes} |", flush=True)
    planned, growth = count_planned(run, args.scale, lasting), find_growth(run)
    print(f"\nThe plan is {planned / MIB:,.0f} MiB. Training took {len(run.plans)} compiles.")
    print(f"After the longest batch, the peak grew by {max(growth - 1, 0):.2%}.")
    return int(
        len(run.plans) > MAX_COMPILES or growth > MAX_GROWTH or tight > MAX_RESERVED * planned
    )


if __name__ == "__main__":
    sys.exit(main())
