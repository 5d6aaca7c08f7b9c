"""Causal attention for a piece of the queries, which reads only the keys up to its last.

Kernels disagree on where the diagonal of a rectangle lies, so none is asked. With a mask, the mask
says it. Without one, the keys before the piece are one call that hides nothing, the piece's own
square is a causal one, and the statistics of the two weigh their results.
"""

import functools
import re
from typing import Any

import torch
from torch import Tensor

from lowtide._ops import tiled_attention
from lowtide._torch import OpOverload, schema

aten = torch.ops.aten

_OF_QUERIES = ("query", "grad_out", "out", "logsumexp")
_Arguments = dict[str, Any]


def _call(op: OpOverload, given: _Arguments, keys: slice, is_causal: bool) -> list[Tensor]:
    cut = {name: given[name][:, :, keys] for name in ("key", "value")}
    if mask := _find_mask(given):
        cut[mask] = given[mask][..., keys]
    return list(op(**given | cut | {"is_causal": is_causal}))


def _find_mask(given: _Arguments) -> str | None:
    return next((name for name in ("attn_mask", "attn_bias") if given.get(name) is not None), None)


def _call_on_earlier_keys(op: OpOverload, given: _Arguments, first: int) -> list[Tensor]:
    """Heads that share their keys run as one, or each would get a gradient for all the keys."""
    groups, (heads, length) = given["key"].shape[1], given["query"].shape[1:3]
    folded = {
        name: given[name].unflatten(1, (groups, -1)).flatten(2, 3)
        for name in _OF_QUERIES
        if name in given
    }
    results = _call(op, given | folded, slice(first), is_causal=False)
    for index in range(1 if "grad_out" in given else 2):
        results[index] = results[index].unflatten(2, (heads // groups, length)).flatten(1, 2)
    return results


def _forward(op: OpOverload, given: _Arguments, first: int, end: int) -> list[Tensor]:
    if _find_mask(given):
        return _call(op, given, slice(end), is_causal=False)
    result, statistics = _call(op, given, slice(first, end), is_causal=True)
    if first > 0:
        earlier, its_statistics = _call_on_earlier_keys(op, given, first)
        share = (its_statistics - statistics).sigmoid_().unsqueeze(-1)
        result.copy_(result.to(share.dtype).lerp(earlier.to(share.dtype), share))
        torch.logaddexp(statistics, its_statistics, out=statistics)
    return [result, statistics]


def _backward(op: OpOverload, given: _Arguments, first: int, end: int) -> list[Tensor]:
    """Given the final result and statistics, each range of keys has gradients of its own."""
    if _find_mask(given):
        parts = [_call(op, given, slice(end), is_causal=False)]
    else:
        parts = [_call_on_earlier_keys(op, given, first)] if first > 0 else []
        parts.append(_call(op, given, slice(first, end), is_causal=True))
    of_query = functools.reduce(Tensor.add_, [part.pop(0) for part in reversed(parts)])
    of_keys = (
        _join([part.pop(0) for part in parts], given[name].shape) for name in ("key", "value")
    )
    return [of_query, *of_keys]


def _join(parts: list[Tensor], shape: torch.Size) -> Tensor:
    """The later keys get zeros."""
    like, start = parts[0], 0
    whole = torch.empty_permuted(shape, like.dim_order(), dtype=like.dtype, device=like.device)
    for part in parts:
        whole.narrow(2, start, part.shape[2]).copy_(part)
        start += part.shape[2]
    whole[:, :, start:].zero_()
    return whole


def _define(op: OpOverload) -> str:
    """It takes the arguments of `op`, and then the position of its first query."""
    names = [formal.name for formal in schema(op).arguments]
    compute = _backward if "grad_out" in names else _forward

    def run(*args: Any) -> tuple[Tensor, ...]:
        given, first = dict(zip(names, args[:-1], strict=True)), args[-1]
        return tuple(compute(op, given, first, first + given["query"].shape[2]))

    name = f"lowtide::{op.name().split('::')[1].removeprefix('_scaled_dot_product_')}_piece"
    signature = re.sub(r"^[^(]*|\*, |=[\w.]+", "", str(schema(op)))
    torch.library.define(name, signature.replace(") ->", ", int first) ->"))
    torch.library.impl(name, ("cpu", "cuda"), run)
    return name


# The name of the operator for the pieces of each call.
PIECES = {
    packet.default: _define(packet.default)
    for packet in (
        aten._scaled_dot_product_flash_attention_for_cpu,
        aten._scaled_dot_product_flash_attention_for_cpu_backward,
        *tiled_attention.FORWARDS.values(),
        *tiled_attention.BACKWARDS.values(),
    )
}
