"""Gives a model's weights the form that they have in training, if its checkpoint is quantized.

Only bitsandbytes' 4-bit layers are built as they really are. Some formats are unpacked for good
before training. For the others a stand-in holds as many bytes, and unpacks a weight at each use.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lowtide._fit.packages import need

# By method, who unpacks it.
_UNPACKED = {
    "mxfp4": "TRL unpacks it as it loads, since it cannot be trained",
    "fp8": "TRL unpacks it as it loads",
    "compressed-tensors": "It is unpacked for good in the first forward",
}
_USUAL_GROUP = 128


@dataclass(frozen=True)
class Packing:
    """How frozen linear layers are stored."""

    method: str = "bitsandbytes"
    bits: int = 4
    group: int = -1  # The inputs that share a scale, or -1 for all of them.
    kind: str = "nf4"  # This and the next two are bitsandbytes' settings for 4 bits.
    packs_scales: bool = True
    dtype: torch.dtype | None = None  # Of the products. By default, the model's.
    skipped: tuple[str, ...] | None = None  # By default, the head.

    @property
    def is_stand_in(self) -> bool:
        return (self.method, self.bits) != ("bitsandbytes", 4)


def read(settings: dict[str, Any] | None) -> tuple[Packing | None, str | None]:
    """From a config's `quantization_config`: the packing that training keeps, and a note on it."""
    if not settings:
        return None, None
    is_bnb = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    method = "bitsandbytes" if is_bnb else settings.get("quant_method")
    method = getattr(method, "value", method)
    if method in _UNPACKED:
        return None, (
            f"The checkpoint is quantized with {method}. {_UNPACKED[method]}, "
            "so the weights are counted unpacked."
        )
    if method == "bitsandbytes":
        own = need("transformers").BitsAndBytesConfig.from_dict(dict(settings))
        skipped = own.llm_int8_skip_modules and tuple(own.llm_int8_skip_modules)
        packing = Packing(
            bits=8 if own.load_in_8bit else 4,
            kind=own.bnb_4bit_quant_type,
            packs_scales=own.bnb_4bit_use_double_quant,
            dtype=own.bnb_4bit_compute_dtype,
            skipped=skipped or None,
        )
    elif method in ("gptq", "awq"):
        bits, group = settings.get("bits", 4), settings.get("group_size", _USUAL_GROUP)
        if bits not in range(2, 9) or not isinstance(group, int) or group == 0:
            raise ValueError(f"the quantization_config has {bits!r} bits in groups of {group!r}")
        skipped = settings.get("modules_to_not_convert")
        packing = Packing(method, bits, group, skipped=tuple(skipped) if skipped else None)
    else:
        raise ValueError(
            f"the checkpoint is quantized with {method!r}, and lowtide fit does not know what that "
            "holds in training; give it the model that the checkpoint was made from"
        )
    note = f"The checkpoint's linear layers are quantized to {packing.bits} bits with {method}."
    if packing.is_stand_in:
        note += (
            " Each is taken to be unpacked for its products, and planned. The format's own"
            " kernels may hold more, and may run outside the plan."
        )
    return packing, note


def pack(model: Any, packing: Packing, dtype: torch.dtype) -> None:
    """The layers that transformers would pack. Stacked experts are no linear layers, and stay."""
    quantizers = need("transformers.quantizers")
    skipped = quantizers.HfQuantizer.get_modules_to_not_convert(
        model,
        packing.skipped and list(packing.skipped),
        getattr(model, "_keep_in_fp32_modules", None),
        add_default_skips=packing.method != "bitsandbytes",
    )
    converts = need("transformers.quantizers.quantizers_utils").should_convert_module
    for name, layer in list(model.named_modules()):
        is_transposed = isinstance(layer, need("transformers").Conv1D)
        if (is_transposed or type(layer) is nn.Linear) and converts(name, skipped):
            weight = layer.weight.data.t().contiguous() if is_transposed else layer.weight.data
            if packing.is_stand_in:
                packed: nn.Module = _PackedLinear(weight, packing)
            else:
                with torch.device("cpu"):  # For the codebooks, which are computed from values.
                    packed = _pack_4bit(weight, packing, packing.dtype or dtype)
            packed.bias = layer.bias
            model.set_submodule(name, packed)
    model.is_loaded_in_4bit = not packing.is_stand_in


def _pack_4bit(weight: Tensor, packing: Packing, dtype: torch.dtype) -> nn.Module:
    bnb = need("bitsandbytes")
    settings = {"compress_statistics": packing.packs_scales, "quant_type": packing.kind}
    bnb.functional.quantize_4bit(torch.ones(64, 64), **settings)  # It caches its codebooks here.
    layer = bnb.nn.Linear4bit(*weight.shape[::-1], False, dtype, device="meta", **settings)
    values, state = bnb.functional.quantize_4bit(weight, **settings)
    layer.weight = bnb.nn.Params4bit(values, False, state, bnb_quantized=True, **settings)
    return layer  # type: ignore[no-any-return]


class _PackedLinear(nn.Linear):
    """It has the sizes of a packed layer, and none of its arithmetic."""

    def __init__(self, weight: Tensor, packing: Packing) -> None:
        rows, columns = weight.shape
        super().__init__(columns, rows, False, device="meta", dtype=weight.dtype)
        groups = -(-columns // packing.group) if packing.group > 0 else 1
        # A group has a scale in 16 bits, and a zero point that is packed like the values.
        width = -(-(columns + groups) * packing.bits // 8)
        self.weight = nn.Parameter(weight.new_empty(rows, width, dtype=torch.uint8), False)
        self.scales = nn.Parameter(weight.new_empty(rows, groups, dtype=torch.float16), False)

    def forward(self, input: Tensor) -> Tensor:
        result: Tensor = _PackedProduct.apply(input, self.weight, self.scales, self.in_features)
        return result if self.bias is None else result + self.bias.to(result.dtype)


class _PackedProduct(torch.autograd.Function):
    """Backward unpacks the weight again."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, packed: Tensor, scales: Tensor, columns: int) -> Tensor:
        ctx.save_for_backward(packed, scales)
        ctx.columns = columns
        return F.linear(rows, _unpack(packed, scales, columns, rows.dtype))

    @staticmethod
    def backward(ctx: Any, tangent: Tensor) -> tuple[Tensor | None, ...]:
        packed, scales = ctx.saved_tensors
        return tangent @ _unpack(packed, scales, ctx.columns, tangent.dtype), None, None, None


def _unpack(packed: Tensor, scales: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
    return F.pad(packed, (0, columns - packed.shape[1])).to(dtype) * scales[:, :1].to(dtype)
