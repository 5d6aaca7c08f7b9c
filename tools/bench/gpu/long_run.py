"""Train a Conformer on lengths that vary fourfold, on the dry GPU, and follow the memory.

    tools/run python -m bench.gpu.long_run [--steps 2000] [--budget lean]

The exit status is 1 if a target is missed.
"""

import argparse
import json
import random
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass

import torch
import torch.nn.functional as F

import lowtide
from bench.harness import dry_gpu
from bench.harness.tables import Table
from bench.harness.workloads import Conformer

BATCH, SHORTEST, LONGEST, LABELS = 32, 512, 2048, 64
MAX_COMPILES, MAX_GROWTH, HEADROOM = 3, 1.01, 1.05
MIB = 2**20


@dataclass
class Run:
    allocated: int
    reserved: int  # With room to spare.
    growth: float  # Of the peak, after the longest batch.
    compiles: int  # Of the training graph.
    failed_at: int | None  # On a device of `HEADROOM` times what is allocated.


def train(budget: str | None, steps: int, evaluate_every: int = 100, layers: int = 4) -> Run:
    rng = random.Random(0)
    module = Conformer(layers, 512).cuda()
    optimizer = torch.optim.AdamW(module.parameters(), 1e-4, fused=True)
    model: Callable[..., torch.Tensor] = module
    if budget:
        model = torch.compile(module, backend="lowtide", options={"budget": budget})

    def step(index: int, length: int) -> int:
        scores = model(torch.randn(BATCH, length, 80, device="cuda")).transpose(0, 1)
        targets = torch.randint(1, 1024, (BATCH, LABELS), device="cuda")
        loss = F.ctc_loss(scores, targets, (len(scores),) * BATCH, (LABELS,) * BATCH)  # type: ignore[arg-type]
        del scores
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if (index + 1) % evaluate_every == 0:
            module.eval()
            with torch.no_grad():
                model(torch.randn(BATCH, rng.randint(SHORTEST, LONGEST), 80, device="cuda"))
            module.train()
        return torch.cuda.max_memory_allocated()

    # The lengths start short, which costs the most compiles, and the longest comes early.
    lengths = [SHORTEST + 1, SHORTEST, *(rng.randint(SHORTEST, LONGEST) for _ in range(steps - 2))]
    lengths[steps // 4] = LONGEST
    peaks: list[int] = []
    allocated, reserved = dry_gpu.measure(lambda: peaks.extend(map(step, range(steps), lengths)))
    compiles = sum(plan.saved_bytes > 0 for plan in lowtide.plans())
    run = Run(allocated, reserved, allocated / peaks[lengths.index(LONGEST)], compiles, None)
    with dry_gpu.capacity(int(HEADROOM * allocated)):
        for index, length in enumerate(lengths):
            try:
                step(index, length)
            except torch.OutOfMemoryError:
                run.failed_at = index
                break
    return run


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--budget", default="auto")
    parser.add_argument("--worker", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        print(json.dumps(asdict(train(*args.worker))))
        return 0
    if args.steps < 12:
        parser.error("--steps must be at least 12")

    table = Table(
        "Run", "Segments", "Allocated, MiB", "Reserved", f"With {HEADROOM - 1:.0%} to spare"
    )
    for budget, expands in ((None, False), (None, True), (args.budget, True)):
        settings = {"PYTORCH_ALLOC_CONF": f"expandable_segments:{expands}"} if not budget else {}
        run = Run(**dry_gpu.ask(80, "bench.gpu.long_run", [budget, args.steps], **settings))
        cells = [
            "lowtide" if budget else "eager",
            "expandable" if expands else "ordinary",
            f"{run.allocated / MIB:,.0f}",
            f"{run.reserved / MIB:,.0f}",
            "Trains" if run.failed_at is None else f"Runs out at step {run.failed_at:,}",
        ]
        table.add(*cells)
    table.print()
    print(f"Training took {run.compiles} compiles.")
    print(f"After the longest batch, the peak grew by {run.growth - 1:.2%}.")
    return int(run.compiles > MAX_COMPILES or run.growth > MAX_GROWTH or run.failed_at is not None)


if __name__ == "__main__":
    sys.exit(main())
