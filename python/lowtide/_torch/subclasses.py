"""Lets a graph of plain tensors stand for one of tensor subclasses, such as quantized weights.

AOTAutograd traces through a subclass to the plain tensors inside. Its own autograd node would
unwrap and wrap them. Lowtide's nodes see only plain tensors, so two small ones do that around them.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._functorch._aot_autograd import runtime_wrappers, subclass_utils
from torch._functorch._aot_autograd.schemas import SubclassCreationMeta
from torch.utils._pytree import tree_leaves

from lowtide._errors import UnplannableError

# A function that empties the list of its arguments.
Boxed = Callable[[list[Any]], Sequence[Any]]


class Subclasses:
    """How the arguments and results of one joint graph are flattened."""

    def __init__(self, metadata: Any, flat: Any, graph: fx.Graph, mask: list[bool]) -> None:
        """`mask` says which outputs have a tangent. `graph` is left with only tensors and sizes."""
        self._inputs = metadata.subclass_inp_meta
        self._outputs = metadata.subclass_fw_graph_out_meta
        self._gradients = flat.grad_input_metas or []
        differentiable = [index for index, has_tangent in enumerate(mask) if has_tangent]
        self._tangents = dict(zip(differentiable, metadata.subclass_tangent_meta, strict=False))
        self._passed: dict[int, int] = {}  # The input that each object among the outputs is.
        self.num_inputs = sum(map(_count, self._inputs))
        self.num_outputs = sum(map(_count, self._outputs))
        results = tree_leaves(graph.output_node().args[0])
        spans = list(_find_spans(self._outputs))
        self.differentiable = [
            position
            for index in differentiable
            for position in spans[index]
            if _is_tensor(results[position])
        ]
        self._simplify(graph, results[: self.num_outputs], results[self.num_outputs :])

    def _simplify(self, graph: fx.Graph, outputs: list[Any], gradients: list[Any]) -> None:
        placeholders = graph.find_nodes(op="placeholder")
        inputs = placeholders[: self.num_inputs]
        for position, node in enumerate(outputs):
            if node in inputs and not isinstance(node.meta.get("val"), Tensor | torch.SymInt):
                self._passed[position], outputs[position] = inputs.index(node), None
        aligned: list[Any] = []
        for own, its in zip(_find_spans(self._inputs), _find_spans(self._gradients), strict=False):
            aligned += _align([inputs[i] for i in own], [gradients[i] for i in its])
        graph.output_node().args = ([*outputs, *aligned],)
        for node in placeholders[self.num_inputs :]:
            if not _is_tensor(node):
                if node.users:
                    raise UnplannableError("backward reads an object of a tensor subclass")
                graph.erase_node(node)

    def wrap(self, function: Boxed) -> Boxed:
        """From a function of flat lists to one that takes and returns subclasses."""
        for meta in self._gradients:
            if isinstance(meta, SubclassCreationMeta) and meta.original_subclass is not None:
                meta.make_runtime_safe()

        def call(args: list[Any]) -> Sequence[Any]:
            flat = [leaf for index, arg in enumerate(args) for leaf in self._unwrap(index, arg)]
            args.clear()
            passed = {position: flat[index] for position, index in self._passed.items()}
            results = [passed.get(i, result) for i, result in enumerate(function(flat))]
            spans = enumerate(_find_spans(self._outputs))
            return [self._rebuild(index, results[at.start : at.stop]) for index, at in spans]

        return call

    def _rebuild(self, index: int, leaves: list[Any]) -> Any:
        if not isinstance(self._outputs[index], SubclassCreationMeta):
            return leaves[0]
        with torch.enable_grad():
            return _Wrap.apply(self._outputs[index], self._tangents.get(index), *leaves)

    def _unwrap(self, index: int, arg: Any) -> Sequence[Any]:
        meta = self._inputs[index]
        if not isinstance(meta, SubclassCreationMeta):
            return [arg]
        gradient = self._gradients[index] if self._gradients else None
        if isinstance(gradient, SubclassCreationMeta):
            with torch.enable_grad():  # AOTAutograd's wrapper has turned it off.
                leaves: Sequence[Any] = _Unwrap.apply(meta, gradient, arg)
        else:
            leaves = _flatten(meta, arg)
        for leaf in leaves if isinstance(arg, nn.Parameter) else ():
            if isinstance(leaf, Tensor):
                leaf._is_param = True
        return leaves


def _count(meta: Any) -> int:
    return meta.arg_count if isinstance(meta, SubclassCreationMeta) else 1


def _find_spans(metas: Sequence[Any]) -> Iterator[range]:
    start = 0
    for meta in metas:
        yield range(start, start := start + _count(meta))


def _is_tensor(node: Any) -> bool:
    return isinstance(node, fx.Node) and isinstance(node.meta.get("val"), Tensor)


def _align(inputs: list[fx.Node], gradients: list[Any]) -> list[Any]:
    """For each leaf of one argument, its gradient or None."""
    if not any(map(_is_tensor, gradients)):
        return [None] * len(inputs)

    def describe(nodes: list[Any]) -> list[Any]:
        return [str(node.meta["val"].shape) if _is_tensor(node) else None for node in nodes]

    if describe(inputs) != describe(gradients):
        raise UnplannableError("a tensor subclass gets a gradient that is laid out unlike itself")
    return [node if _is_tensor(node) else None for node in gradients]


def _flatten(meta: Any, tensor: Tensor) -> list[Any]:
    """Aliases of the tensors inside, with the objects and sizes that the graph takes of it."""
    leaves = subclass_utils.runtime_unwrap_tensor_subclasses(
        [tensor], subclass_metas=[meta], append_symints=True
    )
    return [leaf.detach() if isinstance(leaf, Tensor) else leaf for leaf in leaves]


def _build(meta: Any, leaves: Sequence[Any]) -> Tensor:
    built: Tensor = meta.creation_fn(
        [None] * meta.flat_tensor_start_idx + [*leaves], is_runtime=True
    )
    return built


class _Unwrap(torch.autograd.Function):
    """From a subclass to its leaves."""

    @staticmethod
    def forward(ctx: Any, meta: Any, gradient_meta: Any, tensor: Tensor) -> tuple[Any, ...]:
        leaves = _flatten(meta, tensor)
        ctx.meta, ctx.others = gradient_meta, [None if torch.is_tensor(x) else x for x in leaves]
        ctx.set_materialize_grads(False)
        return tuple(leaves)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        if all(gradient is None for gradient in gradients):
            return None, None, None
        pairs = zip(gradients, ctx.others, strict=True)
        return None, None, _build(ctx.meta, [g if other is None else other for g, other in pairs])


class _Wrap(torch.autograd.Function):
    """From leaves to a subclass."""

    @staticmethod
    def forward(ctx: Any, meta: Any, tangent_meta: Any, *leaves: Any) -> Tensor:
        ctx.meta, ctx.are_tensors = tangent_meta, list(map(torch.is_tensor, leaves))
        ctx.set_materialize_grads(False)
        return _build(meta, [leaf.detach() if torch.is_tensor(leaf) else leaf for leaf in leaves])

    @staticmethod
    def backward(ctx: Any, tangent: Tensor | None) -> tuple[Any, ...]:
        process = runtime_wrappers.AOTDispatchAutograd.process_runtime_tangent
        inner = filter(torch.is_tensor, process(tangent, ctx.meta)[1])
        return None, None, *(next(inner, None) if wanted else None for wanted in ctx.are_tensors)
