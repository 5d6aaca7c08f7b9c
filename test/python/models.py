"""Unmodified models at small sizes, each with a batch."""

import torch
import transformers as hf

SMALL = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "num_attention_heads": 2,
    "intermediate_size": 48,
    "vocab_size": 99,
}


def text():
    ids = torch.randint(99, (3, 21))
    return {
        "input_ids": ids,
        "labels": ids,
        "attention_mask": (torch.arange(21) < 18).long().repeat(3, 1),
    }


def conformer():
    from transformers.models.wav2vec2_conformer import modeling_wav2vec2_conformer as source

    config = hf.Wav2Vec2ConformerConfig(
        **SMALL, position_embeddings_type=None, conv_depthwise_kernel_size=5
    )
    config._attn_implementation = "eager"
    return source.Wav2Vec2ConformerEncoderLayer(config), {"hidden_states": torch.randn(3, 45, 32)}


def convnext():
    from torchvision.models import convnext

    model = convnext.ConvNeXt([convnext.CNBlockConfig(16, None, 2)], 0.2, 1.0, 10)
    return model, {"x": torch.randn(4, 3, 32, 32)}


def resnet():
    from torchvision.models import resnet

    return resnet.ResNet(resnet.BasicBlock, [1, 1, 1, 1], 10), {"x": torch.randn(4, 3, 64, 64)}


MODELS = {
    "bert": lambda: (hf.BertForMaskedLM(hf.BertConfig(**SMALL)), text()),
    "llama": lambda: (hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL, use_cache=False)), text()),
    "conformer": conformer,
    "convnext": convnext,
    "resnet": resnet,
}
