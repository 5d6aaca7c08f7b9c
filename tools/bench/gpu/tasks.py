"""Hold the rows that `lowtide fit` gives for TRL to its real trainers, on the dry GPU.

    tools/run python -m bench.gpu.tasks [JOB ...] [--layers N]

Each job trains Llama 3.2 1B for three steps with TRL's defaults, alone and under `lowtide.attach`.
The cells are the prediction over what the run allocates. GRPO is left out, since generating needs
values. The exit status is 1 if one is off by more than 5%.
"""

import argparse
import gc
import json
import os
import struct
import sys
import tempfile
from typing import Any

import datasets
import peft
import torch
import trl

import lowtide
from bench.harness import dry_gpu, sft_jobs
from bench.harness.configs import LLAMAS
from bench.harness.tables import Table
from lowtide._fit import comparison, hub
from lowtide._fit.recipe import Recipe

MOST_ERROR, BATCH, LENGTH = 0.05, 2, 4096
JOBS = {"sft": ("sft", 0), "sft-lora": ("sft", 16), "dpo": ("dpo", 0), "dpo-lora": ("dpo", 16)}


def make_config(layers: int | None) -> Any:
    config = LLAMAS["llama-1b"]()
    config.num_hidden_layers = layers or config.num_hidden_layers
    return config


def predict(name: str, layers: int | None) -> list[int]:
    task, lora = JOBS[name]
    described = hub.describe(make_config(layers))
    recipe = Recipe(described, "a100-80gb", BATCH, LENGTH, lora=lora, task=task).as_trl()
    rows = {r.name: r.total_bytes for r in comparison.compare(recipe, recipe.question.answer())}
    return [rows["TRL with its defaults"], rows["Lowtide, lean"]]


def make_trainer(name: str, layers: int | None, folder: str) -> Any:
    task, rank = JOBS[name]
    lora = peft.LoraConfig(r=rank, target_modules="all-linear", task_type="CAUSAL_LM")
    model = sft_jobs.build_model(make_config(layers))
    adapters = {"peft_config": lora if rank else None}
    if task == "sft":
        return sft_jobs.make_trainer(model, folder, BATCH, LENGTH, **adapters)
    row = {"prompt": "a", "chosen": "b" * LENGTH, "rejected": "c" * LENGTH}
    settings = {"per_device_train_batch_size": BATCH, "max_length": LENGTH, "report_to": "none"}
    return trl.DPOTrainer(
        model,
        None if rank else sft_jobs.build_model(make_config(layers)),
        trl.DPOConfig(folder, max_steps=3, save_strategy="no", disable_tqdm=True, **settings),
        train_dataset=datasets.Dataset.from_list([row] * BATCH),
        processing_class=sft_jobs.make_tokenizer(),
        **adapters,
    )


def train(name: str, layers: int | None, attaches: bool) -> int:
    # The device has no values, so it is told how many labels count and that no mask hides a token.
    rows = BATCH * (LENGTH - 1) * (2 if JOBS[name][0] == "dpo" else 1)
    dry_gpu.answer_reads(struct.pack("i", 0 if attaches else rows))
    dry_gpu.answer_reads(b"\1")
    torch.compiler.reset()
    gc.collect()
    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(name, layers, folder)
        return dry_gpu.measure((lowtide.attach(trainer) if attaches else trainer).train)[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"by default, {', '.join(JOBS)}")
    parser.add_argument("--layers", type=int, help="so many, for a quicker run")
    parser.add_argument("--worker", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        datasets.disable_progress_bars()
        name, layers = args.worker
        print(json.dumps([train(name, layers, attaches) for attaches in (False, True)]))
        return 0
    if unknown := set(args.jobs) - JOBS.keys():
        parser.error(f"there is no {unknown.pop()}; choose from {', '.join(JOBS)}")
    runs = {
        name: dry_gpu.ask(80, "bench.gpu.tasks", [name, args.layers]) for name in args.jobs or JOBS
    }
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

    table = Table("Job", "TRL, GiB", "Predicted over that", "With attach", "Predicted over that")
    errors = []
    for name, ran in runs.items():
        ratios = [found / size for found, size in zip(predict(name, args.layers), ran, strict=True)]
        cells = ((f"{size / 2**30:.2f}", f"{r:.3f}") for size, r in zip(ran, ratios, strict=True))
        table.add(name, *(cell for pair in cells for cell in pair))
        errors += [abs(ratio - 1) for ratio in ratios]
    table.print()
    return int(max(errors) > MOST_ERROR)


if __name__ == "__main__":
    sys.exit(main())
