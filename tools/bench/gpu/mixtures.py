"""Fine-tune the largest mixtures of experts for three steps on the dry GPU.

    tools/run python -m bench.gpu.mixtures [JOB ...] [--layers N]

Each runs in TRL's `SFTTrainer` with its defaults and `lowtide.attach`, in bf16. The adapters are
PEFT's defaults on every linear layer and on the experts. Times are predictions.
The exit status is 1 if a job runs out of memory.
"""

import argparse
import json
import sys
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import peft
import torch
import transformers as hf

import lowtide
from bench.harness import dry_gpu, hybrids, sft_jobs
from bench.harness.tables import Table

GIB = 2**30
BOTH = ("optimizer", "weights")
_KEEPS_MASKS = bytes([4])  # What the probe of a window's mask finds. Here every layer gets it.


class Job(NamedTuple):
    config: Callable[..., Any]
    architecture: int
    gib: float
    batch: int
    tokens: int
    has_adapters: bool = True
    offload: tuple[str, ...] = ()
    budget: str = "auto"


GPT_OSS = partial(
    hf.GptOssConfig, num_hidden_layers=24, num_local_experts=32, max_position_embeddings=2**20
)
QWEN = partial(hf.Qwen3MoeConfig, num_hidden_layers=48, head_dim=128)
JOBS = {
    "gpt-oss-16k": Job(GPT_OSS, 80, 43, 1, 16_384),
    "gpt-oss-1m": Job(GPT_OSS, 80, 80, 1, 1_000_000, offload=BOTH),
    "qwen3-30b": Job(QWEN, 89, 16, 1, 32_768, has_adapters=False, offload=BOTH),
    "deepseek-v3": Job(hf.DeepseekV3Config, 89, 23.5, 16, 4096, offload=BOTH),
}


def train(name: str, layers: int | None) -> dict[str, Any]:
    warnings.simplefilter("error", lowtide.UnplannedWarning)
    job = JOBS[name]
    config = job.config(**{"num_hidden_layers": layers} if layers else {})
    lora = peft.LoraConfig(target_modules="all-linear", target_parameters=hybrids.STACKS)
    if getattr(config, "sliding_window", None):
        dry_gpu.answer_reads(_KEEPS_MASKS)
    try:
        found = sft_jobs.train(
            config,
            job.batch,
            job.tokens,
            int(job.gib * GIB),
            lora if job.has_adapters else None,
            budget=job.budget,
            offload=job.offload,
            host_budget="2TiB" if job.offload else 0,
        )
    except torch.OutOfMemoryError:
        traceback.print_exc()
        return {}
    finally:
        for plan in lowtide.plans():
            print(plan.explain(), file=sys.stderr)
    return {"peak": found.peak_bytes, "host": found.host_bytes, "seconds": found.seconds}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"by default, {', '.join(JOBS)}")
    parser.add_argument("--layers", type=int, help="fewer than the model has, for a quick look")
    parser.add_argument("--worker", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        print(json.dumps(train(*args.worker)))
        return 0
    if unknown := set(args.jobs) - set(JOBS):
        parser.error(f"there is no {unknown.pop()}; choose from {', '.join(JOBS)}")

    table = Table("Job", "Card, GiB", "Reserved, GiB", "Host, GiB", "Step, s", "Tokens a second")
    all_train = True
    for name in args.jobs or JOBS:
        job = JOBS[name]
        card = {"LOWTIDE_DRY_MIB": str(int(job.gib * 1024))}  # It picks the card's rates.
        found = dry_gpu.ask(job.architecture, "bench.gpu.mixtures", [name, args.layers], **card)
        all_train &= bool(found)
        if not found:
            table.add(name, job.gib, "runs out", "", "", "")
            continue
        sizes = (f"{found[key] / GIB:.1f}" for key in ("peak", "host"))
        rate = job.batch * job.tokens / found["seconds"]
        table.add(name, job.gib, *sizes, f"{found['seconds']:.1f}", f"{rate:.0f}")
    table.print()
    return int(not all_train)


if __name__ == "__main__":
    sys.exit(main())
