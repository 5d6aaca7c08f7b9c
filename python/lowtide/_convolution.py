"""What a convolution costs on the CPU."""

from lowtide._graph import Node
from lowtide._sizes import Size, product


def forward_cost(node: Node) -> tuple[Size, Size]:
    source, weight = node.args[:2]
    result = node.outputs[0]
    return 2 * (source if node.args[6] else result).numel * product(weight.sizes[1:]), result.nbytes


def backward_cost(node: Node) -> tuple[Size, Size]:
    tangent, source, weight = node.args[:3]
    flops = 2 * (source if node.args[7] else tangent).numel * product(weight.sizes[1:])
    return flops * sum(node.args[10][:2]), tangent.nbytes + source.nbytes
