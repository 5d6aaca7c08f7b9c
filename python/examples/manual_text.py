"""What the examples train on: a causal language model, and windows of Python's own manual."""

import argparse
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers as hf

import lowtide

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def parse_arguments(description: str, model: str = "distilbert/distilgpt2") -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default=model, help="a name or a folder")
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


def list_sentences() -> list[str]:
    sentences = " ".join(" ".join(topics.values()).split()).split(". ")
    return [text for text in sentences if text.isascii() and 40 < len(text) < 200]


def find_settings(args: argparse.Namespace) -> dict[str, Any]:
    """For a short run of a trainer that leaves nothing behind. Most CPUs are slow in bf16."""
    on_gpu = torch.cuda.is_available()
    quiet = {"logging_steps": 1, "save_strategy": "no", "report_to": "none"}
    return quiet | {"max_steps": args.steps, "use_cpu": not on_gpu, "bf16": on_gpu}


def report() -> None:
    for plan in lowtide.plans():
        ours, eager = plan.peak_bytes / 2**20, plan.eager_peak_bytes / 2**20
        print(f"Planned a peak of {ours:.1f} MiB, where eager would take {eager:.1f}.")
