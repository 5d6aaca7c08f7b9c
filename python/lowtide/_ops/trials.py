"""Runs a library call on made-up tensors, to learn what its schema does not say."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from lowtide import _torch

REFUSALS = (RuntimeError, IndexError, TypeError, ValueError)  # Of arguments that a call dislikes.


def call(op: _torch.OpOverload, args: Sequence[Any]) -> list[Any]:
    """`args` are all the arguments, in the order of the schema. The results are flattened."""
    pairs = zip(_torch.schema(op).arguments, args, strict=True)
    named = {formal.name: arg for formal, arg in pairs if formal.kwarg_only}
    return _torch.tree_leaves(op(*args[: len(args) - len(named)], **named))


@contextlib.contextmanager
def apart(device: torch.device) -> Iterator[None]:
    """A trial draws none of the user's random numbers, and none of their modes sees it."""
    on_gpu = [device] if device.type == "cuda" else []
    with (
        _torch.without_modes(),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        torch.random.fork_rng(on_gpu),
        torch.cuda.device(device) if on_gpu else contextlib.nullcontext(),
        warnings.catch_warnings(action="ignore"),
    ):
        yield
