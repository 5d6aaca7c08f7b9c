"""Writes the ops of a graph file."""

import contextlib
import itertools
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch

from lowtide import _graph_file
from lowtide._emit import mlir
from lowtide._emit.arguments import spell_argument, spell_size
from lowtide._emit.rules import spell_rule
from lowtide._emit.scalars import GENERATED_TYPES, Expr, NotGeneratedError, load, require
from lowtide._graph_file import Origin
from lowtide._ir.dtypes import ELEMENT_TYPES, FLOATS
from lowtide._ir.graph import Node, Tensor
from lowtide._ir.sizes import Shape, Size
from lowtide._ops import collectives, forms, operators, races

_COMBINERS = {"add": ("addf", "addi"), "max": ("maximumf", "maxsi"), "min": ("minimumf", "minsi")}


class Builder:
    """The lines of a graph file so far, and the name that each tensor has in them."""

    def __init__(self, device: str, within: str = "") -> None:
        """That for the body of a layer is `within` the path of its first run."""
        self.device, self._within = device, within
        self.lines: list[str] = []
        self.names: dict[Tensor, str] = {}
        self.locations: dict[Origin, str] = {}
        self.unrounded: dict[Tensor, Tensor] = {}  # A norm's statistics, by the traced ones.
        self.origin = Origin()
        self.is_in_forward = True
        self._counter = itertools.count()

    def emit(self, text: str, results: Sequence[Tensor] = (), location: str = "") -> None:
        names = self.define(results)
        location = location or self._spell_location()
        self.lines.append(f"  {', '.join(names)}{' = ' if names else ''}{text} {location}")

    def define(self, tensors: Sequence[Tensor]) -> list[str]:
        names = [f"%{'l' if self._within else ''}{next(self._counter)}" for _ in tensors]
        self.names.update(zip(tensors, names, strict=True))
        return names

    def _spell_location(self) -> str:
        if self._within:
            return _graph_file.location(self.origin, self._within)
        return f"loc({self.locations.setdefault(self.origin, f'#loc{len(self.locations)}')})"

    def name(self, tensor: Tensor) -> str:
        if tensor.base is not None:
            self.define_view(tensor, tensor.base)
        return self.names[tensor]

    def define_view(self, tensor: Tensor, source: Tensor) -> None:
        """Define `tensor` as another layout of the memory of `source`."""
        types = f"{mlir.tensor_type(source)} to {mlir.tensor_type(tensor)}"
        self.emit(f"tide.view {self.names[source]} {mlir.layout(tensor)} : {types}", [tensor])

    def typed(self, tensors: Sequence[Tensor]) -> str:
        """`%a, %b : type, type`"""
        names = ", ".join(map(self.name, tensors))
        return f"{names} : {', '.join(map(mlir.tensor_type, tensors))}"

    def store(self, value: Expr, result: Tensor) -> Tensor:
        """Define `result` as `value` at each of its elements."""
        require(result.order is not None or result.numel == 0)
        self._generic(value.to(result.dtype), result.sizes, result)
        return result

    def keep(self, value: Expr, like: Tensor) -> Tensor:
        """Give `value` a tensor of its own with the sizes of `like`, for several readers."""
        return self.store(value, Tensor.dense(value.dtype, like.sizes, like.order))

    def reduce(self, combiner: str, value: Expr, like: Tensor, dims: Collection[int]) -> Tensor:
        """Combine `value` over `dims` of the sizes of `like`. The result lacks those dimensions."""
        require(value.dtype in (torch.float32, torch.float64, torch.int32, torch.int64))
        sizes = tuple(size for dim, size in enumerate(like.sizes) if dim not in dims)
        result = Tensor.dense(value.dtype, sizes)
        if not dims:
            return self.store(value, result)
        if value.tensor is None or value.tensor.sizes != like.sizes:
            value = load(self.keep(value, like))
        combine = _COMBINERS[combiner][value.dtype not in FLOATS]
        if list(dims) == [0] and like.rank > 1 and like.sizes[0] == 2:
            # That of a stacked pair is elementwise, and so fuses with all around it.
            pair = value.tensor
            assert pair is not None
            first, second = (
                load(pair.view(sizes, pair.strides[1:], i * pair.strides[0]), value.dtype)
                for i in range(2)
            )
            return self.store(first.apply(f"arith.{combine}", second), result)
        self._generic(value, like.sizes, result, dims, combine)
        return result

    def pad(self, source: Tensor, low: Sequence[Size], like: Tensor) -> Expr:
        """`source` at position `low` among zeros, in the sizes of `like`."""
        require(source.dtype in GENERATED_TYPES)
        result = Tensor.dense(source.dtype, like.sizes, like.order)
        types = f"{mlir.tensor_type(source)} to {mlir.tensor_type(result)}"
        text = f"tide.pad {self.name(source)} low <{mlir.sizes(low)}> in {mlir.layout(result)}"
        self.emit(f"{text} : {types}", [result])
        return load(result, source.dtype)

    def _generic(
        self,
        value: Expr,
        loops: Shape,
        result: Tensor,
        reduced: Collection[int] = (),
        combine: str = "",
        mark: str = "",
    ) -> None:
        inputs: dict[Tensor, str] = {}
        body: list[str] = []
        names: dict[Expr, str] = {}

        def visit(expr: Expr) -> str:
            if expr.tensor is not None:
                return inputs.setdefault(expr.tensor, f"%in{len(inputs)}")
            if expr not in names:
                operands = [visit(operand) for operand in expr.operands]
                coefficients, offset = expr.at or ((), 0)
                padded = (0,) * (len(loops) - len(coefficients)) + coefficients
                at = mlir.linear(padded, offset) if expr.at else ""
                names[expr] = f"%v{len(names)}"
                body.append(f"{names[expr]} = {expr.template.format(*operands, at=at)}")
            return names[expr]

        last = visit(value)
        if combine:
            body.append(f"%sum = arith.{combine} %out, {last} : {value.type}")
        body.append(f"linalg.yield {'%sum' if combine else last} : {value.type}")

        dims = [f"d{dim}" for dim in range(len(loops))]
        indices = [_broadcast(tensor.sizes, loops) for tensor in inputs]
        indices.append([name for dim, name in enumerate(dims) if dim not in reduced])
        maps = ", ".join(f"affine_map<({', '.join(dims)}) -> ({', '.join(i)})>" for i in indices)
        kinds = ", ".join(
            '"reduction"' if d in reduced else '"parallel"' for d in range(len(loops))
        )
        ins = f" ins({self.typed(list(inputs))})" if inputs else ""
        arguments = [f"{name}: {ELEMENT_TYPES[t.dtype]}" for t, name in inputs.items()]
        self.emit(f"tide.empty {mlir.layout(result)} : {mlir.tensor_type(result)}", [result])
        head = f"linalg.generic {{{mark}indexing_maps = [{maps}], iterator_types = [{kinds}]}}"
        block = f"  ^bb0({', '.join([*arguments, f'%out: {value.type}'])}):"
        lines = [
            f"{head}{ins} outs({self.typed([result])}) {{",
            block,
            *(f"    {op}" for op in body),
        ]
        self.emit("\n".join([*lines, f"  }} -> {mlir.tensor_type(result)}"]), [result])

    def call(self, node: Node, held: Sequence[Tensor] = (), faulty: Collection[str] = ()) -> None:
        """`held` are kept alive until the call, which is not given them. The plan may use none of
        the `faulty` forms.
        """
        operands: dict[Tensor, int] = {}
        facts, results = operators.describe(node), node.outputs
        if forms.OUT in faulty:
            facts = replace(facts, out=None, adding=None)
        elif forms.ADDING in faulty:
            facts = replace(facts, adding=None)
        attributes = [f"arguments = {spell_argument(node.args, operands)}"]
        for tensor in held:
            spell_argument(tensor, operands)
        if collectives.is_start(node):
            attributes.append("pending")
        if node.defines:
            attributes.append(f"defines = {node.defines.position} : i32")
        if results and len(results) < len(node.results):
            positions = [str(i) for i, result in enumerate(node.results) if result is not None]
            attributes.append(f"positions = array<i32: {', '.join(positions)}>")
        if facts.out:
            attributes.append(f'out = "{facts.out}"')
        for key, amount in (("flops", facts.flops), ("workspace", facts.workspace)):
            if amount != 0:
                attributes.append(f"{key} = {spell_size(amount)}")
        if facts.index_limit is not None:
            attributes.append(f"index_limit = {spell_size(facts.index_limit)}")
        effect = "opaque" if facts.effect == "pure" and races.may_race(node) else facts.effect
        rule = spell_rule(
            node,
            facts,
            [*operands, *results],
            is_repeatable=facts.effect == "pure",
            is_in_forward=self.is_in_forward,
            faulty=faulty,
        )
        attributes += [] if rule == "<other>" else [f"rule = #tide.rule{rule}"]
        layouts = ", ".join(f"#tide.layout{mlir.layout(result)}" for result in results)
        types = [", ".join(map(mlir.tensor_type, tensors)) for tensors in (operands, results)]
        self.emit(
            f"tide.call {effect} {_graph_file.string(node.op.name())}"
            f"({', '.join(map(self.name, operands))}) layouts [{layouts}] "
            f"{{{', '.join(attributes)}}} : ({types[0]}) -> ({types[1]})",
            results,
        )

    def define_absent(self, storage: Tensor, on_gpu: bool) -> None:
        if storage.dtype in FLOATS and storage.order is not None and storage.numel != 0:
            return self._generic(
                load(0, storage.dtype), storage.sizes, storage, mark="tide.absent, "
            )
        args = (list(storage.sizes), storage.dtype, None, "cuda" if on_gpu else None, None)
        return self.call(Node(torch.ops.aten.zeros.default, args, [storage]))

    def upload(self, scalar: Tensor) -> Tensor:
        """A 0-d CPU tensor on the device. It travels as a kernel's argument, so nothing waits."""
        result = type(scalar)(scalar.dtype, (), ())
        args: tuple[Any, ...] = ([], scalar, scalar.dtype, None, self.device, None)
        self.call(Node(torch.ops.aten.full.default, args, [result]))
        return result

    def copy(self, source: Tensor, like: Tensor) -> Tensor:
        """`source` in a new dense storage, with the type and sizes of `like`."""
        result = Tensor.dense(like.dtype, like.sizes, like.order)
        result.on_host = like.storage.on_host
        with contextlib.suppress(NotGeneratedError):
            require(not source.storage.on_host and not result.on_host)
            return self.store(load(source, source.dtype), result)
        device = "cpu" if result.on_host else self.device
        args = (list(result.sizes), list(result.strides), result.dtype, None, device, None)
        blank = replace(result)
        self.call(Node(torch.ops.aten.empty_strided.default, args, [blank]))
        self.call(Node(torch.ops.aten.copy.default, (blank, source, False), [result]))
        return result


def _broadcast(sizes: Shape, loops: Shape) -> list[str]:
    indices = []
    for dim, size in enumerate(sizes, len(loops) - len(sizes)):
        # Two symbolic sizes may be equal only by a guard, which the graph file cannot state.
        require(dim >= 0 and size in (1, loops[dim]))
        indices.append(f"d{dim}" if size == loops[dim] else "0")
    return indices
