"""What fused attention costs.

The workspaces on a GPU are the buffers that PyTorch's kernels allocate, and are tested against them
on the dry GPU. They serve a GPU that is absent. On one that is present, a trial call adds the rest.
"""

from typing import Any, NamedTuple

import torch

from lowtide._ir.dtypes import HALVES
from lowtide._ir.graph import Node, Tensor, is_same
from lowtide._ir.sizes import Size, product
from lowtide._ops import attention_layouts, causal_pieces, seeded_attention, tiled_attention

aten = torch.ops.aten

OPERANDS = ("query", "key", "value")
_TILE = 128  # Of queries, to which the kernels round their buffers up.
_STATE_BYTES = 1024  # Two tensors, of the least size that the allocator gives.
_PIECE_COPIES = 10  # The tensors as large as its queries that the two calls of a piece hold.
_PACKED_COPIES = 3, 10  # Likewise for cuDNN's packed operands, in forward and in backward.
_MOST_PROCESSORS = 148  # Of the GPUs that Lowtide knows.
_KERNELS = (
    "flash_attention_for_cpu",
    "flash_attention",
    "efficient_attention",
    "cudnn_attention",
)
FORWARDS = {getattr(aten, f"_scaled_dot_product_{kernel}") for kernel in _KERNELS}
BACKWARDS = {getattr(aten, f"_scaled_dot_product_{kernel}_backward") for kernel in _KERNELS}
FORWARDS.update(tiled_attention.FORWARDS.values(), seeded_attention.FORWARDS.values())
BACKWARDS.update(tiled_attention.BACKWARDS.values(), seeded_attention.BACKWARDS.values())


def is_attention(node: Node) -> bool:
    return node.op.overloadpacket in FORWARDS or node.op.overloadpacket in BACKWARDS


def find_mask(node: Node) -> tuple[str, Any]:
    """The name of the mask's argument, and its value."""
    name = "attn_mask" if "for_cpu" in node.op.name() else "attn_bias"
    return name, node.argument(name)


def mirrors(backward: Node, forward: Node) -> bool:
    """Whether it is that call's own backward, and gives no gradient to the mask."""
    return (
        backward.op.overloadpacket in BACKWARDS
        and all(is_same(backward.argument(name), forward.argument(name)) for name in OPERANDS)
        and is_same(backward.argument("out"), forward.outputs[0])
        and not (backward.argument("grad_input_mask") or [False])[-1]
    )


class Piece(NamedTuple):
    """What stands in for a call in a loop whose pieces must know where they lie."""

    callee: str
    flops: Size
    extra_workspace: Size
    rounds: bool  # Whether its results differ from the whole call's by a further rounding.
    adding: str | None = None  # The operator that adds its result to a sum.


def has_piece(node: Node) -> bool:
    if node.op not in causal_pieces.PIECES:
        return False
    is_plain = node.argument("is_causal") and find_mask(node)[1] is None
    is_square = node.argument("query").sizes[2] == node.argument("key").sizes[2]
    return bool((is_plain or node.hides_later_keys) and is_square)


def describe_piece(node: Node) -> Piece:
    is_backward, is_plain = node.op.overloadpacket in BACKWARDS, find_mask(node)[1] is None
    if node.op in seeded_attention.PIECES:
        flops = _flops(node, 5 if is_backward else 2)
        return Piece(seeded_attention.PIECES[node.op], flops, 0, rounds=False)
    # The keys' gradients are copied to their full length, one at a time.
    extra = node.argument("key").nbytes if is_backward else 0
    if is_plain:
        extra += _PIECE_COPIES * node.argument("query").nbytes
        extra -= _count_shared_heads(node) if is_backward else 0
    if causal_pieces.compiles_each_shape(node.op):
        extra += _count_packed(node, is_backward)
    flops = _flops(node, 5 if is_backward else 2, skips_later_keys=True)
    return Piece(causal_pieces.PIECES[node.op], flops, extra, rounds=is_plain)


def _count_packed(node: Node, is_backward: bool) -> Size:
    """The copies by which a piece keeps to a few shapes. Backward's keys come in blocks."""
    query, *of_keys = map(node.argument, OPERANDS)
    copied = (t for t in of_keys if not is_backward and not (lies_by_token(t) and t.sizes[0] == 1))
    keys = sum(tensor.nbytes for tensor in copied)
    return keys + _PACKED_COPIES[is_backward] * query.nbytes + _count_aligned_mask(node, 2)


