"""Tiny hybrid and vision-language models, and batches in which every size varies."""

import random
from typing import Any

import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor

from bench.harness import hybrids
from bench.harness.hybrids import IMAGE, WORDS

MODELS = "qwen3.5", "qwen3-vl", "gemma4"
_START, _END = IMAGE - 1, IMAGE - 2
_PATCH, _MERGED, _MOST_SIDE = 4, 2, 6  # A side is in tokens, each of which merges 2 by 2 patches.


def build(name: str) -> Any:
    if name != "gemma4":
        return hybrids.build(name)
    sizes: dict[str, Any] = {"hidden_size": 32, "intermediate_size": 64, "head_dim": 16}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    text = sizes | {"vocab_size": WORDS, "vocab_size_per_layer_input": WORDS}
    text |= {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    text |= {"sliding_window": 128, "hidden_size_per_layer_input": 8, "global_head_dim": 16}
    vision = sizes | {"num_hidden_layers": 1, "patch_size": _PATCH}
    vision |= {"pooling_kernel_size": _MERGED, "position_embedding_size": 64}
    config = hf.Gemma4Config(text_config=text, vision_config=vision, image_token_id=IMAGE)
    return hf.AutoModelForImageTextToText.from_config(config)


def collate(name: str, rows: list[dict[str, Any]]) -> dict[str, Tensor]:
    """A vision model's rows each start with one to three images, which follow from the words."""
    draw = random.Random(sum(rows[0]["input_ids"]))
    texts, sides = [], []
    for row in rows:
        ids = []
        for _ in range(0 if name == "qwen3.5" else draw.choice((1, 1, 2, 3))):
            height, width = (draw.randint(1, _MOST_SIDE) for _ in "hw")
            ids += [_START, *[IMAGE] * (height * width), _END]
            sides.append((height * _MERGED, width * _MERGED))
        texts.append(torch.tensor(ids + row["input_ids"]))
    tokens = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True)
    labels = tokens.masked_fill((tokens == 0) | (tokens >= _END), -100)
    batch = {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": labels}
    if name != "qwen3.5":
        batch["mm_token_type_ids"] = (tokens == IMAGE).long()
    if sides:
        pixels = torch.Generator().manual_seed(draw.randrange(2**31))
        batch |= (_pad_images if name == "gemma4" else _pack_images)(sides, pixels)
    return batch


def _pack_images(sides: list[tuple[int, int]], pixels: torch.Generator) -> dict[str, Tensor]:
    """As Qwen's processor does."""
    patches = sum(height * width for height, width in sides)
    return {
        "pixel_values": torch.randn(patches, 6 * _PATCH**2, generator=pixels),
        "image_grid_thw": torch.tensor([[1, *each] for each in sides]),
    }


def _pad_images(sides: list[tuple[int, int]], pixels: torch.Generator) -> dict[str, Tensor]:
    """As Gemma's processor does."""
    most = (_MOST_SIDE * _MERGED) ** 2
    grids = (torch.cartesian_prod(*map(torch.arange, each)) for each in sides)
    places = [F.pad(grid, (0, 0, 0, most - len(grid)), value=-1) for grid in grids]
    return {
        "pixel_values": torch.rand(len(sides), most, 3 * _PATCH**2, generator=pixels),
        "image_position_ids": torch.stack(places),
    }
