"""What the operators of `recurrences` cost, where they can be cut, and what eager would hold.

The counts of temporaries are those seen in PyTorch's and oneDNN's kernels, and cuDNN is taken to
need as much as oneDNN. A trial call adds whatever a device takes beyond them.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from lowtide._ir.graph import Node, Tensor
from lowtide._ir.sizes import Size, normal
from lowtide._ops.indexed import Draft
from lowtide._ops.recurrences import BACKWARD, FORWARD, OPERATORS

_GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}
_SAVED_BY_CELL = {"lstm": 8, "gru": 8, "rnn_tanh": 2, "rnn_relu": 2}  # In hidden states.
_FUSED_PADDING, _FUSED_PAGE_BYTES = 16, 7 * 4096
# With fewer, much of the time goes into calling the library and reading the weights at each step.
# The cost model takes a tile's time to shrink with its samples, and would not see that.
_LEAST_STEPS, _LEAST_SAMPLES_ON_HOST, _LEAST_SAMPLES_ON_GPU = 24, 8, 128


@dataclass(frozen=True)
class Stack:
    """The sizes of a call's layers. Its counts are of elements, for one step of one sample."""

    mode: str
    layers: int
    inputs: Size
    hidden: Size
    outputs: Size  # Less than `hidden`, if there is a projection.
    dtype: torch.dtype
    on_gpu: bool

    @property
    def is_fused(self) -> bool:
        """Whether one kernel runs all the steps of a layer. Otherwise autograd records each."""
        is_plain = self.mode == "lstm" and self.outputs == self.hidden
        return self.on_gpu or (is_plain and self.dtype is not torch.float64)

    def count_saved_by_cells(self) -> Size:
        return self.layers * _SAVED_BY_CELL[self.mode] * self.hidden

    def count_saved(self) -> Size:
        if not self.is_fused:
            return self.count_saved_by_cells()
        hidden, widest = _pad(self.hidden), _pad(_larger(self.inputs, self.hidden))
        return self.layers * (_GATES[self.mode] + 6) * hidden + 7 * (
            widest + (self.layers - 1) * hidden
        )

    def count_scratch(self) -> Size:
        """What one layer holds only while it runs, with the copies of its input and output."""
        widest = _pad(_larger(self.inputs, self.hidden))
        return (_GATES[self.mode] + 2) * _pad(self.hidden) + 3 * widest


def _pad(width: Size) -> Size:
    return width + (-width % _FUSED_PADDING if isinstance(width, int) else _FUSED_PADDING)


def _larger(one: Size, other: Size) -> Size:
    return max(one, other) if isinstance(one, int) and isinstance(other, int) else one + other


def choose_stretch(stack: Stack, steps: int, samples: int, weights: int) -> int:
    """The length at which one stretch saves as much as all the borders hold.

    Each stretch also makes a gradient for all the `weights`, so it may as well save that much.
    """
    saved, states = int(stack.count_saved()), 2 * stack.layers * int(stack.hidden)
    return max(_LEAST_STEPS, math.isqrt(steps * states // saved), weights // (saved * samples))


def choose_group(samples: int, on_gpu: bool) -> int:
    """The fewest samples that a tile may have."""
    least = _LEAST_SAMPLES_ON_GPU if on_gpu else _LEAST_SAMPLES_ON_HOST
    return next((count for count in range(least, samples) if samples % count == 0), samples)


def is_recurrence(node: Node) -> bool:
    return node.op in OPERATORS


def _read(node: Node) -> Stack:
    source, states = node.argument("source"), node.argument("states") or node.argument("borders")
    sizes = (
        states[0].sizes[0 if node.op is FORWARD else 1],
        source.sizes[2],
        states[-1].sizes[-1],
        states[0].sizes[-1],
    )
    return Stack(node.argument("mode"), *sizes, source.dtype, node.on_gpu)


def count_recurrence(node: Node) -> tuple[Size, Size]:
    """The arithmetic and the workspace. Backward does forward's work again, and twice as much."""
    steps, samples, _ = node.argument("source").sizes
    weights = sum(weight.numel for weight in node.argument("weights"))
    stretch = node.argument("stretch")
    stretch = min(stretch, steps) if isinstance(steps, int) else stretch
    passes = 1 if node.op is FORWARD else 3
    return normal(2 * passes * steps * samples * weights), _count_workspace(node, stretch)


def _count_workspace(node: Node, steps: Size, *, remakes: bool = True) -> Size:
    stack, samples = _read(node), node.argument("source").sizes[1]
    weights: Sequence[Tensor] = node.argument("weights")
    each, size = len(weights) // stack.layers, stack.dtype.itemsize
    first, last = (sum(w.nbytes for w in layer) for layer in (weights[:each], weights[-each:]))
    total, largest = sum(weight.nbytes for weight in weights), _larger(first, last)
    rows, states = stack.count_scratch(), 4 * stack.layers * stack.hidden
    # cuDNN gets a copy of all the weights, and oneDNN makes one of a layer's.
    fixed = total if stack.on_gpu else largest if stack.is_fused else 0
    if node.op is BACKWARD:
        fixed += largest
    if node.op is BACKWARD and remakes:
        rows, states = rows + stack.count_saved(), 3 * states
        fixed += total * (1 if size >= 4 else 3)  # A stretch's gradients, and the sums of halves.
        fixed += stack.layers * _FUSED_PAGE_BYTES * stack.is_fused
    return normal((steps * rows + states) * samples * size + fixed)


def count_eager_workspace(node: Node) -> Size:
    return _count_workspace(node, node.argument("source").sizes[0], remakes=False)


def find_eager_tapes(nodes: Iterable[Node]) -> dict[Tensor | None, Size]:
    """The bytes that eager saves, by the borders that are saved in their place."""
    tapes: dict[Tensor | None, Size] = {}
    for node in (node for node in nodes if node.op is FORWARD and node.argument("keeps_borders")):
        stack, (steps, samples, _) = _read(node), node.argument("source").sizes
        # Too high a guess for cuDNN would let `auto` hold more than eager.
        saved = stack.count_saved_by_cells() if stack.on_gpu else stack.count_saved()
        elements = steps * samples * (saved - stack.outputs)
        tapes[node.outputs[-1]] = normal(elements * stack.dtype.itemsize)
    return tapes


def draft_loops(node: Node) -> list[Draft]:
    """The groups of samples. The weights' gradients are the sums of those of the pieces."""
    weights, results = node.argument("weights"), node.results
    if node.argument("group") == 1 or (node.op is FORWARD and not node.argument("keeps_borders")):
        return []
    if node.op is BACKWARD:
        results = results[: sum(node.argument("wanted")[: -len(weights)])]
    cut = [tensor for tensor in (*node.inputs, *results) if tensor and tensor not in weights]
    return [[(tensor, 1 if tensor.rank == 3 else 2) for tensor in cut]]
