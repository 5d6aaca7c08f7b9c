"""What the examples train on: a causal language model, and windows of Python's own manual."""

import argparse
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers as hf

import lowtide


def parse_arguments(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=20)
    return parser.parse_args()


def load(args: argparse.Namespace, length: int = 128) -> tuple[Any, list[dict[str, torch.Tensor]]]:
    """The model, and two samples for each step."""
    hf.logging.set_verbosity_error()
    text = " ".join(topics.values())[:100_000]
    ids = hf.AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt").input_ids[0]
    starts = torch.randint(len(ids) - length, (2 * args.steps,))
    windows = (ids[start : start + length].clone() for start in starts)
    model = hf.AutoModelForCausalLM.from_pretrained(args.model, use_cache=False).train()
    model.loss_type = "ForCausalLM"  # Otherwise GPT-2 logs a notice, which breaks the graph.
    return model, [{"input_ids": window, "labels": window} for window in windows]


def report() -> None:
    for plan in lowtide.plans():
        ours, eager = plan.peak_bytes / 2**20, plan.eager_peak_bytes / 2**20
        print(f"Planned a peak of {ours:.1f} MiB, where eager would take {eager:.1f}.")
