"""Gives attention whose mask was dropped the kernel that eager gives it on a GPU.

A traced model always has a mask. So PyTorch chose a kernel that takes one, and the model repeated
its grouped keys and values for that kernel. Once the mask is gone, neither is needed. And where
the mask stays, the kernel may still take the keys and values as they were.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn.attention import SDPBackend

from lowtide import _torch
from lowtide._ir.graph import Graph, Node, Tensor, is_same
from lowtide._ir.sizes import Size, as_traced, by_growth
from lowtide._ops import attention, operators
from lowtide._toolchain.targets import Target
from lowtide._trace.attention_rules import choose_kernel

aten = torch.ops.aten

_KERNELS = {SDPBackend.FLASH_ATTENTION: "flash", SDPBackend.CUDNN_ATTENTION: "cudnn"}
_BY_TOKEN = [3, 1, 2, 0]  # From the innermost dimension.


@dataclass(frozen=True)
class _Grouped:
    """Keys or values from before their heads were repeated."""

    tensor: Tensor
    total: Node | None  # The sum that gathers the gradients of the repeats.


def choose_again(graph: Graph, unmasked: Collection[Node], target: Target) -> Graph:
    """Rewrite the calls `unmasked` of forward and their backward. Dead nodes are left behind."""
    rewriter = _Rewriter(graph, target)
    for node in unmasked:
        rewriter.rewrite(node)
    return rewriter.apply(graph)


def share_keys(graph: Graph, target: Target) -> Graph:
    """Attention with a mask reads grouped keys and values from before they were repeated."""
    masked = [node for node in graph.forward if _takes_groups(node)]
    if not masked:
        return graph
    rewriter = _Rewriter(graph, target)
    for node in masked:
        rewriter.share_keys(node)
    return rewriter.apply(graph)


def _takes_groups(node: Node) -> bool:
    is_cudnn = node.op is aten._scaled_dot_product_cudnn_attention.default
    is_efficient = node.op is aten._scaled_dot_product_efficient_attention.default
    is_able = is_cudnn or (is_efficient and torch.__version__ >= "2.14")
    return is_able and node.argument("attn_bias") is not None and not node.argument("dropout_p")


class _Rewriter:
    """Replaces attention's calls, and points their readers at the new results."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self.target = target
        self.changes: dict[Node, list[Node]] = {}
        self.makers = {result: node for node in graph.forward for result in node.outputs}
        self.readers: dict[Tensor, list[Node]] = defaultdict(list)
        for node in graph.backward:
            for storage in {tensor.storage for tensor in node.inputs}:
                self.readers[storage].append(node)
        self.escaping = {gradient.storage for gradient in graph.gradients.values()}

    def apply(self, graph: Graph) -> Graph:
        forward, backward = (
            [new for node in nodes for new in self.changes.get(node, [node])]
            for nodes in (graph.forward, graph.backward)
        )
        return replace(graph, forward=forward, backward=backward)

    def find_backward(self, forward: Node) -> tuple[Node | None, bool]:
        """And whether nothing else depends on how forward is called."""
        statistics = forward.results[1]
        backwards = self.readers[statistics] if statistics else []
        is_private = len(backwards) < 2 and all(attention.mirrors(b, forward) for b in backwards)
        return backwards[0] if backwards else None, is_private

    def share_keys(self, forward: Node) -> None:
        (backward, is_private), names = self.find_backward(forward), attention.OPERANDS[1:]
        found = (
            self.find_grouped(forward.argument(n), backward, i) for i, n in enumerate(names, 1)
        )
        groups = list(filter(None, found)) if is_private else []
        if len(groups) < 2 or groups[0].tensor.sizes[1] != groups[1].tensor.sizes[1]:
            return
        # The copies fuse with their sources, and have the alignment that the kernels need.
        nodes: list[Node] = []
        dtype, given = forward.argument("query").dtype, {}
        for name, group in zip(names, groups, strict=True):
            laid = Tensor.dense(dtype, group.tensor.sizes, _BY_TOKEN)
            given[name] = _copy(nodes, forward, group.tensor, laid)
        self.changes[forward] = [*nodes, replace(forward, args=forward.args_with(given))]
        if backward is not None:
            first, _, _, *rest = backward.results
            made = [
                self.sum_repeats(g, replace(given[n])) for n, g in zip(names, groups, strict=True)
            ]
            call = replace(backward, args=backward.args_with(given), results=[first, *made, *rest])
            self.changes[backward] = [call]

    def sum_repeats(self, group: _Grouped, gradient: Tensor) -> Tensor:
        """The kernel now gives that sum, as `gradient`."""
        if group.total:
            total, self.changes[group.total] = group.total.outputs[0], []
            shaped = gradient.unsqueeze(2) if total.rank == 5 else gradient
            _copy(self.changes[group.total], group.total, shaped, total)
        return gradient

    def rewrite(self, forward: Node) -> None:
        operands = [forward.argument(name) for name in attention.OPERANDS]
        (backward, is_private), result = self.find_backward(forward), forward.results[0]
        if result is None or not is_private:
            return
        groups = [self.find_grouped(operands[i], backward, i) for i in (1, 2)]
        tensors = [group.tensor for group in groups if group]
        is_causal, kernel = forward.argument("is_causal"), None
        if len(tensors) == 2 and tensors[0].sizes[1] == tensors[1].sizes[1]:
            kernel = _choose(self.target, [operands[0], *tensors], is_causal, forward, backward)
        if kernel is None:
            groups = [None, None]
            kernel = _choose(self.target, operands, is_causal, forward, backward)
        if kernel is None:
            return
        op = getattr(aten, f"_scaled_dot_product_{kernel}_attention").default
        if op is forward.op and not any(groups):
            return

        # These kernels lay out each result like its operand. The copies fuse with their sources.
        nodes: list[Node] = []
        query = operands[0]
        if _find_order(query) != _find_order(result):
            query = _copy(nodes, forward, query, _like(query, result))
        given = {"query": query}
        for name, tensor, group in zip(attention.OPERANDS[1:], operands[1:], groups, strict=True):
            given[name] = group.tensor if group else tensor
            if given[name].dtype is not tensor.dtype:
                cast = replace(_like(given[name], given[name]), dtype=tensor.dtype)
                given[name] = _copy(nodes, forward, given[name], cast)
        given |= {name: forward.argument(name) for name in ("dropout_p", "is_causal", "scale")}
        state = _describe_state(kernel, query)
        results = [result, state["logsumexp"], *[None] * 4, *list(state.values())[1:], None]
        args = operators.arrange(op, given | {"compute_log_sumexp": True})
        self.changes[forward] = [*nodes, replace(forward, op=op, args=args, results=results)]
        if backward is not None:
            lengths = {"max_q": query.sizes[2], "max_k": given["key"].sizes[2]}
            self.rewrite_backward(backward, kernel, given | state | lengths, groups)

    def rewrite_backward(
        self, backward: Node, kernel: str, given: dict[str, Any], groups: list[_Grouped | None]
    ) -> None:
        op = getattr(aten, f"_scaled_dot_product_{kernel}_attention_backward").default
        results: list[Tensor | None] = []
        after: list[Node] = []
        for name, old, group in zip(
            attention.OPERANDS, backward.results, [None, *groups], strict=False
        ):
            new = _like(given[name], given[name])
            if group:
                self.sum_repeats(group, new)
            elif old and _find_order(old) == _find_order(new):
                new = old
            elif old:
                _copy(after, backward, new, old)
            results.append(new)
        given = given | {"grad_out": backward.args[0], "out": backward.argument("out")}
        call = replace(backward, op=op, args=operators.arrange(op, given), results=results)
        self.changes[backward] = [call, *after]

    def find_grouped(self, tensor: Tensor, backward: Node | None, position: int) -> _Grouped | None:
        """Sees through `expand`, `reshape` and a cast, if backward only sums over the repeats."""
        maker = self.makers.get(tensor.storage)
        if maker and maker.op is aten._to_copy.default and is_same(tensor, tensor.storage):
            tensor = maker.args[0]
            maker = self.makers.get(tensor.storage)
        batch, heads, *rest = tensor.sizes
        if tensor.strides[1] == 0 and heads != 1:
            source, repeats = tensor.narrow(1, 0, 1), heads
        elif maker and maker.op is aten.clone.default and maker.args[0].rank == 5:
            wide, repeats = maker.args[0], maker.args[0].sizes[2]
            is_reshape = tensor.is_contiguous and tensor.storage.is_contiguous
            fits = wide.sizes[0] == batch and list(wide.sizes[3:]) == rest
            if not (wide.strides[2] == 0 and is_reshape and fits):
                return None
            if tensor.numel != wide.numel or tensor.offset != 0:
                return None
            source = wide.view((batch, wide.sizes[1], *rest), wide.strides[:2] + wide.strides[3:])
        else:
            return None
        gradient = backward.results[position] if backward else None
        if gradient is None or not (self.readers[gradient] or gradient in self.escaping):
            return _Grouped(source, None)
        total = self.find_total(gradient, source.sizes[1], repeats)
        return _Grouped(source, total) if total else None

    def find_total(self, gradient: Tensor, heads: Size, repeats: Size) -> Node | None:
        if gradient in self.escaping or len(self.readers[gradient]) != 1:
            return None
        reader = self.readers[gradient][0]
        if reader.op is aten._to_copy.default and is_same(reader.args[0], gradient):
            return self.find_total(reader.outputs[0], heads, repeats)
        (batch, _, *rest), (outer, step, *inner) = gradient.sizes, gradient.strides
        split = gradient.view((batch, heads, repeats, *rest), (outer, repeats * step, step, *inner))
        is_sum = reader.op is aten.sum.dim_IntList and reader.args[1] == [2]
        return reader if is_sum and is_same(reader.args[0], split) else None


