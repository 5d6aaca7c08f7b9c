"""What the attention kernels of a GPU assume of their operands, and do not check.

Eager gives backward the very `out` that forward made, so PyTorch has no need to check it. A plan
gives it a tile, or heads that are folded together. Everything that reaches a kernel through
Lowtide's own operators passes through here first.

| Kernel    | Assumes                                          | Source in PyTorch                |
|-----------|--------------------------------------------------|----------------------------------|
| efficient | `out` has a token stride of heads times width.   | `o_strideM`, kernel_backward.h   |
| efficient | Each row of the mask starts on 16 bytes.         | `check_supported`, the same file |
| efficient | Each head has a multiple of 32 statistics.       | attention.cu                     |
| flash     | The statistics are contiguous.                   | flash_api.cpp                    |
| cudnn     | The statistics are contiguous.                   | cudnn-frontend, pull request 304 |
| cudnn     | The mask starts on 16 bytes.                     | MHA.cpp                          |
| cudnn     | `out` and its gradient are ordered as the query. | `MHAParams`, MHA.cpp             |
| cudnn     | No length is 1.                                  | sdp_utils.cpp and MHA.cpp        |

PyTorch keeps one compiled graph of cuDNN's for each set of sizes and strides. Older releases leave
`out` and its gradient out of that key, and would run a graph that was compiled for other strides.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

PADDED_ROWS = 32
ALIGNMENT = 8  # In elements, which is enough for halves too.
BY_TOKEN = (0, 2, 1, 3)  # From the outermost dimension: samples, tokens, heads and width.


def find_order(tensor: Tensor) -> list[int]:
    """From the outermost dimension. The last stays innermost, as every kernel needs."""
    outer = sorted(range(tensor.dim() - 1), key=lambda dim: -(tensor.stride()[dim] or math.inf))
    return [*outer, tensor.dim() - 1]


def pack(tensor: Tensor, order: Sequence[int] | None = None) -> Tensor:
    """With strides that follow from its sizes and `order` alone. It is copied only if need be."""
    order = find_order(tensor) if order is None else order
    strides, step = [0] * tensor.dim(), 1
    for dim in reversed(order):
        strides[dim], step = step, step * tensor.shape[dim]
    if tensor.permute(*order).is_contiguous():
        return tensor.as_strided(tensor.shape, strides)
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def align_rows(mask: Tensor) -> Tensor:
    """A copy, in which a dimension that was broadcast still is."""
    distinct = mask[tuple(slice(None if stride else 1) for stride in mask.stride()[:-1])]
    padded = pack(F.pad(distinct, (0, -mask.shape[-1] % ALIGNMENT)), range(mask.dim()))
    return padded[..., : mask.shape[-1]].expand(mask.shape)


def conform_mask(kernel: str, mask: Tensor | None) -> Tensor | None:
    if mask is None:
        return None
    steps = (step for n, step in zip(mask.shape, mask.stride()[:-1], strict=False) if n > 1)
    starts = [mask.data_ptr(), *(mask.itemsize * s for s in steps if kernel == "efficient")]
    return align_rows(mask) if any(start % 16 for start in starts) else mask


def conform_saved(
    kernel: str, query: Tensor, tangent: Tensor, result: Tensor, statistics: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The last three, as the kernel's backward takes them."""
    if kernel == "efficient":
        padding = 0, -query.shape[2] % PADDED_ROWS
        padded = F.pad(statistics, padding, value=torch.inf).contiguous()
        return tangent, pack(result, BY_TOKEN), padded
    if kernel == "cudnn":
        order = find_order(query)
        return pack(tangent, order), pack(result, order), pack(statistics, range(3)).unsqueeze(-1)
    return tangent, result, statistics.contiguous()
