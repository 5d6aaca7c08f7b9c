"""Runs a loss head only on the rows whose labels count.

The head is all that lies between a projection and `nll_loss`, with its backward. It treats the rows
apart, and the loss and its gradient are zero in the ignored ones. So it can run on a gathered copy
of the others. Their number is one more symbolic size, which a probe reads ahead of each call.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch

from lowtide._ir.graph import Graph, Node, Tensor, is_same
from lowtide._ir.sizes import Size, Symbol, as_traced, product
from lowtide._ops import operators
from lowtide._rewrite import decompose, tangents
from lowtide._torch import OpOverload

aten = torch.ops.aten

_LOSSES = aten.nll_loss_forward.default, aten.nll_loss_backward.default
_PRODUCTS = aten.mm.default, aten.addmm.default
_COPIES = aten._to_copy.default, aten.clone.default
_SOFTMAXES = aten._log_softmax.default, aten._log_softmax_backward_data.default
_MOST_PROBED = 32  # The operators that may make the labels from the inputs.


@dataclass(frozen=True, eq=False)
class Labels:
    """Those of a graph's largest loss head."""

    tensor: Tensor
    ignored: Size
    classes: Size
    probe: Graph  # It returns how many are ignored.

    @property
    def rows(self) -> Size:
        return self.tensor.sizes[0]


@dataclass(frozen=True)
class Skip:
    """The head is to run on `kept` rows, which are no fewer than count."""

    labels: Labels
    kept: Symbol


class _NotByRowsError(Exception):
    """Something reads the ignored rows, or mixes the rows."""


def find_labels(graph: Graph) -> Labels | None:
    """Only if the head could skip rows, and the labels are cheap to make ahead of the call."""
    losses = [n for n in graph.forward if n.op is _LOSSES[0] and n.args[0].rank == 2]
    if not losses:
        return None
    loss = max(losses, key=lambda node: as_traced(node.args[0].numel))
    tensor, ignored, nodes = loss.args[1], loss.args[4], _Nodes(loss)
    count = nodes.add(
        aten.sum.default, (nodes.mark(tensor, aten.eq, ignored), None), torch.int64, ()
    )
    probe = Graph(forward=_list_makers(graph, tensor) + nodes, outputs=[count])
    read = {tensor.storage for node in probe.forward for tensor in node.inputs}
    inputs = {index: tensor for index, tensor in graph.inputs.items() if tensor in read}
    is_cheap = len(probe.forward) <= _MOST_PROBED and all(
        operators.effect(node) == "pure" and not operators.is_product(node)
        for node in probe.forward
    )
    if not is_cheap or inputs.keys() & graph.gradients:
        return None
    labels = Labels(tensor, ignored, loss.args[0].sizes[1], replace(probe, inputs=inputs))
    likely = decompose.expand(tangents.specialize(graph, tangents.guess(graph)))
    return None if convert(likely, Skip(labels, Symbol(-1, 1))) is likely else labels


def convert(graph: Graph, skip: Skip) -> Graph:
    """Returns `graph` itself if its head cannot skip rows."""
    try:
        return _Narrower(graph, skip).run()
    except _NotByRowsError:
        return graph


def _list_makers(graph: Graph, tensor: Tensor) -> list[Node]:
    """The nodes of forward that `tensor` is made by, in order."""
    needed, makers = {tensor.storage}, []
    for node in reversed(graph.forward):
        if not needed.isdisjoint(node.outputs):
            needed.update(operand.storage for operand in node.inputs)
            makers.append(node)
    return makers[::-1]


def _require(holds: object) -> None:
    if not holds:
        raise _NotByRowsError


def _transpose(matrix: Tensor) -> Tensor:
    return matrix.view(matrix.sizes[::-1], matrix.strides[::-1])


class _Nodes(list[Node]):
    """What takes the place of one node."""

    def __init__(self, original: Node) -> None:
        self.original = original

    def put(self, op: OpOverload, args: tuple[Any, ...], *results: Tensor | None) -> None:
        self.append(replace(self.original, op=op, args=args, results=list(results), parts=None))

    def add(self, op: OpOverload, args: tuple[Any, ...], dtype: torch.dtype, sizes: Any) -> Tensor:
        result = Tensor.dense(dtype, sizes)
        self.put(op, args, result)
        return result

    def mark(self, labels: Tensor, compare: Any, ignored: Size) -> Tensor:
        """One for each label for which `compare` holds, and zero for the others."""
        marks = self.add(compare.Scalar, (labels, ignored), torch.bool, labels.sizes)
        args = marks, torch.int64, None, None, None, False, None
        return self.add(aten._to_copy.default, args, torch.int64, labels.sizes)


