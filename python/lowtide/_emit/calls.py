"""Measures a library call, and the other forms in which its operator does the same work.

The compiler chooses among them: `tide-choose-layouts`, `tide-unfold-convolutions` and
`tide-widen-calls`.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

import torch

from lowtide._emit.scalars import GENERATED_TYPES
from lowtide._ir.dtypes import HALVES
from lowtide._ir.graph import Node, Tensor
from lowtide._ir.sizes import by_growth
from lowtide._ops import attention, contracts, convolution, indexed, timings
from lowtide._ops.forms import Forms
from lowtide._ops.workspaces import Workspaces
from lowtide._toolchain import calibration
from lowtide._toolchain.targets import Target
from lowtide._torch import tree_map

aten = torch.ops.aten

_POOLS = {
    getattr(aten, name + direction)
    for name in ("max_pool2d_with_indices", "avg_pool2d", "upsample_bilinear2d")
    for direction in ("", "_backward")
}


class Calls:
    """Describes the calls of one graph."""

    def __init__(self, target: Target, workspaces: Workspaces) -> None:
        self._on_host, self._workspaces = target.gpu is None, workspaces
        self.forms = Forms(target)

    def describe(self, node: Node) -> Node:
        """With channels innermost a convolution needs almost no workspace, so it prefers that."""
        relaid = self.find_channels_last(node) or self._find_for_blas(node)
        if relaid and node.op.overloadpacket not in _POOLS:
            return replace(node, forms=(("preferred", self._measure(relaid)),))
        node = self._measure(node)
        return replace(node, forms=(("accepted", self._measure(relaid)),)) if relaid else node

    def find_channels_last(self, node: Node) -> Node | None:
        is_pool = node.op.overloadpacket in _POOLS and node.args[0].rank == 4
        if not (is_pool or convolution.is_convolution(node)) or node.touches_host:
            return None
        tensors = (*node.inputs, *node.outputs)
        if any(t.numel == 0 or t.dtype not in GENERATED_TYPES for t in tensors):
            return None

        def relay(tensor: Tensor) -> Tensor:
            """oneDNN misreads weights whose strides are those of neither layout."""
            is_kept = tensor is node.argument("weight") and tensor.is_contiguous
            return Tensor.dense(tensor.dtype, tensor.sizes) if is_kept else tensor.channels_last()

        return self._try_form(node, (tensor for tensor in tensors if tensor.rank > 2), relay)

    def _find_for_blas(self, node: Node) -> Node | None:
        """The library would first copy a stack that has neither whole rows nor whole columns, as
        `einsum` often gives it. A generated copy is faster, and fuses with what makes the stack.
        """
        if node.op is not aten.bmm.default or node.touches_host:
            return None
        stacks = [t for t in node.inputs if t.dtype in GENERATED_TYPES and 0 not in t.strides]
        odd = [t for t in stacks if t.numel != 0 and not contracts.is_blas_matrix(t)]

        def relay(stack: Tensor) -> Tensor:
            inner = sorted((1, 2), key=lambda dim: by_growth(stack.strides[dim]))
            return Tensor.dense(stack.dtype, stack.sizes, [*inner, 0])

        return self._try_form(node, odd, relay) if odd else None

    def _try_form(
        self, node: Node, tensors: Iterable[Tensor], change: Callable[[Tensor], Tensor]
    ) -> Node | None:
        changed = {tensor: change(tensor) for tensor in tensors}
        args, results = tree_map(
            lambda x: changed.get(x, x) if isinstance(x, Tensor) else x, (node.args, node.results)
        )
        form = replace(node, args=args, results=results)
        return None if self.forms.find_faulty(form) else form

    def _measure(self, node: Node) -> Node:
        if self._on_host and convolution.is_pointwise(node):
            return node  # It is a product, whose cost is known.
        places = indexed.find_places(node)
        count = len(places.indices) if places and places.role in ("read", "add") else 0
        if count and count == node.args[0].rank and node.args[0].is_contiguous:
            # Its workspace depends on the indices alone, and what they index may be huge.
            one = Tensor.dense(node.args[0].dtype, (1,) * node.args[0].rank)
            small = replace(node, args=(one, *node.args[1:]))
            if node.op is not aten.index.Tensor:
                small.results = [replace(one)]
            seen = self._workspaces.attach(small)
            return replace(seen, args=node.args, results=node.results)
        measured = self._workspaces.attach(node)
        is_kind = convolution.is_convolution(node) or attention.is_attention(node)
        if not (is_kind and self._on_host and calibration.host_rates() and node.outputs):
            return measured
        if timings.is_own_half_attention(node):
            return measured
        halves = [t for t in (*node.inputs, *node.outputs) if t.dtype in HALVES]
        if halves and (wide := self._try_form(node, halves, _in_float32)):
            return replace(measured, forms=(("wide", self._workspaces.attach(wide, timed=True)),))
        if measured.measured_flops and convolution.find_role(node) == "weights":
            flops = timings.time_unfolded(node, self._workspaces.bounds)
            return replace(measured, unfolded_flops=flops)
        return measured


def _in_float32(tensor: Tensor) -> Tensor:
    """A broadcast mask stays one. A library tells a layout by its strides, even by those of
    dimensions of size 1.
    """
    pairs = list(zip(tensor.sizes, tensor.strides, strict=True))
    sizes = tuple(n if step != 0 else 1 for n, step in pairs)
    order = sorted(range(tensor.rank), key=lambda d: (by_growth(tensor.strides[d]), sizes[d] != 1))
    steps = zip(Tensor.dense(torch.float32, sizes, order).strides, sizes, tensor.sizes, strict=True)
    return Tensor(torch.float32, tensor.sizes, tuple(step if m == n else 0 for step, m, n in steps))
