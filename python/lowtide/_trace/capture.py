"""Reads PyTorch's joint graph into a `Graph`, after which the fake tensors can go."""

import functools
import itertools
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from lowtide import _torch
from lowtide._errors import UnplannableError
from lowtide._graph_file import Origin
from lowtide._ir.graph import Graph, Node, Number, Tensor
from lowtide._ir.sizes import DataSymbol, Symbols, depends_on_data
from lowtide._ops import collectives, operators
from lowtide._ops.enclosed import Enclosed
from lowtide._torch import aot, higher_order, tracer
from lowtide._trace import data_sizes, guards, scans
from lowtide._trace.enclose import read_enclosed
from lowtide._trace.parts import read_parts
from lowtide._trace.values import Values, fold_conjugate

aten = torch.ops.aten

_ROOT = re.compile(r"^L\['(\w+)'\]")
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')


@dataclass
class Captured:
    """A `Graph`, with what connects it to the arguments and results of PyTorch's call."""

    graph: Graph
    device: torch.device
    symbols: Symbols
    # Inputs that follow the call's arguments: constants, and the expression of each `Number`.
    extras: list[Any]
    # For each result of the call: a tensor of `graph.outputs`, or a plain value.
    returns: list[Any]
    enclosed: list[Enclosed]  # The functions that its nodes call, which this keeps alive.


def capture(joint: aot.Joint, is_core: Callable[[_torch.OpOverload], bool]) -> Captured:
    """An operator outside the core is read together with its decomposition into the core."""
    scans.cut_scans(joint.module.graph)
    return _Reader(joint, is_core).read()


class _Reader(Values):
    """Walks PyTorch's graph once."""

    def __init__(self, joint: aot.Joint, is_core: Callable[[_torch.OpOverload], bool]) -> None:
        self.joint, self.is_core = joint, is_core
        self.placeholders = joint.module.graph.find_nodes(op="placeholder")
        inputs = [node.meta.get("val") for node in self.placeholders[: joint.num_inputs]]
        guards.fix_groups(joint.module.graph)
        guards.equate_sizes(inputs)
        super().__init__(Symbols(inputs), _find_device(joint.module.graph), joint.num_inputs)
        self.enclosed: list[Enclosed] = []
        self.sequences = itertools.count()
        self.defined: dict[fx.Node, DataSymbol] = {}

    def read(self) -> Captured:
        joint, graph = self.joint, self.graph
        results = _torch.tree_leaves(joint.module.graph.output_node().args[0])
        in_forward = joint.find_forward()
        self.defined = data_sizes.declare(joint.module.graph, in_forward, self.symbols)
        places = dict(zip(self.placeholders[joint.num_inputs :], joint.differentiable, strict=True))
        tangents: dict[int, Tensor] = {}
        for node in joint.module.graph.nodes:
            if node in places:
                tangents[places[node]] = self.read_tangent(node)
            elif node.op == "placeholder" and isinstance(node.meta.get("val"), torch.Tensor):
                self.values[node] = self.new_tensor(node.meta["val"])
            elif node.op == "get_attr":
                self.read_constant(node)
            elif node.op == "call_function":
                self.read_call(node, graph.forward if node in in_forward else graph.backward)
        for index, node in enumerate(self.placeholders[: joint.num_inputs]):
            if node in self.values:
                graph.inputs[index] = self.values[node]
        graph.transient = frozenset(graph.inputs[index] for index in joint.updated)

        returns = [self.argument(result) for result in results[: joint.num_outputs]]
        returns = self.signs.resolve_outputs(returns, graph)
        for index, value in enumerate(returns):
            if isinstance(value, Number):
                raise UnplannableError("it returns a float that depends on a symbolic size")
            if depends_on_data(value):
                raise UnplannableError("it returns a size that depends on the values in a tensor")
            if index in tangents:
                graph.tangents[len(graph.outputs)] = tangents[index]
            if isinstance(value, Tensor):
                graph.outputs.append(value)
        for index, gradient in enumerate(results[joint.num_outputs :]):
            if gradient is not None:
                graph.gradients[index] = self.signs.resolve(self.argument(gradient), graph.backward)
        if any(t.storage.on_host for t in (*graph.tangents.values(), *graph.gradients.values())):
            raise UnplannableError(f"it differentiates a CPU tensor beside those on {self.device}")
        self.signs.check()
        data_sizes.finish(graph, self.symbols)
        graph.has_variants = len(graph.tangents) > 1 or bool(graph.writes)
        collectives.check(graph.forward)
        collectives.check(graph.backward)
        return Captured(graph, self.device, self.symbols, self.extras, returns, self.enclosed)

    def read_tangent(self, node: fx.Node) -> Tensor:
        tangent = self.new_tensor(node.meta["val"])
        self.values[node] = traced = self.signs.admit(tangent, self.graph.backward)
        self.starts[traced] = self.starts[tangent]
        return tangent

    def read_constant(self, node: fx.Node) -> None:
        value = operator.attrgetter(str(node.target))(self.joint.module)
        if type(value) in (torch.Tensor, torch.nn.Parameter):
            self.values[node] = self.add_extra(self.new_tensor(value), value)
            node.meta.setdefault("val", value)

    def read_call(self, node: fx.Node, phase: list[Node]) -> None:
        op, fake = node.target, node.meta.get("val")
        if op is operator.getitem and node.args[0] in self.values:
            self.values[node] = self.values[node.args[0]][node.args[1]]  # type: ignore[index]
            return
        if isinstance(fake, torch.SymInt):
            self.symbols.check(fake)
        if isinstance(fake, torch.SymInt | torch.SymFloat | torch.SymBool | int | float):
            return
        if op is aot.AUTO_FUNCTIONALIZED and (mutation := aot.unwrap_mutation(node)):
            self.read_mutation(node, *mutation, phase)
            return
        if higher_order.is_higher_order(op):
            made, enclosed = read_enclosed(self, node, _find_origin(node))
            phase.append(replace(made, checkpoint=_find_checkpoint(node)))
            self.enclosed.append(enclosed)
            return
        if not isinstance(op, _torch.OpOverload):
            raise UnplannableError(f"it calls {op}, which is not a plain operator")
        if operators.is_annotation(op) or fold_conjugate(node) is not node:
            return
        if self.defined and data_sizes.is_implied(op, node):
            return
        given = dict(zip(operators.list_defaults(op), node.args, strict=False))
        args = self.arguments(op, given | node.kwargs, fake)
        is_lazy = self.signs.has_lazy(args)
        if is_lazy and not operators.is_view(op):
            args = self.signs.resolve_operands(op, args, phase, _find_origin(node))
        if op is aten.copy_.default and phase is self.graph.forward and args[0].base is None:
            self.graph.writes.append((args[0], args[1]))
            self.values[node] = args[0]
            return
        operators.check_supported(op, args)
        data_sizes.check_squeeze(op, args)
        if "as_strided" in op.name():
            self.check_addressing(node, op, args)
        if operators.is_view(op):
            self.signs.check_views(op, args[0], self.read_results(node, args[0].storage))
            return
        results = self.read_results(node, None)
        phase.append(
            Node(
                op,
                args,
                results,
                _find_origin(node),
                _find_checkpoint(node),
                self.device.type == "cuda",
                next(self.sequences) if op is aten.native_dropout.default else 0,
                formula=node.meta.get("seq_nr"),
                eager_tile=tracer.find_eager_tile(node),
                defines=self.defined.get(node),
            )
        )
        if not self.is_core(op) and not is_lazy:  # Its parts would read the views themselves.
            phase[-1].parts = read_parts(self, node, phase[-1], self.is_core)

    def check_addressing(self, node: fx.Node, op: _torch.OpOverload, args: tuple[Any, ...]) -> None:
        """A program has only the stretch of an input's storage that the input itself covers.

        `as_strided` counts from the start of the storage, and no guard holds an input to its place.
        """
        storage = args[0].storage
        inputs = self.placeholders[: self.joint.num_inputs]
        index = next((i for i, each in enumerate(inputs) if self.values.get(each) is storage), None)
        if index is None:
            return
        whole = inputs[index].meta["val"]
        first, end = _find_stretch(whole)
        if operators.is_view(op):
            low, high = _find_stretch(node.meta["val"])
            is_within = low == high or (first <= low and high <= end)
        else:
            is_within = first == 0
        is_absolute = args[-1] is not None or not operators.is_view(op)
        if not is_within or (is_absolute and not isinstance(whole.storage_offset(), int)):
            raise UnplannableError(f"{op} addresses a storage beyond its tensor")
        if is_absolute:
            self.symbols.offsets[index] = whole.storage_offset()

    def read_mutation(
        self, node: fx.Node, op: _torch.OpOverload, given: dict[str, Any], phase: list[Node]
    ) -> None:
        """A custom operator that changes arguments. The executor passes it copies as results."""
        # Where the operator returns nothing, a None stands ahead of the changed arguments.
        results = self.read_results(node, None)[0 if _torch.schema(op).returns else 1 :]
        origin = _find_origin(node)
        args = self.signs.resolve_operands(op, self.arguments(op, given), phase, origin)
        phase.append(Node(op, args, results, origin))