def _count_aligned_mask(node: Node, parts: int = 1) -> Size:
    """The copy of one of the mask's `parts`, which are no more than an element has bytes."""
    if (mask := find_mask(node)[1]) is None:
        return 0
    rows = product(n for n, step in zip(mask.sizes, mask.strides[:-1], strict=False) if step != 0)
    return rows * (mask.sizes[-1] + attention_layouts.ALIGNMENT) * (mask.dtype.itemsize // parts)


def _flops(node: Node, products: int, skips_later_keys: bool = False) -> Size:
    share = 1 if skips_later_keys or node.argument("is_causal") else 2
    # The softmax between the products takes about half as long as they do.
    work = node.argument("query").numel * node.argument("key").sizes[-2]
    return (products + products // 2) * share * work


def _in_float32(tensor: Tensor) -> Size:
    return 4 * tensor.numel if tensor.dtype in HALVES else 0


def forward_cost(node: Node) -> tuple[Size, Size]:
    query = node.argument("query")
    # A head that is too wide for registers accumulates in memory.
    is_wide = node.on_gpu and isinstance(query.sizes[-1], int) and query.sizes[-1] > 128
    return _flops(node, 2), (_in_float32(query) if is_wide else 0) + _count_state(node)


def _count_state(node: Node) -> Size:
    """What Lowtide's own operators hide: the random state, and padded statistics and masks."""
    if node.op.namespace == "aten":
        return 0
    batch, heads, length, _ = node.argument("query").sizes
    state: Size = _STATE_BYTES
    if "efficient" in node.op.name():
        state += 4 * batch * heads * (length + attention_layouts.PADDED_ROWS)
    return state + (_count_aligned_mask(node) if node.argument("aligns_bias") else 0)


def backward_cost(node: Node) -> tuple[Size, Size]:
    query = node.argument("query")
    if not node.on_gpu:
        return _flops(node, 5), 0
    # The query's gradient accumulates in fp32, beside a sum for each row.
    batch, heads, length, width = query.sizes
    rows = -(-length // _TILE) * _TILE if isinstance(length, int) else length + _TILE
    workspace = 4 * rows * (width * _count_accumulators(node) + batch * heads) + _count_state(node)
    tangent, result = node.args[0], node.argument("out")
    if "cudnn" in node.op.name():
        relaid = (
            t for t in (tangent, result) if _find_order(t) != _find_order(query) or not t.order
        )
        return _flops(node, 5), workspace + sum(tensor.nbytes for tensor in relaid)
    workspace += sum(tensor.nbytes for tensor in (tangent, result) if not lies_by_token(tensor))
    return _flops(node, 5), workspace + _count_shared_heads(node)


def _count_shared_heads(node: Node) -> Size:
    """In PyTorch's own kernels for a GPU, they get a gradient each before they are summed."""
    heads, key = node.argument("query").sizes[1], node.argument("key")
    if key.sizes[1] == heads or not node.on_gpu or "cudnn" in node.op.name():
        return 0
    each = product((key.sizes[0], heads, *key.sizes[2:])) * key.dtype.itemsize
    # A sum too large for 32-bit offsets runs in parts, and adds those up in fp32.
    return 2 * each + (0 if isinstance(each, int) and each < 2**31 else 4 * key.numel)


def _find_order(tensor: Tensor) -> list[int]:
    return [dim for dim in tensor.usual_order if tensor.sizes[dim] != 1]


def lies_by_token(tensor: Tensor) -> bool:
    """Whether a token's heads lie together, as PyTorch's own kernels need or else copy them."""
    sizes, strides = (
        (each[0], each[2], each[1], each[3]) for each in (tensor.sizes, tensor.strides)
    )
    return tensor.view(sizes, strides).is_contiguous


def _count_accumulators(node: Node) -> Size:
    """To add in a fixed order, flash attention gives each processor an accumulator of its own.

    It divides the processors among the heads, rounding up. So fewer heads take hardly any fewer.
    """
    heads = product(node.argument("query").sizes[:2])
    if "flash" not in node.op.name() or not torch.are_deterministic_algorithms_enabled():
        return heads
    return _MOST_PROCESSORS + heads - 1
