"""Train reported out-of-memory failures at full size on the dry GPU, in eager and at `lean`.

    tools/run python -m bench.gpu.failures [CASE ...] [--pages FOLDER]

The exit status is 1 if a target is missed.
"""

import argparse
import contextlib
import json
import sys
import warnings
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import lowtide
from bench.gpu.dry_runs import repeat
from bench.harness import dry_gpu
from bench.harness.tables import Table
from bench.harness.workloads import WORKLOADS, Workload

GIB = 2**30


class Case(NamedTuple):
    workload: str
    architecture: int
    target_gib: float
    has_optimizer: bool = True
    steps: int = 1  # How many batches one graph sums.
    ranks: int = 1


CASES = {
    "bert_pretrain": Case("bert_pretrain", 80, 6.5),
    "bert_classify": Case("bert_classify", 75, 2),
    "bert_classify_four_steps": Case("bert_classify", 75, 2, steps=4),
    "bert_squad": Case("bert_squad", 75, 5.5),
    "pythia": Case("pythia", 80, 1.9, has_optimizer=False),
    "conformer": Case("conformer", 75, 2),
    "llama": Case("llama", 80, 10, ranks=8),
}


def shard(work: Workload, ranks: int) -> None:
    """Make this process one of `ranks`, whose collectives allocate as usual and move nothing."""
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    mesh = init_device_mesh("cuda", (ranks,))
    for module in (*work.blocks, work.model):
        fully_shard(module, mesh=mesh)


def make_loss(case: Case, work: Workload, is_planned: bool) -> Any:
    def compiled(function: Any) -> Any:
        options: dict[str, Any] = {"budget": "lean"}
        return (
            torch.compile(function, backend="lowtide", options=options) if is_planned else function
        )

    if not work.loss_traces:
        model = compiled(work.model)
        return lambda: work.loss(model(**work.inputs))
    batches = [{k: v.clone() for k, v in work.inputs.items()} for _ in range(case.steps)]
    return compiled(lambda: sum(work.loss(work.model(**batch)) for batch in batches))


def train(name: str, is_planned: bool, pages: str | None) -> tuple[int, int]:
    """The most that three steps allocate, and the most that they reserve with room to spare."""
    warnings.simplefilter("error", lowtide.UnplannedWarning)
    case = CASES[name]
    with torch.device("cuda"):
        work = WORKLOADS[case.workload](True)
    if case.ranks > 1:
        shard(work, case.ranks)
    optimizer = torch.optim.AdamW(work.model.train().parameters(), fused=True)
    loss = make_loss(case, work, is_planned)

    def step() -> None:
        with torch.autocast("cuda", work.autocast) if work.autocast else contextlib.nullcontext():
            value = loss()
        value.backward()
        if case.has_optimizer:
            optimizer.step()
        optimizer.zero_grad()

    step()
    if pages and is_planned:
        plan = max(lowtide.plans(), key=lambda each: each.peak_bytes)
        Path(pages).mkdir(parents=True, exist_ok=True)
        plan.save_html(Path(pages, f"{name}.html"))
        plan.save_mlir(Path(pages, f"{name}.mlir"))
    return dry_gpu.measure(partial(repeat, step))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--pages", help="a folder for each plan's page and graph file")
    parser.add_argument("--worker", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        print(json.dumps(train(*args.worker)))
        return 0
    if unknown := set(args.names) - CASES.keys():
        parser.error(f"there is no {unknown.pop()}; choose from {', '.join(CASES)}")

    table = Table("Case", "sm", "Eager allocates, GiB", "Reserves", "`lean` allocates", "Reserves")
    holds = True
    for name in args.names or CASES:
        case = CASES[name]
        eager, lean = (
            dry_gpu.ask(case.architecture, "bench.gpu.failures", [name, is_planned, args.pages])
            for is_planned in (False, True)
        )
        table.add(name, case.architecture, *(f"{size / GIB:.2f}" for size in (*eager, *lean)))
        holds &= lean[0] <= case.target_gib * GIB
    table.print()
    return int(not holds)


if __name__ == "__main__":
    sys.exit(main())
