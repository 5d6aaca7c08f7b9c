"""The published sizes of models that people fine-tune."""

from collections.abc import Callable
from functools import partial
from typing import Any

import transformers as hf


def llama(width: int, inner: int, layers: int, heads: int, ties: bool = False) -> hf.LlamaConfig:
    return hf.LlamaConfig(
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=8,
        vocab_size=128256,
        tie_word_embeddings=ties,
        max_position_embeddings=2**22,
    )


LLAMAS = {
    "llama-1b": lambda: llama(2048, 8192, 16, 32, ties=True),
    "llama-3b": lambda: llama(3072, 8192, 28, 24, ties=True),
    "llama-8b": lambda: llama(4096, 14336, 32, 32),
    "llama-70b": lambda: llama(8192, 28672, 80, 64),
}

_DEFAULTS = """mistral gemma gemma2 gemma3_text phi phi3 gpt2 gpt_neox opt starcoder2 olmo2 stablelm
    granite mixtral olmoe qwen3_moe llava paligemma bert roberta modernbert electra bart whisper
    wav2vec2 vit swin convnext resnet smollm3 glm4 cohere"""
_QWEN = {"num_key_value_heads": 4, "num_attention_heads": 28, "num_hidden_layers": 28}
# The library's default for an architecture is one of its published sizes, with these exceptions.
PUBLISHED: dict[str, Callable[[], Any]] = {
    "llama": LLAMAS["llama-8b"],
    "qwen2": partial(hf.Qwen2Config, hidden_size=3584, intermediate_size=18944, **_QWEN),
    "qwen3": partial(
        hf.Qwen3Config, intermediate_size=12288, num_hidden_layers=36, num_key_value_heads=8
    ),
    "t5": partial(hf.T5Config, decoder_start_token_id=0),
    **{name: partial(hf.AutoConfig.for_model, name) for name in _DEFAULTS.split()},
}
