"""Tiny mixtures of experts, hybrids and vision-language models, and batches to train them on."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers as hf

WORDS = 512
IMAGE, _START, _END = WORDS - 1, WORDS - 2, WORDS - 3
_PATCH, _MERGED, _SIDES = 4, 2, (8, 12)

_TEXT: dict[str, Any] = {"vocab_size": WORDS, "hidden_size": 64, "intermediate_size": 64}
_TEXT |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
_ROUTED = _TEXT | {"num_experts_per_tok": 2}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}

MIXTURES: dict[str, Callable[..., Any]] = {
    "qwen3-moe": partial(hf.Qwen3MoeConfig, **_ROUTED, num_experts=8, moe_intermediate_size=96),
    "gpt-oss": partial(
        hf.GptOssConfig, **_ROUTED, num_local_experts=8, head_dim=16, sliding_window=24
    ),
    "deepseek-v3": partial(
        hf.DeepseekV3Config,
        **_ROUTED | {"num_key_value_heads": 4},
        n_routed_experts=8,
        moe_intermediate_size=96,
        n_group=2,
        topk_group=1,
        first_k_dense_replace=1,
        q_lora_rank=32,
        kv_lora_rank=16,
        qk_rope_head_dim=8,
        qk_nope_head_dim=16,
        v_head_dim=16,
    ),
}
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]  # For PEFT.
CONFIGS = MIXTURES | {
    "qwen3.5": partial(
        hf.Qwen3_5TextConfig,
        **_TEXT,
        layer_types=["linear_attention", "full_attention"],
        head_dim=32,
        linear_key_head_dim=16,
        linear_value_head_dim=16,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
    ),
    "qwen3-vl": partial(
        hf.Qwen3VLConfig,
        text_config=_TEXT | {"head_dim": 16, "rope_parameters": _ROPE},
        vision_config={
            "depth": 2,
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_heads": 2,
            "patch_size": _PATCH,
            "out_hidden_size": 64,
            "num_position_embeddings": 64,
            "deepstack_visual_indexes": [0],
        },
        image_token_id=IMAGE,
        vision_start_token_id=_START,
        vision_end_token_id=_END,
    ),
}


def build(name: str) -> Any:
    config = CONFIGS[name]()
    sees = hasattr(config, "vision_config")
    return (hf.AutoModelForImageTextToText if sees else hf.AutoModelForCausalLM).from_config(config)


def collate(has_images: bool, rows: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    """Pads on the right. With images, each row starts with one that follows from its words."""
    texts = [torch.tensor(row["input_ids"]) for row in rows]
    batch = {}
    if has_images:
        patches = _SIDES[0] * _SIDES[1]
        image = torch.tensor([_START, *[IMAGE] * (patches // _MERGED**2), _END])
        draw = torch.Generator().manual_seed(int(texts[0].sum()))
        batch["pixel_values"] = torch.randn(len(rows) * patches, 6 * _PATCH**2, generator=draw)
        batch["image_grid_thw"] = torch.tensor([[1, *_SIDES]] * len(rows))
        texts = [torch.cat([image, text]) for text in texts]
    ids = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True)
    batch |= {"mm_token_type_ids": (ids == IMAGE).long()} if has_images else {}
    labels = ids.masked_fill((ids == 0) | (ids >= _END), -100)
    return batch | {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}
