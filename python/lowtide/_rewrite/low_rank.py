"""Keeps an adapter's two thin factors apart from the stack of experts that they are added to.

Adapters on stacked weights are written as `W + L @ R`. That sum, and its gradient, are each as
large as all the experts. But grouped products are all that read them, and those are linear:

    x @ (W + L @ R)      is   x @ W + (x @ L) @ R
    (x.T @ g) @ M        is   x.T @ (g @ M)

So nothing of the stack's size is made, and frozen experts need no gradient.
"""

from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from lowtide._ir.graph import Graph, Node, Tensor, is_same
from lowtide._ir.sizes import Size
from lowtide._ops.grouped_products import ALIGNMENT_BYTES, OUTER, PRODUCT
from lowtide._rewrite.tangents import without_dead_nodes
from lowtide._torch import OpOverload

aten = torch.ops.aten

_LEAST_SAVING = 4  # The factors must be this many times smaller than their product.
_SCALING = (aten.mul.Tensor, aten.mul.Scalar)


class _Term(NamedTuple):
    """A stack, or the product of two."""

    scale: float
    factors: tuple[Tensor, ...]

    def transposed(self) -> "_Term":
        return _Term(self.scale, tuple(factor.transposed() for factor in reversed(self.factors)))


def separate(graph: Graph) -> Graph:
    if not any(node.op is PRODUCT for node in graph.forward):
        return graph
    graph = without_dead_nodes(graph)
    rewriter = _Rewriter(graph)
    forward, backward = rewriter.rewrite(graph.forward), rewriter.rewrite(graph.backward)
    return without_dead_nodes(replace(graph, forward=forward, backward=backward))


def _is_thin(rows: Size, rank: Size, columns: Size) -> bool:
    if not all(isinstance(size, int) for size in (rows, rank, columns)):
        return False
    return bool(rank > 0 and _LEAST_SAVING * rank * (rows + columns) <= rows * columns)


def _are_thin(first: Tensor, second: Tensor) -> bool:
    return _is_thin(first.sizes[1], first.sizes[2], second.sizes[2])


def _find_scale(node: Node) -> float | None:
    return node.args[1] if node.op in _SCALING and isinstance(node.args[1], int | float) else None


