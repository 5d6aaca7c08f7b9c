"""Finds the sizes of PyTorch's graph that depend on data, and the call that defines each.

PyTorch gives every `nonzero` or boolean index a symbol of its own, and assumes what it needs of
those, such as that two are equal. Eager may not need that, since it also broadcasts a size of 1. So
a graph is planned only if all the assumptions are proved: equal masks select equally many.
"""

import math
from collections.abc import Collection, Hashable
from typing import Any

import sympy
import torch
from torch import fx

from lowtide import _torch
from lowtide._errors import UnplannableError
from lowtide._ir.graph import Graph, Node, Tensor
from lowtide._ir.sizes import DataSymbol, Symbols, as_traced, depends_on_data, product
from lowtide._ops import attention, derived_sizes, enclosed
from lowtide._torch import data_sizes

aten = torch.ops.aten

_MOST_PAIRS = 2**26
_INDEXING = (aten.index.Tensor, aten.index_put.default)
# These leave a mask with as many true elements as it had.
_KEEP_COUNT = {aten.view, aten._unsafe_view, aten.clone, aten.unsqueeze, aten.squeeze, aten.permute}
# Eager refuses to reduce nothing by these, where generated code would give an infinity.
_NEED_ELEMENTS = {aten.amax, aten.amin, aten.aminmax, aten.max, aten.min, aten.argmax, aten.argmin}


def declare(
    graph: fx.Graph, forward: Collection[fx.Node], symbols: Symbols
) -> dict[fx.Node, DataSymbol]:
    """Tell `symbols` of each such size. Returns the nodes that define one."""
    finders = [node for node in graph.nodes if data_sizes.list_bound_symbols(node)]
    if not finders:
        return {}
    _share_masks(graph)
    assumptions = data_sizes.list_assumptions(_first_result(finders[0]))
    defined: dict[fx.Node, DataSymbol] = {}
    counts: dict[fx.Node, sympy.Expr] = {}  # By what is counted.
    equal: dict[sympy.Expr, sympy.Expr] = {}
    for node in finders:
        counted, most = _find_counted(node)
        size = _find_new_size(node, symbols)
        own = size or data_sizes.list_bound_symbols(node)[0]
        if counted in counts:
            equal[own] = counts[counted]
        elif node not in forward and (fixed := _find_fixed(own, assumptions, symbols)) is not None:
            equal[own] = fixed  # Forward has assigned that many elements through the same mask.
        elif size is not None:
            counts[counted], defined[node] = size, symbols.declare(size, most)
        if size in equal:
            symbols.equate(size, equal[size])
    if any(assumption.xreplace(equal) is not sympy.true for assumption in assumptions):
        raise UnplannableError("PyTorch has assumed something of a size that depends on data")
    return defined


def is_implied(op: _torch.OpOverload, node: fx.Node) -> bool:
    """Whether it asserts what `declare` has proved, or the range that such a size has anyway."""
    return op is aten._assert_scalar.default and isinstance(node.args[0], fx.Node)


def _first_result(node: fx.Node) -> torch.Tensor:
    result = _torch.tree_leaves(node.meta["val"])[0]
    if node.target not in (*data_sizes.BOUNDED, aten.index.Tensor):
        raise UnplannableError("a size depends on the values in a tensor, and has no bound")
    assert isinstance(result, torch.Tensor)
    return result


def _is_mask(value: object) -> bool:
    return isinstance(value, fx.Node) and value.meta["val"].dtype in (torch.bool, torch.uint8)


def _share_masks(graph: fx.Graph) -> None:
    """Of the operands that are computed alike, all that select by a mask take the first."""
    firsts: dict[Hashable, fx.Node] = {}
    same: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        op = node.target
        is_plain = isinstance(op, _torch.OpOverload) and op.namespace == "aten"
        if is_plain and torch.Tag.nondeterministic_seeded not in op.tags:
            key = op, repr(fx.map_arg((node.args, node.kwargs), lambda x: same.get(x, x)))
            same[node] = firsts.setdefault(key, node)
        is_selecting = op in (*_INDEXING, *data_sizes.BOUNDED)
        for mask in node.all_input_nodes if is_selecting else ():
            node.replace_input_with(mask, same.get(mask, mask))


