"""What is known of the operators of the libraries that pack weights into fewer bits."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lowtide._torch import OpOverload

_LIBRARIES = ("bitsandbytes", "torchao")
_NESTED_BLOCK = 256  # Of the scales, where those are quantized too.


def is_repeatable(op: OpOverload) -> bool:
    """These only unpack, so their results can be dropped and made again next to each use."""
    return op.namespace in _LIBRARIES and "dequantize" in op.name()


def list_decompositions() -> dict[OpOverload, Callable[..., Any]]:
    """A product with a packed weight becomes an ordinary one, which can be repeated and streamed.

    For as many rows as training has, the library itself unpacks and multiplies in just this way.
    """
    product = getattr(torch.ops.bitsandbytes, "gemm_4bit", None)
    return {product.default: _multiply_4bit} if product else {}


def _multiply_4bit(
    rows: Tensor,
    packed: Tensor,
    shape: list[int],
    scales: Tensor,
    block: int,
    kind: str,
    bias: Tensor | None = None,
    absmax_8bit: Tensor | None = None,
    absmax_code: Tensor | None = None,
    absmax_offset: Tensor | None = None,
) -> Tensor:
    ops = torch.ops.bitsandbytes
    if absmax_8bit is not None:
        nested = absmax_8bit, scales, absmax_code, _NESTED_BLOCK, torch.float32
        scales = ops.dequantize_blockwise.default(*nested) + absmax_offset
    weight = ops.dequantize_4bit.default(packed, scales, block, kind, shape, rows.dtype)
    return F.linear(rows, weight, bias)
