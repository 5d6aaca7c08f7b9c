"""Finds the labels of a graph's loss head, so that a probe can count the ignored ones.

The number of the others becomes one more symbolic size, for `tide-skip-rows`.
"""

from dataclasses import dataclass, replace

import torch

from lowtide._ir.graph import Graph, Node, Tensor
from lowtide._ir.sizes import Size, Symbol, as_traced
from lowtide._ops import operators
from lowtide._rewrite.tangents import without_dead_nodes

aten = torch.ops.aten

_MOST_PROBED = 32  # The operators that may make the labels from the inputs.


@dataclass(frozen=True, eq=False)
class Labels:
    """Those of a graph's largest loss head."""

    tensor: Tensor
    ignored: int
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


def find_labels(graph: Graph) -> Labels | None:
    """Only if they are cheap to make ahead of the call, and the logits are not returned."""
    losses = [
        n for n in graph.forward if n.op is aten.nll_loss_forward.default and n.args[0].rank == 2
    ]
    if not losses:
        return None
    loss = max(losses, key=lambda node: as_traced(node.args[0].numel))
    logits, tensor, ignored = loss.args[0], loss.args[1], loss.args[4]
    marks, count = Tensor.dense(torch.bool, tensor.sizes), Tensor.dense(torch.int64, ())
    counting = [
        Node(aten.eq.Scalar, (tensor, ignored), [marks]),
        Node(aten.sum.default, (marks, None), [count]),
    ]
    probe = without_dead_nodes(Graph(forward=graph.forward + counting, outputs=[count]), kept=())
    read = {tensor.storage for node in probe.forward for tensor in node.inputs}
    inputs = {index: tensor for index, tensor in graph.inputs.items() if tensor in read}
    is_cheap = len(probe.forward) <= _MOST_PROBED and all(
        operators.effect(node) == "pure"
        and not operators.is_product(node)
        and not node.uses_data_size
        for node in probe.forward
    )
    is_plain = tensor.dtype is torch.int64 and isinstance(ignored, int) and not loss.touches_host
    is_returned = any(output.numel == logits.numel for output in graph.outputs)
    if not is_cheap or not is_plain or is_returned or inputs.keys() & graph.gradients:
        return None
    return Labels(tensor, ignored, logits.sizes[1], replace(probe, inputs=inputs))
