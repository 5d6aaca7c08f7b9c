"""Stands in for two of TRL's kernels over logits, with plain arithmetic that can be deferred."""

import functools
import inspect
import math
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lowtide._patches import report_missing
from lowtide._trainers.deferred import session
from lowtide._trainers.deferred.tensor import Deferred

_DIVERGENCE = "ChunkedDivergenceFunction"
_SUPPORTS, _SCORE = "_supports_trl_loss_kernel", "_fused_logprob_entropy"


def install() -> None:
    """From now on, wherever TRL has imported them. Outside a planned loss they stay as they are."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("trl.")]
    for names in (vars(module) for module in modules if "kernels" not in module.__name__):
        theirs: Any = names.get(_DIVERGENCE)
        if hasattr(theirs, "forward"):
            if _list_arguments(theirs.forward) == _list_arguments(PlainDivergence.apply):
                names[_DIVERGENCE] = PlainDivergence(theirs)
            else:
                report_missing("TRL", _DIVERGENCE, "a divergence runs outside the plan")
        if all(inspect.isfunction(names.get(name)) for name in (_SUPPORTS, _SCORE)):
            names[_SUPPORTS] = functools.partial(_supports_kernel, names[_SUPPORTS])
            names[_SCORE] = functools.partial(_score, names[_SCORE])


def _list_arguments(method: Any) -> list[str]:
    return list(inspect.signature(method).parameters)[1:]


def _supports_kernel(
    original: Any, logits: Tensor, index: Tensor | None = None, row_mask: Tensor | None = None
) -> bool:
    """Without the kernel TRL loops over the samples, which no plan can stream."""
    is_by_token = all(each is None or each.shape == logits.shape[:-1] for each in (index, row_mask))
    is_plain = isinstance(logits, Deferred) and logits.dtype is torch.float32 and is_by_token
    return is_plain or original(logits, index, row_mask)


def _score(
    original: Any,
    logits: Tensor,
    index: Tensor,
    temperature: float = 1.0,
    row_mask: Tensor | None = None,
) -> Any:
    """For each token, the log-probability of its class and the entropy."""
    if not isinstance(logits, Deferred):
        return original(logits, index, temperature=temperature, row_mask=row_mask)
    logs = (logits.float() / temperature).log_softmax(-1)
    index = index if row_mask is None else index.masked_fill(row_mask == 0, 0)
    found = logs.gather(-1, index.long().unsqueeze(-1)).squeeze(-1), _find_entropy(logs)
    return found if row_mask is None else tuple(x.masked_fill(row_mask == 0, 0) for x in found)


def _find_entropy(logs: Tensor) -> Tensor:
    """A class that has been ruled out with minus infinity adds nothing."""
    return -(logs.exp() * logs.clamp(min=torch.finfo(logs.dtype).min)).sum(-1)


class PlainDivergence:
    """For each token, the divergence of a student from its teacher, and the student's entropy."""

    def __init__(self, theirs: Any) -> None:
        self._theirs = theirs

    def apply(
        self,
        student_hidden: Tensor,
        student_weight: Tensor,
        student_bias: Tensor | None,
        teacher_hidden: Tensor,
        teacher_weight: Tensor,
        teacher_bias: Tensor | None,
        beta: float,
        temperature: float = 1.0,
        student_logit_scale: float = 1.0,
        student_final_logit_softcapping: float | None = None,
        teacher_logit_scale: float = 1.0,
        teacher_final_logit_softcapping: float | None = None,
    ) -> Any:
        student = student_hidden, student_weight, student_bias
        teacher = teacher_hidden, teacher_weight, teacher_bias
        of_student = student_logit_scale, student_final_logit_softcapping
        of_teacher = teacher_logit_scale, teacher_final_logit_softcapping
        device = student_hidden.device.type
        # A GPU's kernel takes fp32 logits from a half-precision product, which no plan can do.
        is_exact = device == "cpu" or _find_dtype(student_hidden) is torch.float32
        if not (session.is_deferring() and is_exact):
            settings = beta, temperature, *of_student, *of_teacher
            return self._theirs.apply(*student, *teacher, *settings)
        own = _find_log_probs(*student, *of_student, temperature)
        with torch.no_grad():
            taught = _find_log_probs(*teacher, *of_teacher, temperature)
            entropy = _find_entropy(own)
        if beta == 0:
            return _diverge(taught, own), entropy
        if beta == 1:
            return _diverge(own, taught), entropy
        mixture = torch.logaddexp(own + math.log1p(-beta), taught + math.log(beta))
        return beta * _diverge(taught, mixture) + (1 - beta) * _diverge(own, mixture), entropy


def _find_log_probs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scale: float,
    cap: float | None,
    temperature: float,
) -> Tensor:
    dtype, bias = _find_dtype(hidden), bias if bias is None else bias.float()
    with torch.autocast(hidden.device.type, enabled=False):
        logits = F.linear(hidden.to(dtype).float(), weight.to(dtype).float(), bias) * scale
    if cap is not None:
        logits = cap * torch.tanh(logits / cap)
    return (logits / temperature).log_softmax(-1)


def _find_dtype(hidden: Tensor) -> torch.dtype:
    device = hidden.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype


def _diverge(first: Tensor, second: Tensor) -> Tensor:
    return (first.exp() * (first - second)).sum(-1)
