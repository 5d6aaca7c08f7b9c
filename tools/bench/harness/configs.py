"""The published sizes of decoders that people fine-tune."""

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