def _find_counted(node: fx.Node) -> tuple[fx.Node, Any]:
    """The mask whose true elements the node counts, or else the node. And the most it can find."""
    _first_result(node)
    args: Any = node.args
    source = args[0].meta["val"]
    if node.target is aten.index.Tensor:
        mask = next(filter(_is_mask, args[1]))
    elif node.target is aten.nonzero.default:
        mask = args[0]
    elif node.target is aten.masked_select.default:
        mask, shape = args[1], torch.broadcast_shapes(source.shape, args[1].meta["val"].shape)
        if list(map(str, shape)) != list(map(str, mask.meta["val"].shape)):
            return node, math.prod(shape)
    else:
        return node, source.shape[
            args[1]
        ] if node.target is aten.unique_dim.default else source.numel()
    most = mask.meta["val"].numel()
    while getattr(mask.target, "overloadpacket", None) in _KEEP_COUNT:
        mask = mask.args[0]
    return mask, most


def _find_new_size(node: fx.Node, symbols: Symbols) -> sympy.Symbol | None:
    shape: Any = _first_result(node).shape
    sizes = (_torch.expression(n) for n in shape if isinstance(n, torch.SymInt))
    return next((size for size in sizes if size.is_Symbol and not symbols.knows(size)), None)


def _find_fixed(size: sympy.Expr, assumptions: list[sympy.Basic], symbols: Symbols) -> Any:
    """What it is assumed to equal, if that follows from the call's arguments."""
    pairs = (each.args for each in assumptions if isinstance(each, sympy.Eq))
    others = (b if a == size else a for a, b in pairs if size in (a, b))
    return next(filter(symbols.is_of_arguments, others), None)


def check_squeeze(op: _torch.OpOverload, args: tuple[Any, ...]) -> None:
    """PyTorch traces it as if such a size were never 1."""
    if op.overloadpacket is aten.squeeze and args[0].rank:
        dims = _torch.tree_leaves(args[1:]) if args[1:] else range(args[0].rank)
        if depends_on_data(*(args[0].sizes[dim] for dim in dims)):
            raise UnplannableError("it squeezes a dimension whose size depends on data")


def finish(graph: Graph, symbols: Symbols) -> None:
    """Add the calls that derive further sizes from those, and that check for an empty reduction."""
    nodes = graph.forward + graph.backward
    if not any(node.defines for node in nodes):
        return
    # An attention's kernels fail on empty operands, which eager keeps from them.
    if any(
        n.uses_data_size and (attention.is_attention(n) or enclosed.is_enclosed(n)) for n in nodes
    ):
        raise UnplannableError(
            "attention or a higher-order operator has a size that depends on data"
        )
    if any(_is_bound_useless(tensor) for node in nodes for tensor in node.outputs):
        raise UnplannableError("a large tensor has several sizes that depend on data")
    graph.forward = [each for node in graph.forward for each in (*_check_elements(node), node)]
    for symbol, formula in symbols.derived.items():
        given = {s: symbols.convert_expression(s) for s in sorted(formula.free_symbols, key=str)}
        awaited = set().union(*(sympy.sympify(size).free_symbols for size in given.values()))
        phase, index = [
            (phase, index)
            for phase in (graph.forward, graph.backward)
            for index, node in enumerate(phase)
            if node.defines in awaited
        ][-1]
        phase.insert(index + 1, derived_sizes.make_node(symbol, formula, given))


def _is_bound_useless(tensor: Tensor) -> bool:
    """All the pairs of a few picked rows are few, and all the pairs that could be are too many."""
    is_product = sum(map(depends_on_data, tensor.sizes)) > 1
    return is_product and as_traced(tensor.numel) > _MOST_PAIRS


def _check_elements(node: Node) -> list[Node]:
    if node.op.overloadpacket not in _NEED_ELEMENTS or len(node.inputs) > 1:
        return []
    sizes, dim = node.inputs[0].sizes, node.argument("dim")
    dims = range(len(sizes)) if dim in (None, []) or not sizes else _torch.tree_leaves(dim)
    if not depends_on_data(count := product(sizes[dim] for dim in dims)):
        return []
    message = f"{node.op.overloadpacket.__name__}(): Expected a reduction of non-zero size"
    return [Node(aten._assert_scalar.default, (count, message), [], node.origin)]
