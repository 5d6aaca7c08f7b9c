"""Models at their published widths and at any depth, for a GPU."""

from collections.abc import Callable
from functools import partial

import peft
import torch
import transformers as hf

from bench.harness.configs import llama
from bench.harness.untuned import Denoiser, Stack
from bench.harness.workloads import Workload


def llama_3(width: int, inner: int, layers: int, heads: int, *, rank: int = 0) -> Workload:
    config = llama(width, inner, layers, heads, ties=width < 4096)
    config.use_cache = False
    model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if rank:
        model = peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear"))
    ids = torch.randint(config.vocab_size, (1, 4096))
    return Workload(model, {"input_ids": ids, "labels": ids}, [])


def mixture(layers: int) -> Workload:
    """The layers of Qwen3-30B-A3B."""
    config = hf.Qwen3MoeConfig(
        num_hidden_layers=layers, head_dim=128, vocab_size=151936, use_cache=False
    )
    model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    ids = torch.randint(config.vocab_size, (1, 4096))
    return Workload(model, {"input_ids": ids, "labels": ids}, [])


def diffusion(layers: int) -> Workload:
    """The blocks of DiT-B."""
    model = Stack(partial(Denoiser, 768), layers).bfloat16()
    noise = torch.randn(64, 256, 768, dtype=torch.bfloat16)
    inputs = {"x": torch.randn_like(noise), "level": torch.randn(64, 768, dtype=torch.bfloat16)}
    return Workload(model, inputs, [], lambda out: (out - noise).float().square().mean())


def convnet(layers: int) -> Workload:
    """The stages of ResNet-50, under autocast."""
    config = hf.ResNetConfig(num_labels=1000, depths=[layers] * 4)
    config.problem_type = "single_label_classification"  # Or the first step would set it.
    model = hf.ResNetForImageClassification(config)
    inputs = {"pixel_values": torch.randn(128, 3, 224, 224), "labels": torch.randint(1000, (128,))}
    return Workload(model, inputs, [], autocast=torch.bfloat16)


MODELS: dict[str, Callable[[int], Workload]] = {
    "decoder": lambda layers: llama_3(4096, 14336, layers, 32),
    "mixture": mixture,
    "diffusion": diffusion,
    "convnet": convnet,
}