def _find_stretch(fake: torch.Tensor) -> tuple[Any, Any]:
    """The bytes of its storage at which a tensor starts and ends."""
    steps = sum((size - 1) * stride for size, stride in zip(fake.shape, fake.stride(), strict=True))
    first, length = fake.storage_offset(), steps + 1 if fake.numel() != 0 else 0
    return first * fake.element_size(), (first + length) * fake.element_size()


def _find_device(graph: fx.Graph) -> torch.device:
    """The graph runs on the first device that it names besides the CPU.

    Attention's random state is traced as a meta tensor, so that device counts only in an input.
    """
    for node in graph.nodes:
        values = node.meta.get("val")
        for value in values if isinstance(values, list | tuple) else (values,):
            if (
                isinstance(value, torch.Tensor)
                and not value.is_cpu
                and (node.op == "placeholder" or not value.is_meta)
            ):
                return value.device
    return torch.device("cpu")


def _find_origin(node: fx.Node) -> Origin:
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    # A library may wrap a plain function in a module, which then has no path in the model.
    paths = [path for path, _ in stack.values() if "__import_" not in path]
    module = _ROOT.sub(lambda found: found[1], paths[-1]) if paths else ""
    return Origin(module, *_find_line(node.meta.get("stack_trace") or ""))


@functools.lru_cache(maxsize=1024)
def _find_line(stack_trace: str) -> tuple[str, int]:
    frames = _FRAME.findall(stack_trace)
    # The innermost frame that is the model's own code says the most.
    own = [frame for frame in frames if not frame[0].startswith(torch.__path__[0] + "/")]
    file, line = (own or frames or [("", "0")])[-1]
    return file, int(line)


def _find_checkpoint(node: fx.Node) -> int | None:
    recomputes = "RECOMPUTE" in getattr(node.meta.get("recompute"), "name", "")
    return node.meta.get("ac_graph_id") if recomputes else None
