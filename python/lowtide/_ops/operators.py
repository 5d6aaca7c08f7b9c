"""What is known of the operators that stay library calls: effects, cost and workspace."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lowtide._errors import UnplannableError
from lowtide._ir.graph import Node, Tensor
from lowtide._ir.sizes import Size, at_bounds, product
from lowtide._ops import (
    attention,
    collectives,
    contracts,
    convolution,
    enclosed,
    groups,
    indexed,
    quantized,
    recorded,
    recurrences,
)
from lowtide._ops.recurrence_costs import count_recurrence, is_recurrence
from lowtide._torch import OpOverload, schema

aten = torch.ops.aten

# Views that do not say so in their schemas.
_UNMARKED_VIEWS = {aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes}

# The `out=` overloads of these write in place. Many others allocate a result and copy it.
_WRITE_IN_PLACE = {
    getattr(aten, name)
    for name in """
        mm addmm bmm baddbmm cat index_select gather cumsum sin cos tan atan pow exp2 log2 log10
        elu elu_backward mish softplus softplus_backward max_pool2d_with_indices
        max_pool2d_with_indices_backward avg_pool2d avg_pool2d_backward index_add scatter_add
        scatter_reduce
    """.split()  # noqa: SIM905
}


# These start from a copy of all the storage that their first operand is a view of.
_COPY_STORAGE = {
    aten.copy,
    aten.slice_scatter,
    aten.select_scatter,
    aten.diagonal_scatter,
    aten.as_strided_scatter,
}

_LINEAR_IN_EACH = {aten.mm, aten.bmm, aten.mv, aten.dot, aten.mul}
_LINEAR_IN_FIRST = {
    getattr(aten, name)
    for name in """
        neg div sum mean cumsum clone _to_copy flip roll repeat permute_copy tril triu index_select
        gather
    """.split()  # noqa: SIM905
}
# In the first argument together with this one.
_LINEAR_IN_TWO = {aten.add: 1, aten.sub: 1, aten.index_add: 3, aten.scatter_add: 3}

_ADDING = {aten.mm.default: "aten::addmm", aten.bmm.default: "aten::baddbmm"}


@dataclass(frozen=True)
class Facts:
    """What a graph file says of one library call."""

    effect: str
    out: str | None  # The overload that writes into given memory.
    flops: Size
    workspace: Size
    adding: str | None  # The operator that adds the result to a tensor ahead of the same operands.
    index_limit: Size | None  # Above every element of its integer results.
    kind: str  # As a rule names it. It picks the rate of the FLOPs.
    traits: list[str]  # What else decides its time.


def list_decompositions() -> dict[OpOverload, Callable[..., Any]]:
    """The operators that are traced as others, which can be repeated or run in pieces."""
    return quantized.list_decompositions() | indexed.list_decompositions()


def is_view(op: OpOverload) -> bool:
    return op.namespace in ("aten", "prims") and (
        op.is_view or op.overloadpacket in _UNMARKED_VIEWS
    )


def is_annotation(op: OpOverload) -> bool:
    """Whether the operator only states what tracing has established."""
    return op.overloadpacket in (aten._assert_tensor_metadata, aten.sym_constrain_range_for_size)


@functools.cache
def list_defaults(op: OpOverload) -> dict[str, Any]:
    """By the name of each argument, in order."""
    return {
        a.name: a.default_value if a.has_default_value() else None for a in schema(op).arguments
    }


def arrange(op: OpOverload, given: dict[str, Any]) -> tuple[Any, ...]:
    """All its arguments in the order of the schema, from some of them by name."""
    return tuple(given.get(name, default) for name, default in list_defaults(op).items())


def check_supported(op: OpOverload, args: tuple[Any, ...]) -> None:
    updates_statistics = op is aten.native_batch_norm.default and args[3] is not None and args[5]
    if schema(op).is_mutable or updates_statistics:
        raise UnplannableError(f"{op} changes a tensor in place")
    if "c10d" in op.namespace and not collectives.is_functional(op):
        raise UnplannableError(f"it has the collective {op}")


def effect(node: Node) -> str:
    if enclosed.is_enclosed(node) and node.outputs:
        return str(node.argument("effect"))
    if not node.outputs or node.defines or collectives.is_functional(node.op):
        return "ordered"
    if torch.Tag.nondeterministic_seeded in node.op.tags and node.argument("dropout_p") != 0:
        return "random"
    # Nothing promises that a custom operator is cheap, or gives the same answer twice.
    is_known = node.op.namespace in ("aten", "prims") or quantized.is_repeatable(node.op)
    is_known |= recorded.is_recorded(node)
    return "pure" if is_known or is_product(node) or is_recurrence(node) else "opaque"


def acts_outside(node: Node) -> bool:
    """Whether running it twice would show, as for a collective or a print, and not a check."""
    is_ordered = enclosed.is_enclosed(node) and node.argument("effect") == "ordered"
    return is_ordered or collectives.is_start(node)


def list_linear(node: Node) -> list[list[Tensor]]:
    """Groups of operands. Scaling all of one group scales the results alike."""
    op, args = node.op.overloadpacket, node.args
    found: list[Any] = []
    if op in _LINEAR_IN_EACH or (op is aten.convolution and args[2] is None):
        found = [[tensor] for tensor in node.inputs]
    elif node.op in groups.OPERATORS:
        found = [args[:1], args[1:2]]
    elif op in _LINEAR_IN_FIRST or op in attention.BACKWARDS:
        found = [args[:1]]
    elif op in _LINEAR_IN_TWO:
        found = [[args[0], args[_LINEAR_IN_TWO[op]]]]
    elif op is aten.index_put and args[3]:
        found = [[args[0], args[2]]]
    elif op is aten.cat:
        found = [args[0]]
    elif op is aten.masked_fill and args[2] == 0:
        found = [args[:1]]
    elif node.op is recurrences.BACKWARD:
        found = [[tangent for tangent in (args[0], *args[1]) if tangent is not None]]
    elif node.op is recorded.BACKWARD:
        found = [args[-1:]]
    elif gradients := _list_gradients_taken(node):
        found = [gradients]
    rounds = node.argument("rounding_mode") is not None
    if rounds or not all(result.dtype.is_floating_point for result in node.outputs):
        return []
    return [list(group) for group in found if all(isinstance(each, Tensor) for each in group)]


def _list_gradients_taken(node: Node) -> list[Tensor]:
    """The operands in which one of ATen's derivative formulas is linear, as its schema declares.

    Such a formula multiplies them by a Jacobian. Nothing is assumed of a custom operator.
    """
    formals = schema(node.op).arguments
    if node.op.namespace != "aten" or not formals or not formals[0].name.startswith("grad"):
        return []
    pairs = zip(formals, node.args, strict=True)
    return [arg for f, arg in pairs if f.name.startswith("grad") and isinstance(arg, Tensor)]


def writes_in_place(op: OpOverload) -> bool:
    return op.overloadpacket in _WRITE_IN_PLACE


def describe(node: Node) -> Facts:
    flops, workspace = _COSTS.get(node.op.overloadpacket, _unknown)(node)
    excess = node.excess
    is_cut_away = excess.scaled and node.inputs[excess.operand].sizes[excess.dim] == 0
    workspace += excess.fixed + (0 if is_cut_away else excess.scaled)
    in_place = writes_in_place(node.op) and all(t.order for t in node.outputs)
    # Planned memory is the device's, and a CUDA graph would not read a CPU tensor again.
    out = _find_out(node.op) if in_place and not node.touches_host else None
    pools = node.op is aten.max_pool2d_with_indices.default
    limit = product(node.args[0].sizes[-2:]) if pools else None
    kind = _KINDS.get(node.op.overloadpacket, "product" if is_product(node) else "other")
    if node.measured_flops:
        flops, kind = node.measured_flops, "other" if kind == "product" else kind
    names = ("backward", "flash", "efficient", "cudnn") if kind != "other" else ()
    traits = [name for name in names if name in node.op.name()] + ["tf32"] * _takes_tf32(node)
    adding = out and _ADDING.get(node.op)
    return Facts(effect(node), out, flops, workspace, adding, limit, kind, traits)


@functools.cache
def _find_out(op: OpOverload) -> str | None:
    def signature(overload: OpOverload) -> list[tuple[str, str]]:
        return [(a.name, str(a.type)) for a in schema(overload).arguments if not a.is_out]

    for name in op.overloadpacket.overloads():
        other = getattr(op.overloadpacket, name)
        if schema(other).is_mutable and signature(other) == signature(op):
            return str(name)
    return None


def is_product(node: Node) -> bool:
    """Whether it is a matrix product, a convolution or attention."""
    return node.op.overloadpacket in _COSTS


def largest_product(nodes: Iterable[Node], bounds: Sequence[int]) -> int:
    """The bytes of the operands of the largest product."""
    products = filter(is_product, nodes)
    operands = (sum(at_bounds(t.nbytes, bounds) for t in node.inputs) for node in products)
    return max(operands, default=0)


def _unknown(node: Node) -> tuple[Size, Size]:
    """Most operators that are not pointwise first make their inputs contiguous."""
    if enclosed.is_enclosed(node):
        return 0, node.argument("workspace")
    if is_recurrence(node):
        return count_recurrence(node)
    if node.on_gpu and node.op.overloadpacket in _SORTING:
        return 0, _SORTING[node.op.overloadpacket](node)
    if node.on_gpu and node.defines and node.op is not aten.nonzero.default and node.inputs:
        return 0, _count_selection(node)
    if node.op.overloadpacket in _COPY_STORAGE:
        base = node.args[0]
        if base.nbytes != base.storage.nbytes:
            return 0, base.storage.nbytes
    if torch.Tag.pointwise in node.op.tags or node.op.overloadpacket in _WRITE_IN_PLACE:
        return 0, 0
    return 0, sum(
        tensor.nbytes for tensor in node.inputs if tensor.order is None and 0 not in tensor.strides
    )


def _matrix_product(node: Node) -> tuple[Size, Size]:
    left, right = node.inputs[-2:]
    # The host copies a stack one matrix at a time.
    copied = (t for t in (left, right) if t.rank == 2 or node.on_gpu)
    copies = sum(tensor.nbytes for tensor in copied if not contracts.is_blas_matrix(tensor))
    return 2 * left.numel * right.sizes[-1], copies


def _grouped_product(node: Node) -> tuple[Size, Size]:
    """The groups divide a matrix among them, so only two stacks multiply the arithmetic."""
    left, right = node.args[:2]
    count = left.sizes[0] if left.rank == right.rank == 3 else 1
    return 2 * count * product(left.sizes[-2:]) * right.sizes[-1], _unknown(node)[1]


def _count_sort(node: Node) -> Size:
    """A GPU sorts short rows in place, and long ones through copies of their keys and indices."""
    keys, dim = node.args[0], node.argument("dim")
    length = keys.sizes[dim] if keys.rank else 1
    if isinstance(length, int) and length <= _SHORT_ROW:
        return 0
    # A few rows are sorted as one, with each key's row beside it. Columns are copied into rows.
    rows = product(n for d, n in enumerate(keys.sizes) if d != dim % keys.rank)
    is_direct = keys.strides[dim] == 1 and isinstance(rows, int) and not 1 < rows < _MANY_ROWS
    return keys.numel * (keys.dtype.itemsize + (17 if is_direct else 33))


def _count_selection(node: Node) -> Size:
    """A mask becomes an index for each of its dimensions, and `unique` sorts a copy."""
    source, mask = node.inputs[0], node.inputs[-1]
    if len(node.inputs) == 1:
        return source.numel * (2 * source.dtype.itemsize + 32)
    if node.op is aten.masked_select.default:
        return 8 * max(source.rank, mask.rank) * node.outputs[0].numel
    return 8 * mask.rank * mask.numel


def _count_embedding_sums(node: Node) -> Size:
    """For many tokens, a GPU sorts them, and sums the gradients of each run of ten in fp32."""
    tangent, count, words = node.args[0], node.args[1].numel, node.args[2]
    row = max(tangent.dtype.itemsize, 4) * tangent.sizes[-1]
    if isinstance(count, int) and count <= _FEW_TOKENS:
        return 0 if count else words * row  # With no tokens, it is what no tile makes smaller.
    runs = min(count, words) if isinstance(count, int) and isinstance(words, int) else count
    copy = 0 if tangent.is_contiguous else tangent.nbytes
    return runs * row + count * (row // 10 + 50) + copy


# On a GPU that is present, a trial call finds these too. One that is absent has only this table.
_SHORT_ROW, _MANY_ROWS, _FEW_TOKENS = 4096, 128, 3072
_SORTING = {aten.sort: _count_sort, aten.embedding_dense_backward: _count_embedding_sums}


def _takes_tf32(node: Node) -> bool:
    """Whether PyTorch's settings let a GPU's tensor cores round this call's fp32 operands."""
    if not node.on_gpu or not is_product(node) or attention.is_attention(node):
        return False
    backends: Any = torch.backends
    settings = backends.cudnn.conv if convolution.is_convolution(node) else backends.cuda.matmul
    return node.inputs[0].dtype is torch.float32 and settings.fp32_precision == "tf32"


_KINDS = {
    **dict.fromkeys((aten.convolution, aten.convolution_backward), "convolution"),
    **dict.fromkeys(attention.FORWARDS | attention.BACKWARDS, "attention"),
}
_COSTS: dict[Any, Callable[[Node], tuple[Size, Size]]] = {
    aten.mm: _matrix_product,
    aten.addmm: _matrix_product,
    aten.bmm: _matrix_product,
    aten.baddbmm: _matrix_product,
    aten._grouped_mm: _grouped_product,
    **{op.overloadpacket: groups.count_cost for op in groups.OPERATORS},
    aten.convolution: convolution.forward_cost,
    aten.convolution_backward: convolution.backward_cost,
    **dict.fromkeys(attention.FORWARDS, attention.forward_cost),
    **dict.fromkeys(attention.BACKWARDS, attention.backward_cost),
}
