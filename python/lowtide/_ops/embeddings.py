"""Adds an embedding's gradient to another gradient of the same weight, in place.

The embedding's own would be as large as the weight, and nearly all zeros. Instead its backward runs
on a table with one row for each token, in which equal tokens share the first of their rows. Each
word then has only one row that is not zero, so the order in which a GPU adds them does not matter.
"""

import torch
from torch import Tensor

from lowtide._ir.graph import Node
from lowtide._ir.sizes import Size

ADDING = "lowtide::add_embedding_gradient"
_BYTES_PER_TOKEN = 64  # For the sort, and for the ids, words and places.
_ROUNDING_BYTES = 2**12  # Of those small blocks.


def count_workspace(gradient: Node) -> Size:
    """What adding takes beyond the workspace of the plain call. Zero for any other operator."""
    if gradient.op is not torch.ops.aten.embedding_dense_backward.default:
        return 0
    tokens, result = gradient.args[1].numel, gradient.outputs[0]
    return tokens * (result.sizes[1] * result.dtype.itemsize + _BYTES_PER_TOKEN) + _ROUNDING_BYTES


def _add(
    total: Tensor, tangent: Tensor, ids: Tensor, _: int, padding: int, scales: bool, *, out: Tensor
) -> Tensor:
    ids = ids.to(torch.int64).contiguous()
    words = ids.flatten().sort().values
    places = torch.searchsorted(words, ids)
    table = torch.ops.aten.embedding_dense_backward(tangent, places, ids.numel(), -1, scales)
    if padding != -1:
        table.masked_fill_((words == padding).unsqueeze(1), 0)
    if out.data_ptr() != total.data_ptr():
        out.copy_(total)
    return out.index_add_(0, words, table)


torch.library.define(
    f"{ADDING}.out",
    "(Tensor total, Tensor tangent, Tensor ids, SymInt words, SymInt padding, bool scales, *, "
    "Tensor(a!) out) -> Tensor(a!)",
)
torch.library.impl(f"{ADDING}.out", "default", _add)
