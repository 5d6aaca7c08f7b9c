"""Keeps rows in their sorted order, where a model puts them back only to weigh and add them.

A mixture sorts its rows by expert, and afterwards scatters the results back to their tokens. A loop
over the sorted rows would end at that scatter, and at the gather that is its backward. But the
order comes from a sort, so it names each row once. Then all of these are exact:

    scatter(rows, order)                 is   gather(rows, inverse of order)
    gather(f(a, b), order)               is   f(gather(a, order), gather(b, order))
    sum(f(scatter(rows, order), b), -1)  is   scatter(sum(f(rows, gather(b, order)), -1), order)

The operands that are left to gather are small, since they are broadcast. So backward is one region.
"""

from dataclasses import replace
from typing import Any

import torch

from lowtide._ir.graph import Graph, Node, Tensor, is_same
from lowtide._ops import operators
from lowtide._rewrite.tangents import without_dead_nodes
from lowtide._torch import OpOverload, tree_map

aten = torch.ops.aten

_COPIES = (aten._to_copy.default, aten.clone.default)
_LONGEST_CHAIN = 8


class _NotSmallerError(Exception):
    """An operand would have to be gathered whole, so nothing is gained."""


def keep_sorted(graph: Graph) -> Graph:
    rewriter = _Rewriter(graph)
    if not rewriter.scatters:
        return graph
    forward, backward = rewriter.rewrite(graph.forward), rewriter.rewrite(graph.backward)
    return without_dead_nodes(replace(graph, forward=forward, backward=backward))


def _find_index(node: Node) -> Tensor | None:
    """Of a call that reads or overwrites whole rows of a matrix."""
    if node.op in (aten.index_copy.default, aten.index_select.default):
        index = node.args[2] if node.args[1] == 0 else None
    elif node.op is aten.index.Tensor or (node.op is aten.index_put.default and not node.args[3]):
        index = node.args[1][0] if len(node.args[1]) == 1 else None
    else:
        return None
    result = node.outputs[0]
    is_plain = result.rank == 2 and result.is_contiguous and not node.touches_host
    is_full = is_plain and result.sizes == node.args[0].sizes and result.numel != 0
    return index if index and is_full and index.sizes == result.sizes[:1] else None


def _is_whole(view: Tensor) -> bool:
    storage = view.storage
    is_alike = (view.dtype, view.numel, view.offset) == (storage.dtype, storage.numel, 0)
    return is_alike and view.is_contiguous and storage.is_contiguous


