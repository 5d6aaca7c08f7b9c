"""Train the largest jobs for three steps on the dry GPU, with what they can move on the host.

    tools/run python -m bench.gpu.records [JOB ...] [--sm 80]

Each runs under `train_step`, at batch 1 unless it says otherwise, on a device that is smaller than
its card by the reserve. Times are predictions, beside that of eager with a checkpoint on each
layer. The exit status is 1 if a job runs out of memory or takes over 1.15 of that time.
"""

import argparse
import json
import sys
import traceback
import warnings
from typing import Any, NamedTuple

import bitsandbytes as bnb
import torch

import lowtide
from bench.harness import dry_gpu
from bench.harness.configs import LLAMAS
from bench.harness.tables import Table
from lowtide._fit import hub
from lowtide._run.updates.offload import predict_delay

GIB = 2**30
CHECKPOINT_SLOWDOWN, MOST_SLOWDOWN = 4 / 3, 1.15


class Job(NamedTuple):
    model: str
    gib: float
    tokens: int
    is_qlora: bool = False
    offload: tuple[str, ...] = ()
    host_budget: str = "1TiB"
    batch: int = 1
    is_8bit: bool = False


JOBS = {
    "qlora-24": Job("llama-8b", 24, 200_000, is_qlora=True),
    "qlora-80": Job("llama-8b", 80, 1_000_000, is_qlora=True),
    "full-80": Job("llama-8b", 80, 750_000, offload=("optimizer",)),
    "full-12": Job("llama-8b", 12, 16_384, offload=("optimizer", "weights")),
    "qlora-70b": Job("llama-70b", 16, 8192, is_qlora=True, offload=("optimizer", "weights")),
    "8bit-3b": Job("llama-3b", 15.5, 4096, host_budget="0", batch=2, is_8bit=True),
}


def build(job: Job) -> torch.nn.Module:
    """Without values, which the dry GPU would not keep anyway."""
    lora, quantize = (32, "nf4") if job.is_qlora else (0, None)
    with torch.device("cuda"):
        return hub.describe(LLAMAS[job.model]()).build(torch.bfloat16, lora, quantize)


def train(name: str) -> dict[str, Any]:
    warnings.simplefilter("error", lowtide.UnplannedWarning)
    job = JOBS[name]
    with dry_gpu.capacity(2**40):
        model = build(job)
        make = bnb.optim.AdamW8bit if job.is_8bit else torch.optim.AdamW
        optimizer = make([weight for weight in model.parameters() if weight.requires_grad])
        step = lowtide.train_step(
            model, optimizer, offload=job.offload, host_budget=job.host_budget
        )
    ids = torch.zeros(job.batch, job.tokens, dtype=torch.int64, device="cuda")
    outcome, peak = "trains", 0
    with dry_gpu.capacity(int(job.gib * GIB - min(0.03 * job.gib, 1.5) * GIB)):
        try:
            peak = dry_gpu.measure(lambda: [step(input_ids=ids, labels=ids) for _ in range(3)])[1]
        except torch.OutOfMemoryError:
            traceback.print_exc()
            outcome = "runs out"
    plan = lowtide.plans()[-1]
    print(plan.explain(), file=sys.stderr)
    seconds = plan.seconds + predict_delay(
        plan,
        offload.division.moved if (offload := step._training and step._training.offload) else 0,
    )
    slowdown = seconds / (CHECKPOINT_SLOWDOWN * plan.eager_seconds)
    return {"outcome": outcome, "peak": peak, "host": plan.host_bytes, "slowdown": slowdown}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"by default, {', '.join(JOBS)}")
    parser.add_argument("--sm", type=int, default=80)
    parser.add_argument("--worker", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        print(json.dumps(train(args.worker)))
        return 0
    if unknown := set(args.jobs) - set(JOBS):
        parser.error(f"there is no {unknown.pop()}; choose from {', '.join(JOBS)}")

    table = Table(
        "Job", "Device, GiB", "Tokens", "Outcome", "Reserved, GiB", "Host, GiB", "Predicted time"
    )
    holds = True
    for name in args.jobs or JOBS:
        job, found = JOBS[name], dry_gpu.ask(args.sm, "bench.gpu.records", name)
        sizes = (f"{found[key] / GIB:.1f}" for key in ("peak", "host"))
        tokens, slowdown = f"{job.batch * job.tokens:,}", f"{found['slowdown']:.2f}"
        table.add(name, job.gib, tokens, found["outcome"], *sizes, slowdown)
        holds &= found["outcome"] == "trains" and found["slowdown"] <= MOST_SLOWDOWN
    table.print()
    return int(not holds)


if __name__ == "__main__":
    sys.exit(main())