def _find_order(tensor: Tensor) -> list[int]:
    """The dimensions that are longer than 1, from innermost to outermost."""
    dims = [dim for dim in reversed(range(tensor.rank)) if tensor.sizes[dim] != 1]
    return sorted(dims, key=lambda dim: (tensor.strides[dim] == 0, by_growth(tensor.strides[dim])))


def _like(tensor: Tensor, layout: Tensor) -> Tensor:
    order = _find_order(layout)
    order += [dim for dim in reversed(range(tensor.rank)) if dim not in order]
    return Tensor.dense(tensor.dtype, tensor.sizes, order)


def _copy(nodes: list[Node], near: Node, source: Tensor, result: Tensor) -> Tensor:
    args = (source, result.dtype, None, None, None, False, None)
    nodes.append(replace(near, op=aten._to_copy.default, args=args, results=[result]))
    return result


def _describe_state(kernel: str, query: Tensor) -> dict[str, Tensor]:
    """What forward passes to backward. It goes from call to call, and no kernel reads it."""
    is_flash = kernel == "flash"
    word = torch.uint64 if is_flash else torch.int64
    return {
        "logsumexp": Tensor.dense(torch.float32, query.sizes[:3] + (() if is_flash else (1,))),
        "philox_seed": Tensor.dense(word, (2,) if is_flash else ()),
        "philox_offset": Tensor.dense(word, ()),
    }


def _choose(
    target: Target, operands: list[Tensor], is_causal: bool, forward: Node, backward: Node | None
) -> str | None:
    """Ask PyTorch, with tensors that have the right sizes and the memory of one row."""
    query, key, _ = operands
    if not all(isinstance(t.sizes[-1], int) and t.strides[-1] == 1 for t in operands):
        return None
    if is_causal and query.sizes[2] != key.sizes[2]:
        return None  # The kernels disagree on where such a diagonal lies.
    device = target.device if target.is_present else torch.device("meta")
    with _torch.without_modes(), torch.enable_grad():
        rows = (torch.empty(t.sizes[-1], dtype=query.dtype, device=device) for t in operands)
        q, k, v = (
            row.requires_grad_(backward is not None).expand(*map(as_traced, tensor.sizes))
            for row, tensor in zip(rows, operands, strict=True)
        )
        dropout, is_grouped = forward.argument("dropout_p"), query.sizes[1] != key.sizes[1]
        if not target.is_present:
            assert target.gpu is not None
            name = choose_kernel(target.gpu.architecture, (q, k, v), None, is_causal, dropout)
            return name if name in _KERNELS.values() else None
        return _KERNELS.get(_torch.choose_attention(q, k, v, dropout, is_causal, is_grouped))