class _Rewriter:
    """Leaves the nodes that it makes needless, for the caller to drop."""

    def __init__(self, graph: Graph) -> None:
        nodes = (*graph.forward, *graph.backward)
        self._makers = {result: node for node in nodes for result in node.outputs}
        # By their results: the order, and the sorted rows.
        self.scatters: dict[Tensor, tuple[Tensor, Tensor]] = {}
        for node in graph.forward:
            if node.op in (aten.index_copy.default, aten.index_put.default):
                order, rows = self._find_order(node), node.inputs[-1]
                if order and (rows.dtype, rows.sizes) == (node.args[0].dtype, node.args[0].sizes):
                    self.scatters[node.outputs[0]] = order, rows
        self._made: list[Node] = []
        self._gathered: dict[Any, Tensor] = {}

    def _find_order(self, node: Node) -> Tensor | None:
        index = _find_index(node)
        maker = self._makers.get(index.storage) if index else None
        if not index or not maker or maker.op.overloadpacket is not aten.sort:
            return None
        order = maker.results[1]
        return order if order and is_same(index, order) else None

    def rewrite(self, nodes: list[Node]) -> list[Node]:
        self._made, self._gathered = [], {}
        for node in nodes:
            count, known = len(self._made), dict(self._gathered)
            try:
                self._rewrite_node(node)
            except _NotSmallerError:
                self._made[count:], self._gathered = [node], known
        return self._made

    def _rewrite_node(self, node: Node) -> None:
        result = node.outputs[0] if node.outputs else None
        if result in self.scatters:
            order, rows = self.scatters[result]
            self._add(node, aten.index_select.default, (rows, 0, self._invert(node, order)), result)
        elif node.op in (aten.index_select.default, aten.index.Tensor):
            self._rewrite_gather(node)
        elif node.op is aten.sum.dim_IntList:
            self._rewrite_sum(node)
        else:
            self._made.append(node)

    def _rewrite_gather(self, node: Node) -> None:
        order = self._find_order(node)
        if order is None or not _is_whole(node.args[0]):
            raise _NotSmallerError
        rows = self._gather(node, node.args[0], order)
        if rows.sizes != node.outputs[0].sizes:
            raise _NotSmallerError
        self._add(node, aten.clone.default, (rows, None), node.outputs[0])

    def _rewrite_sum(self, node: Node) -> None:
        (source, dims, _, dtype), result = node.args, node.outputs[0]
        is_of_rows = source.rank > 1 and dims in ([-1], [source.rank - 1]) and result.is_contiguous
        order = self._find_scatter(source) if is_of_rows else None
        if order is None or result.numel != order.numel:
            raise _NotSmallerError
        args = self._gather(node, source, order), [1], False, dtype
        sums = self._add(node, node.op, args, Tensor.dense(result.dtype, order.sizes))
        args = sums, 0, self._invert(node, order)  # type: ignore[assignment]
        back = self._add(node, aten.index_select.default, args, replace(sums))
        self._add(node, aten.clone.default, (back.reshape(result.sizes), None), result)

    def _find_pointwise(self, view: Tensor) -> Node | None:
        maker = self._makers.get(view.storage)
        if maker is None or maker.parts or len(maker.results) != 1 or maker.touches_host:
            return None
        is_pointwise = torch.Tag.pointwise in maker.op.tags or maker.op in _COPIES
        return maker if is_pointwise and operators.effect(maker) == "pure" else None

    def _find_scatter(self, view: Tensor, depth: int = 0) -> Tensor | None:
        """The order of a scatter from which pointwise operators make `view`."""
        if view.storage in self.scatters:
            return self.scatters[view.storage][0]
        maker = self._find_pointwise(view) if depth < _LONGEST_CHAIN else None
        found = (self._find_scatter(each, depth + 1) for each in maker.inputs) if maker else ()
        return next(filter(None, found), None)

    def _gather(self, like: Node, view: Tensor, order: Tensor, depth: int = 0) -> Tensor:
        """The rows of `view` in `order`. Its last dimension is a row, and may be 1."""
        key = view.storage, view.dtype, view.sizes, view.strides, view.offset, order
        if key not in self._gathered:
            self._gathered[key] = self._gather_anew(like, view, order, depth)
        return self._gathered[key]

    def _gather_anew(self, like: Node, view: Tensor, order: Tensor, depth: int) -> Tensor:
        sizes = order.numel, view.sizes[-1]
        if view.numel != sizes[0] * sizes[1]:
            raise _NotSmallerError
        if not _is_whole(view) or view.sizes[-1] == 1:
            return self._gather_broadcast(like, view, order)
        if view.storage.sizes[-1] != view.sizes[-1]:
            raise _NotSmallerError
        if self.scatters.get(view.storage, (None,))[0] is order:
            return self.scatters[view.storage][1]
        maker = self._find_pointwise(view)
        if maker is None or depth == _LONGEST_CHAIN:
            raise _NotSmallerError

        def convert(value: Any) -> Any:
            if not isinstance(value, Tensor) or value.rank == 0:
                return value
            return self._gather(like, _expand(value, view.storage), order, depth + 1)

        return self._add(
            like, maker.op, tree_map(convert, maker.args), Tensor.dense(view.dtype, sizes)
        )

    def _gather_broadcast(self, like: Node, view: Tensor, order: Tensor) -> Tensor:
        """It has one number for each row, one row for all, or one for each run of rows."""
        (*outer, width), (*steps, step) = view.sizes, view.strides
        if not any(steps):
            return view.view((order.numel, width), (0, step))
        if step == 0 or width == 1:
            column = Tensor.dense(view.dtype, tuple(outer))
            self._add(
                like, aten.clone.default, (view.view(column.sizes, tuple(steps)), None), column
            )
            picked = self._select(like, column.reshape(order.sizes), order)
            return picked.view((order.numel, width), (1, 0))
        if view.rank != 3 or steps[1] != 0 or not isinstance(outer[1], int):
            raise _NotSmallerError
        source = view.view((outer[0], width), (steps[0], step))
        runs = self._add(like, aten.div.Tensor_mode, (order, outer[1], "floor"), replace(order))
        cast = self._find_pointwise(source)
        if not cast or cast.op not in _COPIES or not is_same(source, cast.outputs[0]):
            return self._select(like, source, runs)
        args = self._select(like, cast.args[0], runs), *cast.args[1:]
        return self._add(like, cast.op, args, Tensor.dense(view.dtype, (order.numel, width)))

    def _select(self, like: Node, source: Tensor, index: Tensor) -> Tensor:
        result = Tensor.dense(source.dtype, (index.numel, *source.sizes[1:]))
        return self._add(like, aten.index_select.default, (source, 0, index), result)

    def _invert(self, like: Node, order: Tensor) -> Tensor:
        if order not in self._gathered:
            args = order.numel, order.dtype, None, None, None
            places = self._add(like, aten.arange.default, args, replace(order))
            args = places, 0, order, places  # type: ignore[assignment]
            self._gathered[order] = self._add(like, aten.scatter.src, args, replace(order))
        return self._gathered[order]

    def _add(self, like: Node, op: OpOverload, args: tuple[Any, ...], result: Tensor) -> Tensor:
        self._made.append(replace(like, op=op, args=tuple(args), results=[result], parts=()))
        return result


def _expand(operand: Tensor, result: Tensor) -> Tensor:
    operand = operand.unsqueeze(*range(result.rank - operand.rank))
    steps = (
        step if size != 1 else 0 for size, step in zip(operand.sizes, operand.strides, strict=True)
    )
    return operand.view(result.sizes, tuple(steps))
