"""Stands in for TRL's fused head, which gives log-probabilities without the logits.

TRL's is a loop of kernels that ends the graph, and keeps the head's gradient in fp32 beside the
real one. This is the same arithmetic written plainly, which the planner streams by itself.
"""

import contextlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

_MODULE, _FUNCTION, _COMPACTS = "trl.trainer.utils", "_ChunkedLogProbFunction", "_use_triton"
_IGNORED = -100
_ROUNDING = 64  # Of the rows, so that a library meets few distinct shapes.


def is_asked_for(kwargs: Mapping[str, Any]) -> bool:
    """Whether a model's call goes to a fused head, and asks of it only what `PlainHead` gives."""
    if not kwargs.get("fused_lm_head") or any(
        kwargs.get(name) is not None for name in ("support_ids", "score_ids")
    ):
        return False
    module = sys.modules.get(_MODULE)
    if not hasattr(module, _FUNCTION) or not hasattr(module, _COMPACTS):
        return False
    theirs = inspect.signature(getattr(module, _FUNCTION).forward).parameters
    return list(theirs)[1:] == list(inspect.signature(PlainHead.apply).parameters)[1:]


def _never(device: torch.device) -> bool:
    return False


class PlainHead:
    """Works on `rows` alone. They are found ahead of the call, so that no size depends on data."""

    def __init__(self) -> None:
        self.rows = torch.empty(0, dtype=torch.int64)

    @contextlib.contextmanager
    def standing_in(self, kwargs: Mapping[str, Any]) -> Iterator[None]:
        shifted = kwargs.get("shift_labels")
        is_ignored = (kwargs["labels"][:, 1:] if shifted is None else shifted).flatten() == _IGNORED
        counted = max(is_ignored.numel() - int(is_ignored.sum()), 1)
        # The rounding takes in some ignored rows, whose results TRL masks.
        order = is_ignored.to(torch.uint8).argsort(stable=True)
        self.rows = order[: -(-counted // _ROUNDING) * _ROUNDING].clone()
        with mock.patch.multiple(sys.modules[_MODULE], **{_FUNCTION: self, _COMPACTS: _never}):
            yield

    def apply(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperature: float,
        chunk_size: int,
        final_logit_softcapping: float | None,
        logit_scale: float,
        outputs: tuple[str, ...],
        support_ids: None,
        score_ids: None,
    ) -> tuple[Tensor | None, ...]:
        rows, count = self.rows, hidden.shape[0]
        hidden, targets = hidden.index_select(0, rows), targets.index_select(0, rows)
        if not torch.is_autocast_enabled(hidden.device.type):
            weight, bias = weight.to(hidden.dtype), bias if bias is None else bias.to(hidden.dtype)
        logits = F.linear(hidden, weight, bias).float() * logit_scale
        if final_logit_softcapping is not None:
            logits = final_logit_softcapping * torch.tanh(logits / final_logit_softcapping)
        logits = logits * (1 / temperature)
        logs = logits.log_softmax(-1)
        found = {"log_probs": logs.gather(1, targets.unsqueeze(1)).squeeze(1)}
        if "entropy" in outputs:
            found["entropy"] = -(logs.exp() * logs).sum(-1)
        if "log_sum_sq_probs" in outputs:
            found["log_sum_sq_probs"] = (2 * logs.detach()).logsumexp(-1)
        if "mean_logits" in outputs:
            found["mean_logits"] = logits.detach().mean(-1)
        if "is_top1" in outputs:
            found["is_top1"] = logits.argmax(-1) == targets
        whole = {name: x.new_zeros(count).index_copy(0, rows, x) for name, x in found.items()}
        names = "log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1", "scores"
        return tuple(whole.get(name) for name in names)
