"""Builds a model of the Hugging Face hub from its config alone, with a batch to train it on."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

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


def need(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        raise ValueError(f"this needs {error.name}: pip install 'lowtide[fit]'") from None


@dataclass(frozen=True)
class Model:
    """A config, with the class that trains it."""

    config: Any
    head: str
    kind: Any

    @property
    def unit(self) -> str | None:
        """What a length counts, or None if the config fixes the size of a sample."""
        units = {"IMAGE_CLASSIFICATION": None, "CTC": "samples", "AUDIO_CLASSIFICATION": "samples"}
        return units.get(self.head, "tokens")

    @property
    def reads_images(self) -> bool:
        """Beside text, of which its batch is made."""
        return self.head == "IMAGE_TEXT_TO_TEXT"

    @property
    def longest(self) -> int | None:
        """The length that its positions allow."""
        limits = (getattr(self.config.get_text_config(), name, None) for name in _LIMITS)
        found = next((limit for limit in limits if limit and limit > 0), None)
        return found if self.unit == "tokens" else None

    def build(self, dtype: torch.dtype, lora: int, quantize: str | None) -> nn.Module:
        """On the default device, in training mode, and without values."""
        with need("transformers.initialization").no_init_weights():
            model = self.kind._from_config(self.config, dtype=dtype)
        model.tie_weights()
        if self.reads_images:  # Text reaches no other weight, so none gets a gradient or a state.
            model.requires_grad_(False)
            for part in model.get_decoder(), model.get_output_embeddings():
                part.requires_grad_(True)
        if quantize:
            with torch.device("cpu"):  # For the codebooks, which are computed from values.
                _quantize(model, quantize, dtype)
        if lora:
            peft = need("peft")
            model = peft.get_peft_model(model, peft.LoraConfig(r=lora, target_modules="all-linear"))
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
    return describe(config)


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
    return Model(config, *next(named, kinds[0]))


def _quantize(model: Any, kind: str, dtype: torch.dtype) -> None:
    """As QLoRA does: every linear layer but the head, with the scales quantized too."""
    bnb, head = need("bitsandbytes"), model.get_output_embeddings()
    packing = {"compress_statistics": True, "quant_type": kind}
    bnb.functional.quantize_4bit(torch.ones(64, 64), **packing)  # It caches them where this is.
    for name, linear in list(model.named_modules()):
        if type(linear) is not nn.Linear or linear is head:
            continue
        sizes = linear.in_features, linear.out_features
        packed = bnb.nn.Linear4bit(*sizes, False, dtype, device="meta", **packing)
        values, state = bnb.functional.quantize_4bit(linear.weight.data, **packing)
        packed.weight = bnb.nn.Params4bit(values, False, state, bnb_quantized=True, **packing)
        packed.bias = linear.bias
        model.set_submodule(name, packed)
    model.is_loaded_in_4bit = True


def find_layers(model: nn.Module) -> set[str]:
    """The paths of the modules that the library's checkpointing wraps."""
    layer = need("transformers").GradientCheckpointingLayer
    return {path for path, module in model.named_modules() if isinstance(module, layer)}
