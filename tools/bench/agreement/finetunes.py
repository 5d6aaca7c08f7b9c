"""Fine-tune tiny mixtures, hybrids and vision-language models under TRL, beside eager.

    tools/run python -m bench.agreement.finetunes [MODEL ...] [--steps 30] [--lora no yes]
    tools/run torchrun --nproc-per-node 2 -m bench.agreement.finetunes

Each runs in `SFTTrainer` with its defaults, which are bf16 autocast and checkpoints, on padded
batches. The exit status is 1 if a loss strays by over 2% or under 95% of a step is planned.
"""

import argparse
import functools
import itertools
import os
import sys
import tempfile
from typing import Any

import datasets
import peft
import torch
import transformers as hf
import trl

import lowtide
from bench.harness import hybrids
from bench.harness.sft_jobs import make_tokenizer
from bench.harness.tables import Table
from bench.harness.trainers import list_losses, make_rows

MOST_ERROR, LEAST_PLANNED = 0.02, 0.95


def train(name: str, has_adapters: bool, steps: int, is_planned: bool) -> list[float]:
    torch.manual_seed(0)
    model, rows = hybrids.build(name).bfloat16(), make_rows(8 * steps, 700)
    texts = [(row["prompt"] + row["chosen"]).encode()[: 97 + i % 31] for i, row in enumerate(rows)]
    stacks = hybrids.STACKS if name in hybrids.MIXTURES else None
    settings: dict[str, Any] = {"max_steps": steps, "per_device_train_batch_size": 4}
    settings |= {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "use_cpu": True}
    settings |= {"learning_rate": 3e-3, "disable_tqdm": True}
    settings |= {"ddp_backend": "gloo"} if "RANK" in os.environ else {}
    with tempfile.TemporaryDirectory() as folder:
        trainer = trl.SFTTrainer(
            model,
            trl.SFTConfig(folder, **settings),
            functools.partial(hybrids.collate, hasattr(model.config, "vision_config")),
            datasets.Dataset.from_dict({"input_ids": list(map(list, texts))}),
            processing_class=make_tokenizer(),
            peft_config=peft.LoraConfig(target_modules="all-linear", target_parameters=stacks)
            if has_adapters
            else None,
        )
        trainer.remove_callback(hf.PrinterCallback)
        (lowtide.attach(trainer) if is_planned else trainer).train()
    return list_losses(trainer)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"by default, {', '.join(hybrids.CONFIGS)}")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--lora", nargs="+", choices=("no", "yes"), default=("no", "yes"))
    args = parser.parse_args()
    if unknown := set(args.models) - set(hybrids.CONFIGS):
        parser.error(f"there is no {unknown.pop()}; choose from {', '.join(hybrids.CONFIGS)}")

    table = Table("Model", "LoRA", "Plans", "Planned", "First loss", "Last loss", "Largest error")
    holds = True
    for name, lora in itertools.product(args.models or hybrids.CONFIGS, args.lora):
        torch.compiler.reset()
        earlier = len(lowtide.plans())
        want, got = (train(name, lora == "yes", args.steps, each) for each in (False, True))
        plans = lowtide.plans()[earlier:]
        error = max(abs(ours / theirs - 1) for ours, theirs in zip(got, want, strict=True))
        share = min(plan.planned_share or 0 for plan in plans)
        losses = f"{got[0]:.3f}", f"{got[-1]:.3f}"
        table.add(name, lora, len(plans), f"{share:.1%}", *losses, f"{error:.2%}")
        holds &= error <= MOST_ERROR and share >= LEAST_PLANNED
    if os.environ.get("RANK", "0") == "0":
        table.print()
    return int(not holds)


if __name__ == "__main__":
    sys.exit(main())
