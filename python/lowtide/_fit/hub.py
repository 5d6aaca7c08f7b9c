"""Builds a model of the Hugging Face hub from its config alone, with a batch to train it on."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from lowtide._fit import quantized
from lowtide._fit.packages import need

# The heads that can be planned, in the order in which they are tried if a config names none.
_HEADS = (
    "SPEECH_SEQ_2_SEQ",
    "IMAGE_TEXT_TO_TEXT",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "MASKED_LM",
    "CTC",
    "IMAGE_CLASSIFICATION",
    "AUDIO_CLASSIFICATION",
    "CAUSAL_LM",
)
_LIMITS = ("max_target_positions", "max_position_embeddings")
_USUAL_IMAGE = 224


@dataclass(frozen=True)
class Model:
    """A config, with the class that trains it."""

    config: Any
    head: str
    kind: Any
    packing: quantized.Packing | None = None  # That of a quantized checkpoint.
    packing_note: str | None = None
    source: str | None = None  # The name or the folder that the config came from.

    @property
    def unit(self) -> str | None:
        """What a length counts, or None if the config fixes the size of a sample."""
        units = {"IMAGE_CLASSIFICATION": None, "CTC": "samples", "AUDIO_CLASSIFICATION": "samples"}
        return units.get(self.head, "tokens")

    @property
    def reads_images(self) -> bool:
        """Beside text."""
        return self.head == "IMAGE_TEXT_TO_TEXT"

    @property
    def generates_text(self) -> bool:
        """With a decoder alone, as TRL's trainers need."""
        is_decoder = self.head == "CAUSAL_LM" or self.reads_images
        return is_decoder and not getattr(self.config, "is_encoder_decoder", False)

    @property
    def longest(self) -> int | None:
        """The length that its positions allow."""
        limits = (getattr(self.config.get_text_config(), name, None) for name in _LIMITS)
        found = next((limit for limit in limits if limit and limit > 0), None)
        return found if self.unit == "tokens" else None

    def build(
        self, dtype: torch.dtype, lora: int, quantize: str | None, has_images: bool = False
    ) -> nn.Module:
        """On the default device, in training mode, and without values."""
        with need("transformers.initialization").no_init_weights():
            model = self.kind._from_config(self.config, dtype=dtype)
        model.tie_weights()
        if packing := quantized.Packing(kind=quantize) if quantize else self.packing:
            quantized.pack(model, packing, dtype)
        is_blind = self.reads_images and not has_images
        text = (model.get_decoder(), model.get_output_embeddings()) if is_blind else ()
        if lora:
            peft = need("peft")
            model = peft.get_peft_model(model, peft.LoraConfig(r=lora, target_modules="all-linear"))
        if text:  # Text reaches no other weight, so none gets a gradient or a state.
            reached = {id(weight) for part in text for weight in part.parameters()}
            for weight in model.parameters():
                weight.requires_grad_(weight.requires_grad and id(weight) in reached)
        return model.train()  # type: ignore[no-any-return]

    def make_batch(self, batch: int, length: int, dtype: torch.dtype) -> dict[str, Tensor]:
        """On the default device. The first tensor has the length for its second dimension."""
        config, classes = self.config, torch.zeros(batch, dtype=torch.int64)
        if self.head == "IMAGE_CLASSIFICATION":
            side = getattr(config, "image_size", None) or _USUAL_IMAGE
            sides = (side, side) if isinstance(side, int) else side
            pixels = torch.zeros(batch, getattr(config, "num_channels", 3), *sides, dtype=dtype)
            return {"pixel_values": pixels, "labels": classes}
        if self.unit == "samples":
            audio = {"input_values": torch.zeros(batch, length, dtype=dtype)}
            return audio if self.head == "CTC" else audio | {"labels": classes}
        labels = {"labels": torch.zeros(batch, length, dtype=torch.int64)}
        if self.head != "SPEECH_SEQ_2_SEQ":
            return {"input_ids": torch.zeros_like(labels["labels"])} | labels
        if not hasattr(config, "num_mel_bins"):
            raise ValueError(
                f"the config of a {config.model_type} does not say what audio it takes"
            )
        frames = batch, config.num_mel_bins, 2 * config.max_source_positions
        return labels | {"input_features": torch.zeros(frames, dtype=dtype)}

    @property
    def loss(self) -> Callable[[Any], Tensor]:
        """CTC's own depends on the lengths of the labels, and is small beside what leads to it."""
        if self.head == "CTC":
            return lambda output: output.logits.log_softmax(-1, torch.float32).mean()
        return lambda output: output.loss


def read(name: str) -> Model:
    """`name` is on the hub, or is a folder with a `config.json`. Nothing else is fetched or run."""
    hf = need("transformers")
    hf.logging.set_verbosity_error()
    try:
        config = hf.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"cannot read a config from {name!r}; give a name on the Hugging Face hub, such as "
            f"HuggingFaceTB/SmolLM2-135M-Instruct, or a folder with a config.json ({cause})"
        ) from None
    return replace(describe(config), source=name)


def describe(config: Any) -> Model:
    hf = need("transformers")
    tables = ((head, getattr(hf, f"MODEL_FOR_{head}_MAPPING")) for head in _HEADS)
    found = [(head, table[type(config)]) for head, table in tables if type(config) in table]
    if not found:
        raise ValueError(
            f"a {config.model_type} has no head that lowtide fit can train; it takes language "
            "models, image and audio classifiers, and speech recognizers. Use lowtide.plan"
        )
    kinds = [(head, kind[0] if isinstance(kind, tuple) else kind) for head, kind in found]
    named = (pair for pair in kinds if pair[1].__name__ in (config.architectures or ()))
    for part in (config, config.get_text_config()):
        if hasattr(part, "use_cache"):
            part.use_cache = False  # As every trainer has it.
        # These are drawn on the host, where no trace follows. A step that drops nothing holds most.
        for name, value in vars(part).items():
            if (name.endswith("layerdrop") or name == "apply_spec_augment") and value:
                setattr(part, name, type(value)(0))
    given = (
        getattr(part, "quantization_config", None) for part in (config, config.get_text_config())
    )
    settings: Any = next(filter(None, given), None)
    settings = settings.to_dict() if hasattr(settings, "to_dict") else settings
    return Model(config, *next(named, kinds[0]), *quantized.read(settings))


def count_stacked_bytes(model: nn.Module) -> int:
    """Those of the weights that are a matrix for each expert."""
    experts = (module for module in model.modules() if hasattr(module, "num_experts"))
    return sum(w.nbytes for m in experts for w in m.parameters(recurse=False) if w.dim() == 3)


def find_layers(model: nn.Module) -> set[str]:
    """The paths of the modules that the library's checkpointing wraps."""
    layer = need("transformers").GradientCheckpointingLayer
    return {path for path, module in model.named_modules() if isinstance(module, layer)}
