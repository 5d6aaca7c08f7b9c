"""Causal attention for a piece of the queries, which reads only the keys up to its last.

Kernels disagree on where the diagonal of a rectangle lies, so none is asked. With a mask, the mask
says it. Without one, the keys before the piece are a call that hides nothing, the piece's own
square is a causal one, and the statistics of the calls weigh their results.

cuDNN compiles a graph for each set of sizes and strides. So its calls take the keys in a few fixed
amounts, from copies whose strides do not show the length. A new length then compiles only the calls
that reach its last key.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lowtide._ops import tiled_attention
from lowtide._ops.attention_layouts import align_rows, pack
from lowtide._torch import OpOverload, schema

aten = torch.ops.aten

_OF_QUERIES = ("query", "grad_out", "out", "logsumexp")
_OF_KEYS = ("key", "value")
_LEAST_BLOCKS = 4  # A block's keys, values and their gradients then take no more than the keys do.
_CPU_LANES = 16  # Keys after the last whole vector get another exponential, with other last bits.
_Arguments = dict[str, Any]
_Parts = Iterator[tuple[slice, list[Tensor]]]


@dataclass(frozen=True)
class _Piece:
    """The arguments of `op` for the queries from `first` to `end`, among `length` in all."""

    op: OpOverload
    given: _Arguments
    first: int
    end: int
    length: int

    @property
    def mask(self) -> str | None:
        names = ("attn_mask", "attn_bias")
        return next((name for name in names if self.given.get(name) is not None), None)

    @property
    def keeps_shapes(self) -> bool:
        """The last piece has sizes of its own anyway."""
        return compiles_each_shape(self.op) and self.end < self.length

    def cover_keys(self, unit: int) -> slice:
        """Those up to the last query, in whole units. The mask hides any extra ones."""
        return slice(0, min(-(-self.end // unit) * unit, self.length))

    def call(self, keys: slice, is_causal: bool = False, **others: Tensor) -> list[Tensor]:
        given = self.given | others | {name: self.given[name][:, :, keys] for name in _OF_KEYS}
        if self.mask:
            given[self.mask] = given[self.mask][..., keys]
        if self.keeps_shapes and keys.stop < self.length:
            given |= {
                name: pack(given[name]) for name in (*_OF_QUERIES, *_OF_KEYS) if name in given
            }
            given |= {self.mask: align_rows(given[self.mask])} if self.mask else {}
        return list(self.op(**given | {"is_causal": is_causal}))

    def cut_keys(self, stop: int) -> Iterator[slice]:
        """Blocks of the piece's own length times a power of two, or else all of them at once."""
        count = self.end - self.first
        blocks = max(self.length // (_LEAST_BLOCKS * count), 1)
        start, size = 0, (count << blocks.bit_length() - 1) if self.keeps_shapes else stop
        size = max(size // 2, 1) if self.keeps_shapes and 2 * size > self.length else size
        while start < stop:
            while start + size > stop:
                size //= 2
            yield slice(start, start + size)
            start += size

    def call_on_earlier_keys(self) -> _Parts:
        """Heads that share their keys run as one, or each would get a gradient for all the keys."""
        groups, count = self.given["key"].shape[1], self.end - self.first
        names = [name for name in _OF_QUERIES if name in self.given and self.first > 0]
        folded = {name: _fold(self.given[name], groups) for name in names}
        for keys in self.cut_keys(self.first):
            results = self.call(keys, False, **folded)
            for index in range(1 if "grad_out" in self.given else 2):
                results[index] = results[index].unflatten(2, (-1, count)).flatten(1, 2)
            yield keys, results


def compiles_each_shape(op: OpOverload) -> bool:
    return "cudnn" in op.name()


def _fold(tensor: Tensor, groups: int) -> Tensor:
    """The heads of each group follow each other as tokens, and a token's groups lie together."""
    return torch.unflatten(tensor, 1, (groups, -1)).movedim(1, 3).flatten(1, 2).transpose(1, 2)


def _forward_masked(piece: _Piece) -> list[Tensor]:
    """Outputs must not depend on the plan, so a query meets all its keys in one call."""
    count = piece.end - piece.first
    if not piece.keeps_shapes:
        return piece.call(piece.cover_keys(_CPU_LANES if piece.given["key"].is_cpu else 1))
    keys = piece.cover_keys(count << max((piece.end // count).bit_length() - 2, 0))
    # In halves, so that only half of the mask is copied at a time.
    cut = [name for name in ("query", "attn_bias") if piece.given[name].shape[2] == count]
    halves = zip(*(piece.given[name].chunk(2, 2) for name in cut), strict=True)
    parts = [piece.call(keys, False, **dict(zip(cut, half, strict=True))) for half in halves]
    return [_join(each) for each in zip(*parts, strict=True)]


def _join(parts: tuple[Tensor, ...]) -> Tensor:
    order = parts[0].dim_order()
    joined = torch.cat([part.permute(order) for part in parts], order.index(2))
    return joined.permute([*map(order.index, range(len(order)))])


def _forward(piece: _Piece) -> list[Tensor]:
    if piece.mask:
        return _forward_masked(piece)
    result, statistics = piece.call(slice(piece.first, piece.end), is_causal=True)
    if piece.first == 0:
        return [result, statistics]
    merged = result.to(statistics.dtype)
    for _, (earlier, its_statistics) in piece.call_on_earlier_keys():
        share = (its_statistics - statistics).sigmoid_().unsqueeze(-1)
        merged.lerp_(earlier.to(merged.dtype), share)
        torch.logaddexp(statistics, its_statistics, out=statistics)
    return [result.copy_(merged), statistics]


def _list_backwards(piece: _Piece) -> _Parts:
    """Given the final result and statistics, each range of keys has gradients of its own."""
    if piece.mask:
        yield from ((keys, piece.call(keys)) for keys in piece.cut_keys(piece.end))
        return
    yield from piece.call_on_earlier_keys()
    square = slice(piece.first, piece.end)
    yield square, piece.call(square, is_causal=True)


def _backward(piece: _Piece) -> list[Tensor]:
    of_query: list[Tensor] = []  # The sum of the earlier parts, and the latest part.
    of_keys: dict[str, Tensor] = {}
    for keys, gradients in _list_backwards(piece):
        if len(of_query) == 2:
            of_query = [of_query[0].to(piece.given["logsumexp"].dtype).add_(of_query[1])]
        of_query.append(gradients.pop(0))
        for name in _OF_KEYS:
            if name not in of_keys:
                of_keys[name] = _make_whole(gradients[0], piece)
            of_keys[name][:, :, keys].copy_(gradients.pop(0))
    total = of_query.pop()
    return [total.add_(*of_query) if of_query else total, *of_keys.values()]


def _make_whole(part: Tensor, piece: _Piece) -> Tensor:
    """Room for the gradients of all the keys, with zeros for those after the piece."""
    shape = (*part.shape[:2], piece.length, part.shape[3])
    whole = torch.empty_permuted(shape, part.dim_order(), dtype=part.dtype, device=part.device)
    whole[:, :, piece.end :].zero_()
    return whole


def _define(op: OpOverload) -> str:
    """It takes the arguments of `op`, and then the position of its first query."""
    names = [formal.name for formal in schema(op).arguments]
    compute = _backward if "grad_out" in names else _forward

    def run(*args: Any) -> tuple[Tensor, ...]:
        given, first = dict(zip(names, args[:-1], strict=True)), args[-1]
        end, length = first + given["query"].shape[2], given["key"].shape[2]
        return tuple(compute(_Piece(op, given, first, end, length)))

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
