"""Shows Dynamo a trainer's batches so that one trace serves them all."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from lowtide._ir.sizes import expect_growth
from lowtide._torch import dynamo, function_modes

_LIMITS = ("max_length", "max_completion_length")  # Settings of trainers whose lengths vary.


@contextlib.contextmanager
def steadying(args: list[Any], kwargs: dict[str, Any], settings: Any) -> Iterator[None]:
    """Around a model's call. `settings` are the trainer's.

    TRL pads each batch to its own length, and a cached loss cuts a batch into pieces. Dynamo would
    trace anew for another length, and for a piece with other strides or another offset.
    """
    holders: list[Any] = [args, kwargs, *(v for v in (*args, *kwargs.values()) if type(v) is dict)]
    places = [
        (holder, key)
        for holder in holders
        for key in (range(len(args)) if holder is args else holder)
        if type(holder[key]) is Tensor
    ]
    pieces = [(holder, key, holder[key]) for holder, key in places if _is_piece(holder[key])]
    copies = [piece.clone().contiguous() for _, _, piece in pieces]
    versions = [*map(function_modes.count_changes, copies)]
    for (holder, key, _), copy in zip(pieces, copies, strict=True):
        holder[key] = copy
    if pieces or kwargs.get("fused_lm_head") or any(hasattr(settings, name) for name in _LIMITS):
        named = {key: holder[key] for holder, key in places}
        if (
            tokens := named.get("input_ids", named.get("labels"))
        ) is not None and tokens.dim() == 2:
            _vary([holder[key] for holder, key in places], tokens, settings)
    try:
        yield
    finally:
        for (holder, key, piece), copy, version in zip(pieces, copies, versions, strict=True):
            if function_modes.count_changes(copy) != version:
                piece.copy_(copy)
            if isinstance(holder, dict) and holder.get(key) is copy:
                holder[key] = piece


def _is_piece(tensor: Tensor) -> bool:
    """Only of tokens and masks, which cost nothing to copy."""
    is_small = tensor.dim() == 2 and not (tensor.is_floating_point() or tensor.is_complex())
    return is_small and tensor.nbytes < tensor.untyped_storage().nbytes()


def _vary(tensors: list[Tensor], tokens: Tensor, settings: Any) -> None:
    """One plan for the longest batch serves them all."""
    batch, length = tokens.shape
    longest = max(getattr(settings, "max_length", None) or 2 * length, length)
    for tensor in tensors:
        if tensor.shape[:2] == tokens.shape:
            expect_growth(tensor, (batch, longest))
            dynamo.trace_symbolically(tensor, range(2))
