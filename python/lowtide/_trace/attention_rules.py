"""The kernel of attention that PyTorch would pick on a GPU that is absent.

PyTorch asks the device itself, so these are the rules of its sdp_utils.cpp for dense tensors, with
the cuDNN that each release installs. Tests compare the two on the dry GPU.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from lowtide._ir.dtypes import HALVES

_WITH_LITTLE_SHARED_MEMORY = (*range(86, 90), 120, 121)
_WIDE_BACKWARDS = ((192, 128), (256, 256))  # The widths above 128 at which cuDNN can train.


class _Call(NamedTuple):
    """One call of attention, on a GPU of some architecture."""

    architecture: int
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    is_causal: bool
    dropout: float

    @property
    def widths(self) -> tuple[int, int]:
        return self.query.shape[-1], self.value.shape[-1]

    @property
    def trains(self) -> bool:
        operands = self.query, self.key, self.value
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in operands)

    @property
    def has_fast_halves(self) -> bool:
        return self.query.dtype in HALVES and self.architecture >= 80


def choose_kernel(
    architecture: int,
    operands: tuple[Tensor, Tensor, Tensor],
    mask: Tensor | None,
    is_causal: bool,
    dropout: float = 0.0,
) -> str:
    """The first kernel that is enabled and takes the call. "math" stands for none."""
    call, flags = _Call(architecture, *operands, mask, is_causal, dropout), torch.backends.cuda
    if any(
        t.dim() != 4 or t.stride(-1) != 1 or t.shape[0] != call.query.shape[0] for t in operands
    ):
        return "math"
    takes = {
        "flash": flags.flash_sdp_enabled() and _fits_flash(call),
        "efficient": flags.mem_efficient_sdp_enabled() and _fits_efficient(call),
        "math": flags.math_sdp_enabled(),
        "cudnn": flags.cudnn_sdp_enabled() and _fits_cudnn(call),
    }
    order = ["cudnn", *takes] if architecture // 10 in (9, 10) else takes
    return next((kernel for kernel in order if takes[kernel]), "math")


def _since(release: str) -> bool:
    return bool(torch.__version__ >= release)


def _fits_flash(call: _Call) -> bool:
    width, other = call.widths
    is_cramped = call.trains and call.architecture in _WITH_LITTLE_SHARED_MEMORY
    return (
        call.has_fast_halves
        and call.mask is None
        and call.key.shape[1] == call.value.shape[1]
        and width == other <= 256
        and (not is_cramped or width <= 192 or (width > 224 and call.dropout == 0))
        and (not call.is_causal or call.query.shape[2] == call.key.shape[2])
    )


def _fits_efficient(call: _Call) -> bool:
    dtype = call.query.dtype
    alignment = 8 if dtype in HALVES else 4 if call.architecture >= 80 else 1
    return (
        (call.has_fast_halves or dtype in (torch.float16, torch.float32))
        and call.key.shape[1] == call.value.shape[1]
        and (call.query.shape[1] == call.key.shape[1] or _since("2.14"))
        and all(width % alignment == 0 for width in call.widths)
    )


def _fits_cudnn(call: _Call) -> bool:
    is_strict = torch.are_deterministic_algorithms_enabled()
    is_strict &= not torch.is_deterministic_algorithms_warn_only_enabled()
    has_wide_heads = call.architecture in (90, *range(100, 110)) and _since("2.14")
    is_wide = call.widths in _WIDE_BACKWARDS if call.trains else max(call.widths) <= 256
    if call.architecture == 90 and not _since("2.12"):
        has_wide_heads, is_wide = True, max(call.widths) <= 256
    return (
        call.has_fast_halves
        and not is_strict
        and all(width % 8 == 0 for width in call.widths)
        and (max(call.widths) <= 128 or (has_wide_heads and is_wide))
        and (call.mask is None or not call.mask.requires_grad)
        and call.key.shape[2] != 1
        and (call.query.shape[2] != 1 or call.dropout == 0)
        and (16 * call.dropout % 1 == 0 or not _since("2.12"))
    )
