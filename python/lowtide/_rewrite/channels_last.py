"""Runs convolutions with their channels innermost.

In any other layout the library copies each operand and result, which takes as much workspace as the
activations themselves. Generated code runs in whichever layout it is given, so the new layout
spreads through it. Every other call, output and gradient still sees the layout that eager gives.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar, cast

import torch

from lowtide._ir.dtypes import HALVES
from lowtide._ir.graph import Graph, Node, Origin, Tensor
from lowtide._ir.sizes import normal
from lowtide._ir.views import translate
from lowtide._ops import convolution
from lowtide._ops.forms import WHOLE, Forms
from lowtide._ops.stand_ins import at_sizes
from lowtide._rewrite import convolution_products as products
from lowtide._torch import OpOverload, tree_map

aten = torch.ops.aten
Value = TypeVar("Value")

# For each: the arguments that are activations, and those that list a number for each spatial axis.
_CONVOLUTIONS = {
    aten.convolution.default: ((0,), {3: 1, 4: 0, 5: 1, 7: 0}),
    aten.convolution_backward.default: ((0, 1), {4: 1, 5: 0, 6: 1, 8: 0}),
}
_POOLS = {
    aten.max_pool2d_with_indices.default,
    aten.max_pool2d_with_indices_backward.default,
    aten.avg_pool2d.default,
    aten.avg_pool2d_backward.default,
    aten.upsample_bilinear2d.default,
    aten.upsample_bilinear2d_backward.default,
}


def convert(
    graph: Graph, symbols: Sequence[int], is_generated: Callable[[Node], bool], forms: Forms
) -> Graph:
    if not any(node.op in _CONVOLUTIONS for node in graph.forward):
        return graph
    converter = _Converter(graph, symbols, is_generated)
    forward, backward = converter.run(graph.forward), converter.run(graph.backward)
    relaid = (node for node in forward + backward if node.op in _CONVOLUTIONS or node.op in _POOLS)
    if any(WHOLE in forms.find_faulty(node) for node in relaid):
        return graph
    gradients = {index: converter.as_traced(value) for index, value in graph.gradients.items()}
    return replace(graph, forward=forward, backward=backward, gradients=gradients)


def _is_laid_out_as(tensor: Tensor, other: Tensor) -> bool:
    return all(
        n == 1 or a == b
        for n, a, b in zip(tensor.sizes, tensor.strides, other.strides, strict=True)
    )


class _Converter:
    """Rewrites nodes in order, and remembers which layouts of each tensor exist."""

    def __init__(
        self, graph: Graph, symbols: Sequence[int], is_generated: Callable[[Node], bool]
    ) -> None:
        self.escaping = graph.escaping
        self.only_gradients = self.escaping - replace(graph, gradients={}).escaping
        self.symbols, self.is_generated = symbols, is_generated
        self.moved: dict[Tensor, Tensor] = {}  # Where each storage's values now are.
        self.restored: set[Tensor] = set()
        self.copies: dict[tuple[Any, ...], Tensor] = {}
        self.nodes: list[Node] = []
        self.origin = Origin()

    def run(self, nodes: list[Node]) -> list[Node]:
        self.nodes = []
        for node in nodes:
            self.origin = node.origin
            is_empty = any(tensor.numel == 0 for tensor in node.inputs)
            if node.op in _CONVOLUTIONS and not is_empty and not node.touches_host:
                self.convert_convolution(node)
            elif node.op in _POOLS and node.args[0].rank == 4 and self.reads_moved(node):
                args = tree_map(
                    lambda a: self.converted(a) if isinstance(a, Tensor) else a, node.args
                )
                self.add(node, args, [self.move(result) for result in node.outputs])
            elif self.is_generated(node):
                self.convert_generated(node)
            else:
                self.add(node, tree_map(self.original, node.args), node.results)
        return self.nodes

    def add(self, node: Node, args: tuple[Any, ...], results: list[Any]) -> None:
        if any(results) or not node.outputs:
            self.nodes.append(replace(node, args=args, results=results))
        for result in node.outputs:
            if result in self.escaping and not self.leaves_as_it_is(result):
                self.original(result)

    def leaves_as_it_is(self, storage: Tensor) -> bool:
        """Both layouts are the same for the gradient of a pointwise convolution's weight."""
        moved = self.moved.get(storage)
        return bool(moved and storage in self.only_gradients and _is_laid_out_as(moved, storage))

    def as_traced(self, gradient: Tensor) -> Tensor:
        if not self.leaves_as_it_is(gradient.storage):
            return gradient
        return replace(gradient, base=self.moved[gradient.storage].storage)

    def emit(self, op: OpOverload, args: tuple[Any, ...], result: Tensor) -> Tensor:
        self.nodes.append(Node(op, args, [result], self.origin))
        return result

    def copy(self, source: Tensor, result: Tensor) -> Tensor:
        return self.emit(aten.clone.default, (source, None), result)

    def move(self, result: Tensor) -> Tensor:
        self.moved[result] = result.channels_last()
        return self.moved[result]

    def original(self, value: Any) -> Any:
        """Make sure that `value` exists in the layout that it was traced in."""
        if (
            isinstance(value, Tensor)
            and value.storage in self.moved
            and value.storage not in self.restored
        ):
            self.restored.add(value.storage)
            self.copy(self.moved[value.storage], value.storage)
        return value

    def current(self, value: Value) -> Value:
        """`value` in whichever layout costs no copy."""
        if isinstance(value, Tensor) and value.storage in self.moved:
            return cast(Value, translate(value, self.moved[value.storage]) or self.original(value))
        return value

    def converted(self, tensor: Tensor) -> Tensor:
        wanted = tensor.channels_last()
        tensor = self.current(tensor)
        if _is_laid_out_as(tensor, wanted):
            return tensor.view(wanted.sizes, wanted.strides)
        key = (tensor.storage, tensor.sizes, tensor.strides, tensor.offset)
        if key not in self.copies:
            self.copies[key] = self.copy(tensor, wanted)
        return self.copies[key]

    def reads_moved(self, node: Node, rank: int = 4) -> bool:
        def is_moved(tensor: Tensor) -> bool:
            moved = self.moved.get(tensor.storage)
            now = moved and tensor.rank == rank and translate(tensor, moved)
            return bool(now) and now.strides[1] == 1  # type: ignore[union-attr]

        return any(map(is_moved, node.inputs))

    def convert_generated(self, node: Node) -> None:
        results = [
            self.move(r) if r and r.rank >= 3 and r.order and self.reads_moved(node, r.rank) else r
            for r in node.results
        ]
        self.add(node, tree_map(self.current, node.args), results)

    def convert_convolution(self, node: Node) -> None:
        activations, axes = _CONVOLUTIONS[node.op]
        args, weight = list(node.args), len(activations)
        # PyTorch makes the input of a 1-d convolution contiguous, so those run in two dimensions.
        lifts = args[0].rank == 3

        def lift(tensor: Tensor) -> Tensor:
            return tensor.unsqueeze(2) if lifts else tensor

        for position in activations:
            args[position] = self.converted(lift(args[position]))
        args[weight:] = tree_map(self.original, args[weight:])
        args[weight] = lift(args[weight])
        for position, neutral in axes.items() if lifts else ():
            args[position] = [neutral, *args[position]]

        results = [r and (lift(r).channels_last() if r.rank >= 3 else r) for r in node.results]
        storages = self.as_products(node, args, results)
        for old, new, storage in zip(node.results, results, storages, strict=True):
            if old is not None and new is not None and old is not storage:
                strides = (
                    (*new.strides[:2], new.strides[3]) if lifts and old.rank == 3 else new.strides
                )
                self.moved[old] = (storage or new).view(old.sizes, strides)
        left = [
            None if storage else result for result, storage in zip(results, storages, strict=True)
        ]
        if node.op is aten.convolution_backward.default:
            args[10] = [result is not None for result in left]
        self.add(node, tuple(args), left)

    def as_transposed(
        self, node: Node, tangent: Tensor, weight: Tensor, geometry: list[Any], result: Tensor
    ) -> Tensor | None:
        """The input's gradient as a transposed convolution, which does not ask for the input.

        So that need not be kept for a frozen weight, and may go before its gradient comes.
        """
        sizes = result.sizes[2:], tangent.sizes[2:], weight.sizes[2:]
        if not all(len(numbers) == len(sizes[0]) for numbers in geometry):
            return None
        unread = [
            normal(n + 2 * padding - (m - 1) * stride - dilation * (k - 1) - 1)
            for n, m, k, stride, padding, dilation in zip(*sizes, *geometry, strict=True)
        ]
        if not all(isinstance(count, int) for count in unread):
            return None
        args = (tangent, weight, None, *geometry, True, unread, 1)
        self.nodes.append(replace(node, op=aten.convolution.default, args=args, results=[result]))
        return result

    def as_products(self, node: Node, args: list[Any], results: list[Any]) -> list[Tensor | None]:
        """For each result that is better not left to the convolution, its storage.

        cuDNN keeps its products, since it takes TF32 for them by default and cuBLAS does not.
        """
        if node.op is aten.convolution.default:
            source, weight, bias, stride, padding, _, transposed, _, groups = args
            is_plain = not transposed and groups == 1 and not node.on_gpu
            if not is_plain or not products.is_pointwise(weight, stride, padding):
                return [None]
            return [products.pointwise(self.emit, source, weight, bias, backward=False)]
        tangent, source, weight, _, *geometry, transposed, _, groups, wanted = args
        results[:] = [
            result if is_wanted else None for result, is_wanted in zip(results, wanted, strict=True)
        ]
        found: list[Tensor | None] = [None, None, None]
        if results[2]:
            dims = [0, *range(2, tangent.rank)]
            found[2] = self.emit(aten.sum.dim_IntList, (tangent, dims, False, None), results[2])
        if results[1] and not transposed and not node.on_gpu:
            wasted = convolution.weight_gradient_padding(source, weight, geometry, groups)
            is_static = isinstance(wasted, int) and isinstance(source.nbytes, int)
            if convolution.is_depthwise(weight, groups) and is_static and wasted > source.nbytes:
                found[1] = products.depthwise_gradient(self.emit, tangent, source, weight, geometry)
        if transposed or groups != 1:
            return found
        is_pointwise = products.is_pointwise(weight, *geometry[:2])
        if results[0] and (not results[1] if node.on_gpu else not is_pointwise):
            found[0] = self.as_transposed(node, tangent, weight, geometry, results[0])
        if node.on_gpu:
            return found
        # In a half type, each tile would round its share of the sum.
        unfolds = products.can_unfold(source, tangent, weight, geometry[1], self.symbols)
        unfolds &= source.dtype not in HALVES
        if results[1] and unfolds and not is_pointwise:
            alone = replace(
                node, args=(*args[:10], [False, True, False]), results=[None, results[1], None]
            )
            unfolds = products.outruns_library(at_sizes(alone, self.symbols))
        if results[1] and (is_pointwise or unfolds):
            found[1] = products.weight_gradient(self.emit, tangent, source, weight, geometry)
        if results[0] and is_pointwise:
            found[0] = products.pointwise(self.emit, tangent, weight, None, backward=True)
        return found
