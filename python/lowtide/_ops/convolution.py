"""What kind a convolution is, and what it costs.

The CPU's workspaces follow heap measurements of oneDNN. It converts the weights to a blocked
layout, and the activations too unless their channels are innermost.

cuDNN's depends on the engine that its heuristics pick, and is not measured. It is allowed a copy of
every operand and result, as an engine that pads channels or changes layout needs.
"""

from collections.abc import Sequence

import torch

from lowtide import _torch
from lowtide._ir.graph import Node, Tensor
from lowtide._ir.sizes import Size, as_traced, product

MOST_UNFOLDED = 20480
"""On a CPU, PyTorch unfolds a lone sample whose first four sizes multiply to no more than this.

See `use_mkldnn` in ATen. The patches of a volume may then be far larger than its activations.
"""


def is_lone(node: Node) -> bool:
    return bool(not node.on_gpu and node.args[0].sizes[0] == 1 and node.argument("groups") == 1)


def would_unfold(node: Node, source: Tensor) -> bool:
    """Whether PyTorch would unfold a convolution like `node` that had `source` for its input."""
    return is_lone(node) and as_traced(product(source.sizes[:4])) <= MOST_UNFOLDED


def unfolds_one_sample(node: Node) -> bool:
    """Whether a tile of one volume would take more for its patches than the whole batch does."""
    source, weight = node.argument("input"), node.argument("weight")
    if node.on_gpu or source.rank < 5 or node.argument("groups") != 1:
        return False
    patches = as_traced(product((*source.sizes[2:], *weight.sizes[1:])))
    whole = sum(as_traced(tensor.numel) for tensor in (*node.inputs, *node.outputs))
    return as_traced(product(source.sizes[1:4])) <= MOST_UNFOLDED and patches > whole


def is_convolution(node: Node) -> bool:
    return node.op in (
        torch.ops.aten.convolution.default,
        torch.ops.aten.convolution_backward.default,
    )


def find_role(node: Node) -> str | None:
    """As the window of a rule names it, if it has one."""
    if not is_convolution(node) or len({*node.inputs}) < len(node.inputs):
        return None
    if len(node.argument("stride")) != node.args[0].rank - 2:
        return None
    if node.op is torch.ops.aten.convolution.default:
        return "transposed" if node.argument("transposed") else "plain"
    is_alone = node.outputs == node.results[1:2] and not node.argument("transposed")
    return "weights" if is_alone else None


def is_pointwise(node: Node) -> bool:
    if find_role(node) is None or any(node.argument("padding") + node.argument("output_padding")):
        return False
    ones = *node.argument("weight").sizes[2:], *node.argument("stride"), node.argument("groups")
    return all(n == 1 for n in ones)


def _flops(source: Tensor, weight: Tensor, result: Tensor, transposed: bool) -> Size:
    return 2 * (source if transposed else result).numel * product(weight.sizes[1:])


def _unfolded(source: Tensor, weight: Tensor, result: Tensor, transposed: bool) -> Size:
    """Without oneDNN, PyTorch copies out every patch and multiplies matrices."""
    small = source if transposed else result
    return small.sizes[0] * product((*small.sizes[2:], *weight.sizes[1:])) * source.dtype.itemsize


def _is_channels_last(tensor: Tensor) -> bool:
    return tensor.rank > 3 and tensor.strides[1] == 1


def _padded(weight: Tensor, groups: int) -> Size:
    """The bytes that it gains when each group's channels are padded to blocks of 16."""
    outputs, inputs = weight.sizes[:2]
    if groups == 1 or not isinstance(outputs, int) or not isinstance(inputs, int):
        return 0
    blocks = groups * -(-outputs // groups // 16) * -(-inputs // 16)
    return 256 * blocks * product(weight.sizes[2:]) * weight.dtype.itemsize - weight.nbytes


def is_depthwise(weight: Tensor, groups: int) -> bool:
    return groups > 1 and weight.sizes[:2] == (groups, 1)


def weight_gradient_padding(
    source: Tensor, weight: Tensor, geometry: Sequence[Sequence[Size]], groups: int
) -> Size:
    """oneDNN's depthwise kernel takes few shapes. For the others it pads 256-fold."""
    kernel, (stride, padding, dilation) = weight.sizes[2:], geometry
    numbers = (*kernel, *stride, *padding, *dilation)
    if is_depthwise(weight, groups) and all(isinstance(number, int) for number in numbers):
        height = source.sizes[2]
        if (
            (max(kernel) <= 3 or kernel[0] == 1)
            and max(dilation) == 1
            and all(
                pad <= size // 2 and step <= size
                for size, step, pad in zip(kernel, stride, padding, strict=False)
            )
            and (not isinstance(height, int) or height >= kernel[0] + stride[0] - 1)
        ):
            return 0
    return _padded(weight, groups)


def forward_cost(node: Node) -> tuple[Size, Size]:
    (source, weight), result, transposed = node.args[:2], node.outputs[0], node.args[6]
    if node.on_gpu:
        workspace = 2 * weight.nbytes + source.nbytes + result.nbytes
    elif not _torch.onednn_supports(source.dtype):
        workspace = _unfolded(source, weight, result, transposed)
    elif _is_channels_last(source):
        groups = node.args[8]
        workspace = 2 * weight.nbytes + (
            0 if is_depthwise(weight, groups) else _padded(weight, groups)
        )
    else:
        workspace = weight.nbytes + result.nbytes
    return _flops(source, weight, result, transposed), workspace


def backward_cost(node: Node) -> tuple[Size, Size]:
    (tangent, source, weight), transposed = node.args[:3], node.args[7]
    if node.on_gpu:
        workspace = 3 * weight.nbytes + source.nbytes + tangent.nbytes
    elif not _torch.onednn_supports(source.dtype):
        workspace = _unfolded(source, weight, tangent, transposed)
    elif _is_channels_last(source):
        is_strided = any(stride != 1 for stride in node.args[4])
        sample = product(source.sizes[1:]) * source.dtype.itemsize
        workspace = 3 * weight.nbytes + (sample if is_strided and node.args[10][0] else 0)
        groups, is_dilated = node.args[9], any(step != 1 for step in node.args[6])
        if node.args[10][1]:
            workspace += weight_gradient_padding(source, weight, node.args[4:7], groups)
        elif is_dilated or not is_depthwise(weight, groups):
            workspace += _padded(weight, groups)
    else:
        is_strided = any(stride != 1 for stride in node.args[4]) and node.args[10][0]
        workspace = weight.nbytes + source.nbytes + (source if is_strided else tangent).nbytes
    return _flops(source, weight, tangent, transposed) * sum(node.args[10][:2]), workspace
