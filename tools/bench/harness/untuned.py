"""Architectures beyond the main workloads, at sizes where a step takes under a second."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import torchvision.models as vision
import transformers as hf
from torch import Tensor, nn

from bench.harness import sciences
from bench.harness.architectures import Built

VOCAB = 4000
SIZES = {"num_hidden_layers": 2, "hidden_size": 384, "num_attention_heads": 6}
ENCODER = SIZES | {"intermediate_size": 1536}
DECODER = ENCODER | {"num_key_value_heads": 2, "use_cache": False, "pad_token_id": 0}
SEQ2SEQ = {"d_model": 256, "use_cache": False, "pad_token_id": 0, "decoder_start_token_id": 1} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 1024))
}


class Segmenter(nn.Module):
    """A U-Net with group norm and Mish."""

    def __init__(self, mode: str, widths: tuple[int, ...] = (32, 64, 128)) -> None:
        super().__init__()

        def block(given: int, made: int) -> nn.Module:
            return nn.Sequential(nn.Conv2d(given, made, 3, 1, 1), nn.GroupNorm(8, made), nn.Mish())

        self.mode, self.head = mode, nn.Conv2d(widths[0], 8, 1)
        self.down = nn.ModuleList(map(block, (3, *widths), widths))
        pairs = zip(widths[:0:-1], widths[-2::-1], strict=True)
        self.up = nn.ModuleList(block(deep + skip, skip) for deep, skip in pairs)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for block in self.down:
            skips.append(block(F.max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for block in self.up:
            x = block(torch.cat([F.interpolate(x, scale_factor=2, mode=self.mode), skips.pop()], 1))
        return self.head(x)  # type: ignore[no-any-return]


class Stack(nn.Module):
    """Blocks that each hand `x` on, and share the other inputs."""

    def __init__(self, make: Callable[[], nn.Module], count: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(make() for _ in range(count))

    def forward(self, x: Tensor, **others: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x, **others)
        return x


class Denoiser(nn.Module):
    """A block of a diffusion transformer. The noise level shifts, scales and gates its norms."""

    def __init__(self, width: int = 384) -> None:
        super().__init__()
        self.modulate, self.project, self.widen, self.narrow = (
            nn.Linear(width * a, width * b) for a, b in ((1, 6), (1, 3), (1, 4), (4, 1))
        )

    def forward(self, x: Tensor, level: Tensor) -> Any:
        a, b, c, d, e, f = self.modulate(F.silu(level))[:, None].chunk(6, -1)
        heads = self.project(F.layer_norm(x, x.shape[-1:]) * (1 + a) + b).unflatten(-1, (3, 6, -1))
        attended = F.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4))
        x = x + c * attended.transpose(1, 2).flatten(2)
        return x + f * self.narrow(F.gelu(self.widen(F.layer_norm(x, x.shape[-1:]) * (1 + d) + e)))


class MessagePassing(nn.Module):
    """A layer of a graph network, which gates and sums a message along each edge."""

    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.project = nn.Linear(width, 3 * width)

    def forward(self, x: Tensor, source: Tensor, target: Tensor) -> Tensor:
        own, key, value = self.project(x).chunk(3, -1)
        messages = (own[target] + key[source]).sigmoid() * value[source]
        return F.layer_norm(own.index_add(0, target, messages), x.shape[-1:]).relu()


def _make(name: str, **config: Any) -> Any:
    kind = getattr(hf, name)
    return kind(kind.config_class(**config))


def text(name: str, **config: Any) -> Callable[[], Built]:
    def build() -> Built:
        ids = torch.randint(3, VOCAB, (4, 384))
        return _make(name, vocab_size=VOCAB, **config), {"input_ids": ids, "labels": ids}

    return build


def images(
    make: Callable[[], nn.Module], batch: int, side: int, name: str = "x"
) -> Callable[[], Built]:
    return lambda: (make(), {name: torch.randn(batch, 3, side, side)})


def picture(name: str, batch: int, **config: Any) -> Callable[[], Built]:
    return images(lambda: _make(name, **config), batch, 128, "pixel_values")


def whisper() -> Built:
    config = SEQ2SEQ | {"max_source_positions": 400, "bos_token_id": 1, "eos_token_id": 2}
    model = _make("WhisperForConditionalGeneration", vocab_size=VOCAB, **config)
    labels = torch.randint(3, VOCAB, (4, 96))
    return model, {"input_features": torch.randn(4, 80, 800), "labels": labels}


def graph() -> Built:
    source, target = torch.randint(8000, (2, 60_000))
    return Stack(MessagePassing, 3), {
        "x": torch.randn(8000, 128),
        "source": source,
        "target": target,
    }


T5 = {"d_model": 256, "d_ff": 1024, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
EXPERTS = DECODER | {"num_experts_per_tok": 2, "intermediate_size": 512}
LATENT = EXPERTS | {"num_key_value_heads": 6, "q_lora_rank": 128, "kv_lora_rank": 64}
LATENT |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "v_head_dim": 64}
LATENT |= {"n_routed_experts": 8, "moe_intermediate_size": 256, "first_k_dense_replace": 0}
UNTUNED: dict[str, Callable[[], Built]] = {
    "segmenter": images(lambda: Segmenter("bilinear"), 4, 128),
    "segmenter-nearest": images(lambda: Segmenter("nearest"), 4, 128),
    "segformer": picture("SegformerForSemanticSegmentation", 8, depths=[1, 1, 1, 1]),
    "denoiser": lambda: (
        Stack(Denoiser, 2),
        {"x": torch.randn(8, 256, 384), "level": torch.randn(8, 384)},
    ),
    "yolos": picture("YolosForObjectDetection", 8, image_size=[128, 128], **ENCODER),
    "graph": graph,
    "whisper": whisper,
    "ast": lambda: (
        _make("ASTForAudioClassification", max_length=256, **ENCODER),
        {"input_values": torch.randn(6, 256, 128)},
    ),
    "mixtral": text("MixtralForCausalLM", num_local_experts=4, **EXPERTS),
    "t5": text("T5ForConditionalGeneration", use_cache=False, **T5),
    "bart": text("BartForConditionalGeneration", **SEQ2SEQ),
    "deberta-v2": text("DebertaV2ForMaskedLM", relative_attention=True, **ENCODER),
    "modernbert": text("ModernBertForMaskedLM", pad_token_id=0, **ENCODER),
    "gemma2": text("Gemma2ForCausalLM", head_dim=64, sliding_window=128, **DECODER),
    "bloom": text("BloomForCausalLM", hidden_size=384, n_head=6, use_cache=False),
    "vit": picture("ViTForImageClassification", 8, image_size=128, patch_size=8, **ENCODER),
    "swin": picture(
        "SwinForImageClassification",
        8,
        image_size=128,
        depths=[2, 2],
        num_heads=[3, 6],
        window_size=8,
    ),
    "convnext": picture("ConvNextForImageClassification", 8, depths=[1, 1, 2, 1]),
    "mobilenet-v3": images(vision.mobilenet_v3_small, 32, 128),
    "densenet": images(lambda: vision.DenseNet(24, (3, 4), 48), 8, 128),
    "volume": lambda: (sciences.VolumeNet(), {"x": torch.randn(2, 1, 48, 48, 48)}),
    "regnet": images(vision.regnet_y_400mf, 16, 128),
    "deepseek-v3": text("DeepseekV3ForCausalLM", n_group=2, topk_group=1, **LATENT),
    "pairs": lambda: (Stack(sciences.PairBlock, 2), {"x": torch.randn(112, 112, 64)}),
    "points": lambda: (
        Stack(sciences.EdgeConvolution, 3),
        {"x": torch.randn(8, 1024, 64), "neighbours": torch.randint(1024, (8, 1024, 16))},
    ),
    "radiance": lambda: (sciences.RadianceField(), {"x": torch.rand(1024, 64, 3)}),
    "fourier": lambda: (Stack(sciences.FourierLayer, 4), {"x": torch.randn(16, 32, 96, 96)}),
    "recommender": lambda: (
        sciences.Recommender(),
        {"categories": torch.randint(2000, (8192, 24)), "clicks": torch.rand(8192).round()},
    ),
    "wav2vec2": lambda: (
        _make("Wav2Vec2Model", conv_dim=[128] * 7, mask_time_prob=0, layerdrop=0, **ENCODER),
        {"input_values": torch.randn(4, 48_000)},
    ),
    "mamba2": text(
        "Mamba2ForCausalLM",
        hidden_size=256,
        num_hidden_layers=2,
        num_heads=8,
        n_groups=1,
        state_size=16,
        chunk_size=32,
        use_cache=False,
    ),
}
