"""What the library's kernels assume of operands that eager would never give them.

A plan gives a call tiles, and a trial gives it made-up values. `attention_layouts` has the further
assumptions of attention's kernels.
"""

from typing import Any

import torch

from lowtide._ir.graph import Node, Tensor
from lowtide._ops import attention
from lowtide._torch import schema, tree_leaves

aten = torch.ops.aten

# These follow their operands' strides, or make copies that their workspaces count.
_TAKE_GAPS = {
    getattr(aten, name)
    for name in "mm addmm bmm baddbmm convolution convolution_backward cat".split()  # noqa: SIM905
}
# The arguments in which an integer is plain data, or an index that counts from zero. Others are
# unchecked on a GPU: pivots count from one, and lengths and offsets must add up.
_MAY_BE_ZERO = frozenset(
    "self input other src source value values tensors index indices target".split()  # noqa: SIM905
)
# On zeros, these may fail an assertion on a GPU, after which the process cannot use it.
_NEED_REAL_VALUES = {
    torch.Tag.data_dependent_output,
    torch.Tag.dynamic_output_shape,
    torch.Tag.nondeterministic_seeded,
}


def list_dense_operands(node: Node) -> list[Tensor]:
    """Those of which a loop must give the call a tile without gaps.

    Most kernels of a GPU first copy an operand that has gaps, which no plan would count. Some take
    for granted that a tensor which forward made, such as a pool's indices, has none.
    """
    if attention.is_attention(node):
        saved = [node.argument(name) for name in ("grad_out", "out")]
        return [t for t in saved if t is not None] if node.op.namespace == "lowtide" else []
    takes_gaps = node.op.overloadpacket in _TAKE_GAPS or torch.Tag.pointwise in node.op.tags
    return [] if takes_gaps or not node.on_gpu else node.inputs


def is_blas_matrix(tensor: Tensor) -> bool:
    """Whether BLAS takes it without a copy: its rows or its columns are contiguous, and distinct.

    This is the rule of `prepare_batch_matrix_for_cublas` in PyTorch's Blas.cpp.
    """
    sizes, strides = tensor.sizes[-2:], tensor.strides[-2:]
    return tensor.is_contiguous or any(
        strides[inner] == 1 and not _is_less(strides[1 - inner], sizes[inner]) for inner in (0, 1)
    )


def _is_less(stride: Any, size: Any) -> bool:
    return stride < size if isinstance(stride, int) and isinstance(size, int) else stride == 0


def takes_zeros(node: Node) -> bool:
    """Whether a GPU may run the call on zeros. A bad index there ends the process's work."""
    if attention.is_attention(node):
        return True
    # A call without results is a check, and nothing can be indexed in an empty tensor.
    if not node.outputs or any(tensor.numel == 0 for tensor in node.inputs):
        return False
    pairs = zip(schema(node.op).arguments, node.args, strict=True)
    coded = (leaf for f, arg in pairs if f.name not in _MAY_BE_ZERO for leaf in tree_leaves(arg))
    return _NEED_REAL_VALUES.isdisjoint(node.op.tags) and not any(map(is_integer, coded))


def is_integer(value: object) -> bool:
    if not isinstance(value, Tensor):
        return False
    return not (
        value.dtype.is_floating_point or value.dtype.is_complex or value.dtype is torch.bool
    )