class _Rewriter:
    """Leaves the nodes that it makes needless, for the caller to drop."""

    def __init__(self, graph: Graph) -> None:
        nodes = (*graph.forward, *graph.backward)
        self._makers = {result.storage: node for node in nodes for result in node.outputs}
        self._readers: dict[Tensor, list[Node]] = defaultdict(list)
        for node in nodes:
            for tensor in node.inputs:
                self._readers[tensor.storage].append(node)
        self._escaping = graph.escaping
        self._made: list[Node] = []

    def rewrite(self, nodes: list[Node]) -> list[Node]:
        self._made = []
        for node in nodes:
            is_done = node.op is PRODUCT and self._distribute(node)
            if not (is_done or (node.op is aten.bmm.default and self._reassociate(node))):
                self._made.append(node)
        return self._made

    def _find_maker(self, stack: Tensor) -> tuple[Node | None, bool]:
        """The node whose whole result `stack` is, and whether it is that result's transpose."""
        maker = self._makers.get(stack.storage)
        if maker and stack.rank == 3 and len(maker.outputs) == 1 and maker.outputs[0].rank == 3:
            for is_transposed, view in (False, stack), (True, stack.transposed()):
                if is_same(view, maker.outputs[0]):
                    return maker, is_transposed
        return None, False

    def _expand(self, stack: Tensor, scale: float = 1) -> list[_Term]:
        """`scale` times `stack`, as a sum."""
        maker, is_transposed = self._find_maker(stack)
        terms = self._expand_node(maker, scale) if maker else []
        if not any(len(term.factors) == 2 for term in terms):
            return [_Term(scale, (stack,))]
        return [term.transposed() for term in terms] if is_transposed else terms

    def _expand_node(self, node: Node, scale: float) -> list[_Term]:
        result, alpha, beta = node.outputs[0], node.argument("alpha"), node.argument("beta")
        are_plain = all(t.dtype is result.dtype and t.rank == 3 for t in node.inputs)
        if not are_plain or not all(isinstance(n, int | float | None) for n in (alpha, beta)):
            return []
        if node.op is aten.bmm.default and _are_thin(*node.args):
            return [_Term(scale, node.args)]
        if node.op is aten.baddbmm.default and _are_thin(*node.args[1:3]):
            if node.args[0].sizes != result.sizes or beta == 0 or alpha == 0:
                return []
            return [*self._expand(node.args[0], scale * beta), _Term(scale * alpha, node.args[1:3])]
        if (factor := _find_scale(node)) is not None:
            return self._expand(node.args[0], scale * factor)
        if node.op is aten.add.Tensor and [t.sizes for t in node.inputs] == [result.sizes] * 2:
            return [*self._expand(node.args[0], scale), *self._expand(node.args[1], scale * alpha)]
        return []

    def _distribute(self, node: Node) -> bool:
        (rows, stack, ends), result = node.args, node.outputs[0]
        terms = self._expand(stack)
        if not any(len(term.factors) == 2 for term in terms):
            return False
        total = None
        for term in terms:
            part = rows
            for factor in self._lay_out(node, term.factors):
                part = self._multiply(node, part, factor, ends)
            if total is not None:
                part = self._emit(node, aten.add.Tensor, (total, part, term.scale), result.sizes)
            elif term.scale != 1:
                part = self._emit(node, aten.mul.Tensor, (part, term.scale), result.sizes)
            total = part
        self._made[-1].results = [result]
        return True

    def _reassociate(self, node: Node) -> bool:
        """The result is the transpose of the same form, if the large stack is on the right."""
        first, second = node.args
        sides = (first, second, False), (second.transposed(), first.transposed(), True)
        for large, thin, is_transposed in sides:
            found = self._find_outer(large)
            if found is None or not _is_thin(large.sizes[1], thin.sizes[2], large.sizes[2]):
                continue
            scale, left, right, ends = found
            narrow = self._multiply(node, right, self._pad(node, thin, 2), ends)
            sizes = large.sizes[0], left.sizes[1], narrow.sizes[1]
            made = self._emit(node, OUTER, (left, narrow, ends), sizes).narrow(2, 0, thin.sizes[2])
            args = made.transposed() if is_transposed else made, scale
            self._made.append(replace(node, op=aten.mul.Tensor, args=args, parts=()))
            return True
        return False

    def _find_outer(self, stack: Tensor) -> tuple[float, Tensor, Tensor, Tensor] | None:
        """A scale and the operands, if `stack` is a grouped outer product that need not exist."""
        maker, is_transposed = self._find_maker(stack)
        if maker is None or not self._is_only_multiplied(stack.storage):
            return None
        if maker.op is OUTER:
            scale, (left, right, ends) = 1.0, maker.args
        elif (factor := _find_scale(maker)) is not None and (
            inner := self._find_outer(maker.args[0])
        ):
            scale, (left, right, ends) = factor * inner[0], inner[1:]
        else:
            return None
        return (scale, right, left, ends) if is_transposed else (scale, left, right, ends)

    def _is_only_multiplied(self, storage: Tensor) -> bool:
        return storage not in self._escaping and all(
            reader.op is aten.bmm.default
            or (
                _find_scale(reader) is not None
                and self._is_only_multiplied(reader.outputs[0].storage)
            )
            for reader in self._readers[storage]
        )

    def _lay_out(self, like: Node, factors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        if len(factors) == 1:
            return factors
        return self._pad(like, factors[0], 2), self._pad(like, factors[1], 1)

    def _pad(self, like: Node, factor: Tensor, dim: int) -> Tensor:
        """Dense, and with zeros up to a rank that a GPU's kernel for all the groups takes."""
        extra = -factor.sizes[dim] % (ALIGNMENT_BYTES // factor.dtype.itemsize) * like.on_gpu
        if not extra and (factor.is_contiguous or factor.transposed().is_contiguous):
            return factor
        widths = [0, extra, 0, 0] if dim == 2 else [0, 0, 0, extra]
        sizes = (*factor.sizes[:dim], factor.sizes[dim] + extra, *factor.sizes[dim + 1 :])
        return self._emit(like, aten.constant_pad_nd.default, (factor, widths, 0), sizes)

    def _multiply(self, like: Node, rows: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
        return self._emit(like, PRODUCT, (rows, stack, ends), (rows.sizes[0], stack.sizes[2]))

    def _emit(self, like: Node, op: OpOverload, args: tuple[Any, ...], sizes: Any) -> Tensor:
        result = Tensor.dense(like.outputs[0].dtype, sizes)
        self._made.append(replace(like, op=op, args=args, results=[result], parts=()))
        return result
