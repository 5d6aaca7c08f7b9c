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

from lowtide._toolchain.targets import Gpu
from lowtide._torch import tracing
from lowtide._trace.attention_rules import choose_kernel

aten = torch.ops.aten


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
                tracing.without_engine(),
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
    kernel = choose_kernel(architecture, operands, mask, is_causal, dropout_p)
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
