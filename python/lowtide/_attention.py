"""What fused attention costs.

The workspaces on a GPU follow the buffers that PyTorch's kernels allocate. They are not measured.
"""

from typing import Any

import torch

from lowtide._graph import Node, Tensor
from lowtide._scalars import HALVES
from lowtide._sizes import Size, product

aten = torch.ops.aten

_KERNELS = (
    "flash_attention_for_cpu",
    "flash_attention",
    "efficient_attention",
    "cudnn_attention",
)
FORWARDS = {getattr(aten, f"_scaled_dot_product_{kernel}") for kernel in _KERNELS}
BACKWARDS = {getattr(aten, f"_scaled_dot_product_{kernel}_backward") for kernel in _KERNELS}


def find_mask(node: Node) -> tuple[str, Any]:
    """The name of the mask's argument, and its value."""
    name = "attn_bias" if node.on_gpu else "attn_mask"
    return name, node.argument(name)


def _flops(node: Node, products: int) -> Size:
    share = 1 if node.argument("is_causal") else 2
    # The softmax between the products takes about half as long as they do.
    work = node.argument("query").numel * node.argument("key").sizes[-2]
    return (products + products // 2) * share * work


def _in_float32(tensor: Tensor) -> Size:
    return 4 * tensor.numel if tensor.dtype in HALVES else 0


def forward_cost(node: Node) -> tuple[Size, Size]:
    query = node.argument("query")
    # A head that is too wide for registers accumulates in memory.
    is_wide = node.on_gpu and isinstance(query.sizes[-1], int) and query.sizes[-1] > 128
    return _flops(node, 2), _in_float32(query) if is_wide else 0


def backward_cost(node: Node) -> tuple[Size, Size]:
    query, key = node.argument("query"), node.argument("key")
    if not node.on_gpu:
        return _flops(node, 5), 0
    # The query's gradient accumulates in fp32, beside a sum for each row and a contiguous tangent.
    workspace = 4 * query.numel + 4 * product(query.sizes[:-1]) + query.nbytes
    if key.sizes[1] != query.sizes[1]:
        # Shared heads get a gradient each before they are summed.
        workspace += 2 * product((*query.sizes[:2], *key.sizes[2:])) * key.dtype.itemsize
    return _flops(node, 5), workspace
