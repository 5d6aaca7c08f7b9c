"""A GPU's fused attention, as operators that can run in pieces.

PyTorch's own cannot: they hand a random state and their lengths from forward to backward, and one
pads its statistics. These call the same kernels, and pass on only one number for
each query.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lowtide._ops.attention_layouts import conform_mask, conform_saved

aten = torch.ops.aten

KERNELS = ("flash", "efficient", "cudnn")

OPERANDS = "Tensor query, Tensor key, Tensor value, Tensor? attn_bias"
# The last says that the mask's rows may need aligning, so that the plan has room for a copy.
SETTINGS = "bool is_causal, float? scale, bool aligns_bias"
_Operands = tuple[Tensor, Tensor, Tensor]
_LOG_2 = math.log(2)


def _twice(tensor: Tensor, dim: int = 2) -> Tensor:
    return torch.cat([tensor, tensor], dim)


def _widen(mask: Tensor | None, dim: int) -> Tensor | None:
    return mask if mask is None else _twice(torch.atleast_2d(mask), dim)


def run_forward(kernel: str, *args: Any, dropout: float = 0.0) -> tuple[Tensor, Tensor]:
    """cuDNN takes no length of 1. A second equal query changes nothing, and a second equal key
    takes half of each query's weight.
    """
    query, key, value, mask, *settings = args
    if kernel == "cudnn" and key.shape[2] == 1:
        doubled = _twice(key), _twice(value), _widen(mask, -1)
        result, statistics = run_forward(kernel, query, *doubled, False, *settings[1:])
        return result, statistics - _LOG_2
    if kernel == "cudnn" and query.shape[2] == 1:
        result, statistics = run_forward(
            kernel, _twice(query), key, value, _widen(mask, -2), *settings
        )
        return result[:, :, :1].contiguous(), statistics[:, :, :1].contiguous()
    is_causal, scale, _ = settings
    op = getattr(aten, f"_scaled_dot_product_{kernel}_attention").default
    more = () if kernel == "flash" else (conform_mask(kernel, mask), True)
    result, statistics, *_ = op(query, key, value, *more, dropout, is_causal, scale=scale)
    return result, statistics.flatten(2)[..., : result.shape[2]].contiguous()


def run_backward(
    kernel: str, tangent: Tensor, *args: Any, dropout: float = 0.0, states: Sequence[Tensor] = ()
) -> _Operands:
    query, key, value, mask, result, statistics, *settings = args
    if kernel == "cudnn" and key.shape[2] == 1:
        doubled = _twice(key), _twice(value), _widen(mask, -1), result, statistics + _LOG_2
        of_query, *of_keys = run_backward(kernel, tangent, query, *doubled, False, *settings[1:])
        return of_query, of_keys[0].sum(2, keepdim=True), of_keys[1].sum(2, keepdim=True)
    if kernel == "cudnn" and query.shape[2] == 1:
        tangent = torch.cat([tangent, torch.zeros_like(tangent)], 2)
        rows = _widen(mask, -2), _twice(result), _twice(statistics)
        of_query, *of_keys = run_backward(
            kernel, tangent, _twice(query), key, value, *rows, *settings
        )
        return of_query[:, :, :1].contiguous(), of_keys[0], of_keys[1]
    is_causal, scale, _ = settings
    mask = conform_mask(kernel, mask)
    tangent, result, statistics = conform_saved(kernel, query, tangent, result, statistics)
    op = getattr(aten, f"_scaled_dot_product_{kernel}_attention_backward").default
    lengths = None, None, query.shape[2], key.shape[2]
    if not states:  # Without dropout, no kernel reads its random state.
        state = torch.empty(
            (), dtype=torch.int64, device="cpu" if kernel == "efficient" else query.device
        )
        states = [query.new_empty(2, dtype=torch.uint64) if kernel == "flash" else state] * 2
    rest: tuple[Any, ...]
    if kernel == "flash":
        rest = result, statistics, *lengths, dropout, is_causal, *states
    elif kernel == "cudnn":
        rest = result, statistics, *states, mask, *lengths, dropout, is_causal
    else:
        rest = mask, result, statistics, *states, dropout, [True, True, True, False], is_causal
    gradients: _Operands = op(tangent, query, key, value, *rest, scale=scale)[:3]
    return gradients


def _define(name: str, schema: str, kernel: str, function: Any) -> Any:
    torch.library.define(f"lowtide::{name}", schema)
    torch.library.impl(f"lowtide::{name}", "default", lambda *args: function(kernel, *args))
    return getattr(torch.ops.lowtide, name)


FORWARDS = {
    kernel: _define(
        f"{kernel}_attention", f"({OPERANDS}, {SETTINGS}) -> (Tensor, Tensor)", kernel, run_forward
    )
    for kernel in KERNELS
}
BACKWARDS = {
    kernel: _define(
        f"{kernel}_attention_backward",
        f"(Tensor grad_out, {OPERANDS}, Tensor out, Tensor logsumexp, {SETTINGS})"
        " -> (Tensor, Tensor, Tensor)",
        kernel,
        run_backward,
    )
    for kernel in KERNELS
}
