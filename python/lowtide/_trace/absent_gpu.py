"""Makes tracing on fake CUDA tensors follow a named GPU's rules, whether or not there is one.

Left alone, CUDA's autocast turns itself off, attention falls back to its unfused form, and
autograd's engine asks the driver for streams.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from lowtide._ir.dtypes import HALVES
from lowtide._toolchain.targets import Gpu
from lowtide._torch import tracing

aten = torch.ops.aten

# Where PyTorch tries cuDNN's attention before its own.
_PREFER_CUDNN = (90, 100)


@contextlib.contextmanager
def following(gpu: Gpu) -> Iterator[None]:
    def attention(*args: Any, **kwargs: Any) -> Tensor:
        return _attention(gpu.architecture, *args, **kwargs)

    with contextlib.ExitStack() as stack:
        stack.enter_context(tracing.cuda_kernel("scaled_dot_product_attention", attention))
        if not torch.cuda.is_available():
            for patch in (
                mock.patch("torch.cuda.amp.common.amp_definitely_not_available", lambda: False),
                mock.patch("torch.cuda.is_bf16_supported", lambda *_, **__: True),
                mock.patch("torch.autograd.grad", tracing.differentiate),
                tracing.without_real_constants(),
            ):
                stack.enter_context(patch)
        yield


def _attention(
    architecture: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    operands, mask = (query, key, value), attn_mask
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.where(
            mask, 0.0, torch.full((), -math.inf, dtype=query.dtype, device=mask.device)
        )
    trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in operands)
    kernel = choose_kernel(architecture, operands, mask, is_causal)
    if kernel == "flash":
        width = query.shape[-1]
        padded = [F.pad(tensor, (0, -width % 8)) if width % 8 else tensor for tensor in operands]
        scale = width**-0.5 if scale is None else scale
        results = aten._scaled_dot_product_flash_attention(
            *padded, dropout_p, is_causal, scale=scale
        )
        return results[0][..., :width]  # type: ignore[no-any-return]
    if kernel == "cudnn":
        results = aten._scaled_dot_product_cudnn_attention(
            *operands, mask, trains, dropout_p, is_causal, scale=scale
        )
    elif kernel == "efficient":
        if mask is not None:
            length = mask.shape[-1]
            mask = F.pad(mask, (0, -length % 8))[..., :length] if length % 8 else mask
            mask = mask.expand(*query.shape[:-1], key.shape[-2])
        results = aten._scaled_dot_product_efficient_attention(
            *operands, mask, trains, dropout_p, is_causal, scale=scale
        )
    else:
        results = aten._scaled_dot_product_attention_math(
            *operands, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    return results[0]  # type: ignore[no-any-return]


def choose_kernel(
    architecture: int, operands: tuple[Tensor, Tensor, Tensor], mask: Tensor | None, is_causal: bool
) -> str:
    """PyTorch's choice for dense tensors, by the conditions that its kernels document."""
    query, key, value = operands
    if any(t.dim() != 4 or t.stride(-1) != 1 or t.shape[0] != query.shape[0] for t in operands):
        return "math"
    flags, widths = torch.backends.cuda, {tensor.shape[-1] for tensor in operands}
    has_fast_halves = query.dtype in HALVES and architecture >= 80
    if (
        flags.cudnn_sdp_enabled()
        and has_fast_halves
        and architecture in _PREFER_CUDNN
        and not torch.are_deterministic_algorithms_enabled()
        and all(width <= 128 and width % 8 == 0 for width in widths)
        and (mask is None or not mask.requires_grad)
    ):
        return "cudnn"
    if (
        flags.flash_sdp_enabled()
        and has_fast_halves
        and mask is None
        and len(widths) == 1
        and max(widths) <= 256
        and (not is_causal or query.shape[-2] == key.shape[-2])
    ):
        return "flash"
    if (
        flags.mem_efficient_sdp_enabled()
        and (has_fast_halves or query.dtype in (torch.float16, torch.float32))
        and query.shape[1] == key.shape[1] == value.shape[1]
        and all(width * query.element_size() % 16 == 0 for width in widths)
    ):
        return "efficient"
    return "math"
