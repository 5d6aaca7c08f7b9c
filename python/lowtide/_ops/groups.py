"""What a graph file says of the operators of `grouped_products`."""

from typing import NamedTuple

from lowtide._ir.dtypes import HALVES
from lowtide._ir.graph import Node, Tensor
from lowtide._ir.sizes import Size
from lowtide._ops import contracts
from lowtide._ops.attention import Piece
from lowtide._ops.grouped_products import OUTER, PRODUCT, STAGED_MATRICES
from lowtide._ops.indexed import Draft

OPERATORS = (PRODUCT, OUTER)
_KERNEL_BYTES = 2**19  # The pointers and descriptors of a GPU's kernel for all the groups.


class Groups(NamedTuple):
    """The part of a rule by that name."""

    size: int
    remote: str
    workspace: Size


def _find_stack(node: Node) -> Tensor:
    stack: Tensor = node.args[1] if node.op is PRODUCT else node.outputs[0]
    return stack


def _count_matrix(node: Node) -> Size:
    stack = _find_stack(node)
    return stack.sizes[1] * stack.sizes[2]


def describe(node: Node) -> Groups | None:
    if node.op not in OPERATORS or not isinstance(size := _find_stack(node).sizes[0], int):
        return None
    staged = STAGED_MATRICES * _count_matrix(node) * node.args[0].dtype.itemsize
    return Groups(size, f"{node.op.name()}_remote", staged)


def count_cost(node: Node) -> tuple[Size, Size]:
    """BLAS copies one run, or one matrix, if it cannot take its layout."""
    copied = (tensor for tensor in node.args[:2] if not contracts.is_blas_matrix(tensor))
    copies = sum(t.sizes[-2] * t.sizes[-1] * t.dtype.itemsize for t in copied)
    return 2 * node.args[0].sizes[0] * _count_matrix(node), copies + _KERNEL_BYTES * node.on_gpu


def draft_rows(node: Node) -> Draft:
    first, second, ends = node.args
    if node.op is PRODUCT:
        return [(first, 0), (second, None), (ends, None), (node.outputs[0], 0)]
    return [(first, 0), (second, 0), (ends, None)]


def describe_piece(node: Node) -> Piece:
    name, flops = node.op.name(), count_cost(node)[0]
    if node.op is PRODUCT:
        return Piece(f"{name}_piece", flops, 0, rounds=False)
    # A matrix of halves is made before it is added, and a CPU makes it again in fp32.
    extra = _count_matrix(node) * (2 if node.on_gpu else 6) * (node.args[0].dtype in HALVES)
    return Piece(f"{name}_piece", flops, extra, rounds=True, adding=f"{name}_add")
