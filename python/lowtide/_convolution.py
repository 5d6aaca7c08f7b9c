"""What a convolution costs.

The CPU's workspaces follow heap measurements of oneDNN. It converts the weights to a blocked
layout, and the activations too unless their channels are innermost.

cuDNN's depends on the engine that its heuristics pick, and is not measured. It is allowed a copy of
every operand and result, as an engine that pads channels or changes layout needs.
"""

from lowtide import _torch
from lowtide._graph import Node, Tensor
from lowtide._sizes import Size, product


def _flops(source: Tensor, weight: Tensor, result: Tensor, transposed: bool) -> Size:
    return 2 * (source if transposed else result).numel * product(weight.sizes[1:])


def _unfolded(source: Tensor, weight: Tensor, result: Tensor, transposed: bool) -> Size:
    """Without oneDNN, PyTorch copies out every patch and multiplies matrices."""
    small = source if transposed else result
    return small.sizes[0] * product((*small.sizes[2:], *weight.sizes[1:])) * source.dtype.itemsize


def _is_channels_last(tensor: Tensor) -> bool:
    return tensor.rank > 3 and tensor.strides[1] == 1


def forward_cost(node: Node) -> tuple[Size, Size]:
    (source, weight), result, transposed = node.args[:2], node.outputs[0], node.args[6]
    if node.on_gpu:
        workspace = 2 * weight.nbytes + source.nbytes + result.nbytes
    elif not _torch.onednn_supports(source.dtype):
        workspace = _unfolded(source, weight, result, transposed)
    elif _is_channels_last(source):
        workspace = 2 * weight.nbytes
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
    else:
        workspace = weight.nbytes + source.nbytes + tangent.nbytes
    return _flops(source, weight, tangent, transposed) * sum(node.args[10][:2]), workspace
