"""Stands in for TRL's fused head, which gives log-probabilities without the logits.

TRL's is a loop of kernels that ends the graph, and keeps the head's gradient in fp32 beside the
real one. This is the same arithmetic written plainly, which the planner streams by itself.
"""

import contextlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lowtide._patches import report_missing
from lowtide._torch import tracer

_MODULE, _FUNCTION, _COMPACTS = "trl.trainer.utils", "_ChunkedLogProbFunction", "_use_triton"
_IGNORED = -100


def install() -> "PlainHead | None":
    """From now on, in whatever Lowtide traces. None unless TRL is there with a head like this."""
    module = sys.modules.get(_MODULE)
    theirs, compacts = (getattr(module, name, None) for name in (_FUNCTION, _COMPACTS))
    if module is None or isinstance(theirs, PlainHead):
        return theirs
    if not (
        theirs and compacts and _list_arguments(theirs.forward) == _list_arguments(PlainHead.apply)
    ):
        report_missing("TRL", _FUNCTION, "a fused head runs outside the plan and its budget")
        return None
    head = PlainHead(theirs)
    setattr(module, _FUNCTION, head)
    setattr(module, _COMPACTS, lambda device: not tracer.is_tracing() and compacts(device))
    return head


def _list_arguments(method: Any) -> list[str]:
    return list(inspect.signature(method).parameters)[1:]


def is_asked_for(kwargs: Mapping[str, Any]) -> bool:
    """Whether a model's call goes to a fused head, and asks of it only what `PlainHead` gives."""
    extras = (kwargs.get(name) for name in ("support_ids", "score_ids"))
    return bool(kwargs.get("fused_lm_head")) and all(extra is None for extra in extras)


class PlainHead:
    """Outside a trace of Lowtide's, it passes each call on to TRL's own."""

    def __init__(self, theirs: Any) -> None:
        self._theirs = theirs
        self._tile_rows: int = getattr(sys.modules[theirs.__module__], "TOKEN_CHUNK_SIZE", 1)
        self._labels: Tensor | None = None
        self._are_shifted = False

    @contextlib.contextmanager
    def labelled_by(self, kwargs: Mapping[str, Any]) -> Iterator[None]:
        """TRL gives its head a class for each ignored label, and masks the results afterwards."""
        self._are_shifted = kwargs.get("shift_labels") is not None
        self._labels = kwargs["shift_labels" if self._are_shifted else "labels"]
        try:
            yield
        finally:
            self._labels = None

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
        support_ids: Tensor | None,
        score_ids: Tensor | None,
    ) -> Any:
        if support_ids is not None or score_ids is not None or not tracer.is_tracing():
            settings = temperature, chunk_size, final_logit_softcapping, logit_scale, outputs
            return self._theirs.apply(
                hidden, weight, bias, targets, *settings, support_ids, score_ids
            )
        if self._labels is not None:
            given = self._labels if self._are_shifted else self._labels[:, 1:]
            targets = targets.masked_fill(given.flatten() == _IGNORED, _IGNORED)
        if not torch.is_autocast_enabled(hidden.device.type):
            weight, bias = weight.to(hidden.dtype), bias if bias is None else bias.to(hidden.dtype)
        with tracer.tiled_in_eager(self._tile_rows * chunk_size):
            logits = F.linear(hidden, weight, bias).float() * logit_scale
            if final_logit_softcapping is not None:
                logits = final_logit_softcapping * torch.tanh(logits / final_logit_softcapping)
            logits = logits * (1 / temperature)
            logs = logits.log_softmax(-1)
            found = {"log_probs": -F.nll_loss(logs, targets, reduction="none")}
            if "entropy" in outputs:
                found["entropy"] = -(logs.exp() * logs).sum(-1)
            if "log_sum_sq_probs" in outputs:
                found["log_sum_sq_probs"] = (2 * logs.detach()).logsumexp(-1)
            if "mean_logits" in outputs:
                found["mean_logits"] = logits.detach().mean(-1)
            if "is_top1" in outputs:
                found["is_top1"] = logits.argmax(-1) == targets
        # With zeros in the ignored rows, the planner can leave those rows out.
        found = {name: x.masked_fill(targets == _IGNORED, 0) for name, x in found.items()}
        names = "log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1", "scores"
        return tuple(found.get(name) for name in names)
