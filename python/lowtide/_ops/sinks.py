"""Attention with sinks, traced in two ways side by side.

A sink is one more logit in each row of the softmax, with no value. Models write that out, since
PyTorch's fused kernels have no such argument. The trace keeps their code, from which eager's memory
is predicted, and has a fused call beside it. These operators mark where the two ways part and meet.
None of them ever runs: `_rewrite/sinks` picks one way.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lowtide._torch.recurrent import is_fake


def _define(name: str, arguments: str, like: int) -> Any:
    torch.library.define(f"lowtide::{name}", f"({arguments}) -> Tensor")
    torch.library.register_fake(f"lowtide::{name}", lambda *a: a[like].new_empty(a[like].shape))
    return getattr(torch.ops.lowtide, name).default


EITHER = _define("either", "Tensor written, Tensor fused", 0)
SINKS = _define("add_sinks", "Tensor attended, Tensor sinks", 0)
GRADIENT = _define("sinks_gradient", "Tensor attended, Tensor sinks, Tensor tangent", 1)


class _Fork(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, tensor: Tensor) -> tuple[Tensor, Tensor]:
        return tensor.view_as(tensor), tensor.view_as(tensor)

    @staticmethod
    def backward(_: Any, written: Tensor, fused: Tensor) -> Any:
        return EITHER(written, fused)


class _Join(torch.autograd.Function):
    """The fused call's backward gets the tangent as it is. It is later told of the sinks."""

    @staticmethod
    def forward(context: Any, written: Tensor, attended: Tensor, sinks: Tensor) -> Any:
        context.save_for_backward(attended, sinks)
        return EITHER(written, SINKS(attended, sinks))

    @staticmethod
    def backward(context: Any, tangent: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return tangent, tangent, GRADIENT(*context.saved_tensors, tangent)


def fork(tensor: Tensor) -> Any:
    """One for each way. On real tensors the graph is running in eager, and only as written."""
    return _Fork.apply(tensor) if is_fake(tensor) else (tensor, tensor)


def join(written: Tensor, operands: list[Tensor], mask: Tensor | None, scale: float) -> Any:
    """`operands` are the queries, the keys, the values and the sinks."""
    if not is_fake(written):
        return written
    query, key, value = (tensor.to(written.dtype) for tensor in operands[:3])
    if mask is not None:
        # Beside a sink, even a row that is all hidden gives no weight to such a key.
        mask = mask.masked_fill(mask == torch.finfo(mask.dtype).min, -math.inf).to(written.dtype)
    attended = F.scaled_dot_product_attention(query, key, value, mask, scale=scale)
    return _Join.apply(written, attended, operands[3])