class _Narrower:
    """Rewrites each node that touches a wide storage: one with a number for each row and class."""

    def __init__(self, graph: Graph, skip: Skip) -> None:
        self.graph, self.labels, self.kept = graph, skip.labels, skip.kept
        self.shape = self.labels.rows, self.labels.classes
        self.narrow: dict[Tensor, Tensor] = {}  # What stands for each wide storage.
        self.zeros: set[Tensor] = set()  # The wide storages that are zero in the ignored rows.
        self.gathered: dict[Hashable, Tensor] = {}
        self.order: Tensor | None = None

    def run(self) -> Graph:
        head = self.find_head()
        # A model may shift its labels after it has made the logits, which now need them.
        ordered = dict.fromkeys(_list_makers(self.graph, self.labels.tensor) + self.graph.forward)
        forward, backward = (
            [new for node in phase for new in (self.rewrite(node) if node in head else [node])]
            for phase in (ordered, self.graph.backward)
        )
        return replace(self.graph, forward=forward, backward=backward)

    def find_head(self) -> set[Node]:
        graph, touching = self.graph, defaultdict(list)
        for node in (*graph.forward, *graph.backward):
            for tensor in (*node.inputs, *node.outputs):
                touching[tensor.storage].append(node)
        given = *graph.inputs.values(), *graph.tangents.values()
        outside = graph.escaping | {tensor.storage for tensor in given}
        pending = [n for n in touching[self.labels.tensor.storage] if n.op in _LOSSES]
        pending = [node for node in pending if is_same(node.argument("target"), self.labels.tensor)]
        head: set[Node] = set()
        _require(pending)
        while pending:
            node = pending.pop()
            if node in head:
                continue
            head.add(node)
            for storage in {tensor.storage for tensor in self.list_wide(node)} - self.narrow.keys():
                _require(storage not in outside and not storage.on_host)
                self.narrow[storage] = Tensor.dense(storage.dtype, (self.kept, self.shape[1]))
                pending += touching[storage]
        return head

    def list_wide(self, node: Node) -> list[Tensor]:
        """A product's other matrices may be as large, but they are not reached through it."""
        tensors = [] if node.op in _PRODUCTS else [*node.inputs, *node.outputs]
        return [t for t in tensors if t.numel == product(self.shape)]

    def is_wide(self, value: object) -> bool:
        return isinstance(value, Tensor) and value.storage in self.narrow

    def find_narrow(self, tensor: Tensor) -> Tensor:
        is_whole = tensor.offset == 0 and tensor.nbytes == tensor.storage.nbytes
        is_by_rows = tensor.is_contiguous and tensor.sizes[-1:] == self.shape[1:]
        _require(self.is_wide(tensor) and is_whole and is_by_rows)
        _require(tensor.dtype is tensor.storage.dtype)
        return self.narrow[tensor.storage]

    def gather(self, nodes: _Nodes, tensor: Tensor) -> Tensor:
        """The rows of `tensor` that count come first, and any others are ignored ones."""
        _require(tensor.sizes[:1] == self.shape[:1] and not self.is_wide(tensor))
        if self.order is None:
            marks = nodes.mark(self.labels.tensor, aten.eq, self.labels.ignored)
            self.order = replace(marks)
            nodes.put(aten.sort.stable, (marks, True, 0, False), replace(marks), self.order)
        key = tensor.storage, tensor.dtype, tensor.sizes, tensor.strides, tensor.offset
        if key not in self.gathered:
            args = tensor, 0, self.order.narrow(0, 0, self.kept)
            sizes = self.kept, *tensor.sizes[1:]
            self.gathered[key] = nodes.add(aten.index_select.default, args, tensor.dtype, sizes)
        return self.gathered[key]

    def spread(self, nodes: _Nodes, narrow: Tensor, whole: Tensor) -> None:
        """Give `whole` the rows of `narrow`, and zeros in the ignored ones."""
        labels, ignored, rows = self.labels.tensor, self.labels.ignored, self.shape[:1]
        places = nodes.mark(labels, aten.ne, ignored)
        for op, args in ((aten.cumsum.default, (0, None)), (aten.sub.Scalar, (1, 1))):
            places = nodes.add(op, (places, *args), torch.int64, rows)
        places = nodes.add(aten.clamp_min.default, (places, 0), torch.int64, rows)
        picked = nodes.add(aten.index_select.default, (narrow, 0, places), whole.dtype, whole.sizes)
        mask = nodes.add(aten.eq.Scalar, (labels, ignored), torch.bool, rows)
        nodes.put(
            aten.masked_fill.Scalar, (picked, mask.unsqueeze(*range(1, whole.rank)), 0), whole
        )

    def rewrite(self, node: Node) -> list[Node]:
        nodes = _Nodes(node)
        if node.op in _LOSSES:
            self.rewrite_loss(nodes, node)
        elif node.op in _PRODUCTS:
            self.rewrite_product(nodes, node)
        elif node.op is aten.sum.dim_IntList:
            self.rewrite_sum(nodes, node)
        else:
            self.rewrite_by_rows(nodes, node)
        return nodes

    def rewrite_loss(self, nodes: _Nodes, node: Node) -> None:
        _require(is_same(node.argument("target"), self.labels.tensor))
        _require(node.argument("ignore_index") == self.labels.ignored)
        _require(node.argument("self").sizes == self.shape)
        changes = {
            "self": self.find_narrow(node.argument("self")),
            "target": self.gather(nodes, self.labels.tensor),
        }
        result, *others = node.results
        is_reduced = node.argument("reduction") != 0
        if node.op is aten.nll_loss_backward.default:
            self.zeros.update(node.outputs)
            changes |= {} if is_reduced else {"grad_output": self.gather(nodes, node.args[0])}
            nodes.put(node.op, node.args_with(changes), self.find_narrow(node.outputs[0]))
        elif is_reduced or result is None:
            nodes.put(node.op, node.args_with(changes), result, *others)
        else:
            narrow = Tensor.dense(result.dtype, (self.kept,))
            nodes.put(node.op, node.args_with(changes), narrow, *others)
            self.spread(nodes, narrow, result)

    def rewrite_product(self, nodes: _Nodes, node: Node) -> None:
        (result,), first = node.outputs, int(node.op is aten.addmm.default)
        (left, right), args = node.args[first : first + 2], list(node.args)
        _require(sum(map(self.is_wide, (*node.inputs, result))) == 1)
        if self.is_wide(result):
            _require(not first or (node.args[0].rank == 1 and not self.is_wide(node.args[0])))
            args[first] = self.gather(nodes, left)
            return nodes.put(node.op, tuple(args), self.find_narrow(result))
        wide = left if self.is_wide(left) else right
        _require(not first and wide.storage in self.zeros)
        if wide is right:
            operands = _transpose(self.gather(nodes, _transpose(left))), self.find_narrow(right)
        elif not left.is_contiguous:
            operands = _transpose(self.find_narrow(_transpose(left))), self.gather(nodes, right)
        else:
            sizes = self.kept, result.sizes[1]
            narrow = nodes.add(node.op, (self.find_narrow(left), right), result.dtype, sizes)
            return self.spread(nodes, narrow, result)
        return nodes.put(node.op, operands, result)

    def rewrite_sum(self, nodes: _Nodes, node: Node) -> None:
        """That of a bias's gradient."""
        (source, dims, _, dtype), (result,) = node.args, node.outputs
        is_over_rows = {dim % source.rank for dim in dims or ()} == set(range(source.rank - 1))
        _require(is_over_rows and source.storage in self.zeros and not self.is_wide(result))
        args = self.find_narrow(source), [0], False, dtype
        total = nodes.add(node.op, args, result.dtype, self.shape[1:])
        nodes.put(aten.clone.default, (total.reshape(result.sizes), None), result)

    def rewrite_by_rows(self, nodes: _Nodes, node: Node) -> None:
        is_softmax, is_pointwise = node.op in _SOFTMAXES, torch.Tag.pointwise in node.op.tags
        _require(is_softmax or is_pointwise or node.op in _COPIES)
        _require(operators.effect(node) == "pure" and any(map(self.is_wide, node.inputs)))
        _require(not is_softmax or node.argument("dim") in (-1, node.inputs[0].rank - 1))

        def convert(value: Any) -> Any:
            if not isinstance(value, Tensor) or value.rank == 0:
                return value
            if self.is_wide(value):
                return self.find_narrow(value)
            _require(all(size == 1 for size in value.sizes[:-1]))  # All the rows share it.
            return value.view(value.sizes[-1:], value.strides[-1:])

        changes = {"dim": 1} if is_softmax else {"memory_format": None}
        args = tuple(map(convert, node.args_with(changes)))
        nodes.put(node.op, args, *map(self.find_narrow, node.outputs))
        if any(
            all(t.storage in self.zeros for t in group) for group in operators.list_linear(node)
        ):
            self.zeros.update(node.outputs)
