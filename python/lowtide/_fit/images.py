"""Puts images into a batch, as the model's own image processor would prepare them.

The model itself says how many tokens they become: its vision tower runs once, on fake tensors.
"""

import inspect
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowtide import _torch
from lowtide._fit.packages import need
from lowtide._toolchain.targets import Target
from lowtide._trace import fake_run

_SHADE = 200  # Of each pixel. An image of zeros would be taken for padding.
# The settings of a processor that a config has too, and their names there.
_SHARED = {
    "patch_size": "patch_size",
    "temporal_patch_size": "temporal_patch_size",
    "merge_size": "spatial_merge_size",
    "image_grid_pinpoints": "image_grid_pinpoints",
}


class Images(NamedTuple):
    """Those of one sample, before they are processed."""

    number: int
    height: int
    width: int


@dataclass(frozen=True)
class Prepared:
    """The images of one sample, as the model takes them."""

    arguments: dict[str, Tensor]
    tokens: Tensor  # Each image's placeholders, and a token of text behind them.
    marks: dict[str, Tensor]  # The arguments that say which of those stand for an image.
    is_guessed: bool  # Whether the processor has the library's defaults.

    def add_to(self, rows: int, length: int) -> dict[str, Tensor]:
        """A batch whose samples all begin with these. Its tensors have values."""
        if length <= len(self.tokens):
            raise ValueError(
                f"the images take {len(self.tokens):,} tokens, which leaves no text in a --length "
                f"of {length:,}"
            )
        batch = {}
        for name, start in {"input_ids": self.tokens, **self.marks}.items():
            batch[name] = torch.cat([start, start[-1:].expand(length - len(start))]).repeat(rows, 1)
        return batch | {name: torch.cat([x] * rows) for name, x in self.arguments.items()}


def prepare(images: Images, model: Any, source: str | None, target: Target) -> Prepared:
    """`source` is where the config came from, and may have that of a processor."""
    config, taken = model.config, inspect.signature(model.forward).parameters
    placeholder = getattr(config, "image_token_id", None)
    if placeholder is None or not hasattr(model.base_model, "get_image_features"):
        raise ValueError(
            f"a {config.model_type} does not turn its images into tokens of the text, which is "
            "all that --images knows; give lowtide.plan a real batch"
        )
    processor, is_guessed = _find_processor(config, source)
    picture = torch.full((3, images.height, images.width), _SHADE, dtype=torch.uint8)
    made = processor(
        images=[[picture] * images.number], return_tensors="pt", input_data_format="channels_first"
    )
    arguments = {name: torch.as_tensor(value) for name, value in made.items() if name in taken}
    each = fake_run.run(target, _count_tokens, (model, arguments), _find_autocast(model)).result
    text = int(placeholder == 0)
    tokens = torch.tensor(([placeholder] * (each // images.number) + [text]) * images.number)
    names = [name for name in ("mm_token_type_ids", "token_type_ids") if name in taken]
    marks = dict.fromkeys(names[:1], (tokens == placeholder).long())
    return Prepared(arguments, tokens, marks, is_guessed)


def set_tower_apart(model: Any) -> None:
    """Have it traced once, as a graph of its own.

    A real step breaks its graph behind the tower too, to check the number of placeholders. But
    Dynamo would trace the tower again for each function that the break lies within.
    """
    if hasattr(model.base_model, "get_image_features"):
        model.base_model.get_image_features = types.MethodType(_run_tower, model.base_model)


@torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
def _run_tower(owner: Any, *args: Any, **kwargs: Any) -> Any:
    return type(owner).get_image_features(owner, *args, **kwargs)


def _find_autocast(model: Any) -> torch.dtype | None:
    """A processor gives fp32, and not every tower casts that."""
    return None if model.dtype is torch.float32 else model.dtype


def _count_tokens(model: Any, arguments: dict[str, Tensor]) -> int:
    features = model.base_model.get_image_features(**arguments, return_dict=True).pooler_output
    return sum(each.numel() // each.shape[-1] for each in _torch.tree_leaves(features))


def _find_processor(config: Any, source: str | None) -> tuple[Any, bool]:
    need("torchvision")
    hf = need("transformers")
    try:
        if source is not None:
            return hf.AutoImageProcessor.from_pretrained(source, trust_remote_code=False), False
    except OSError:  # It has no file for one.
        pass
    kinds = hf.IMAGE_PROCESSOR_MAPPING.get(type(config), None) or {}
    if not (kind := next(filter(None, (kinds.get("torchvision"), *kinds.values())), None)):
        raise ValueError(f"--images needs the preprocessor_config.json of this {config.model_type}")
    return kind(**dict(_adapt(kind(), config))), True


def _adapt(default: Any, config: Any) -> Iterator[tuple[str, Any]]:
    """The settings in which a default processor must follow the model."""
    vision = getattr(config, "vision_config", config)
    for name, theirs in _SHARED.items():
        value = getattr(vision, theirs, getattr(config, theirs, None))
        if value is not None and getattr(default, name, None) is not None:
            yield name, value
    side = getattr(vision, "image_size", None)
    if not isinstance(side, int) or getattr(default, "patch_size", None) is not None:
        return  # It cuts an image of any size into patches.
    if tile := getattr(default, "max_image_size", None):  # It splits an image into so many tiles.
        across = dict(default.size)["longest_edge"] // dict(tile)["longest_edge"]
        yield "max_image_size", {"longest_edge": side}
        yield "size", {"longest_edge": across * side}
        return
    for name in "size", "crop_size":
        if sizes := getattr(default, name, None):
            yield name, {key: side for key, value in dict(sizes).items() if value}
