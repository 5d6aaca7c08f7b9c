"""Finds the layers that repeat in one of Dynamo's graphs.

A layer is the stretch of the graph that one call of a module, or one checkpoint, has left. Two are
alike if they have the same nodes with the same constants, on inputs of the same kind. So nothing is
assumed of the modules themselves: Dynamo has run the code of each, and guards on all that it read.
"""

import contextlib
import enum
import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch._subclasses import FakeTensor
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves

Stack = dict[str, tuple[str, Any]]  # The path and the class of each module that is running.

LEAST_REPEATS = 3
_LEAST_NODES = 8  # A trace of its own costs about as much as this many nodes do.
_RUNNING = ("call_function", "call_method", "call_module")
_CASTING = ("cpu", "cuda")
_SIZES = (torch.SymInt, torch.SymFloat, torch.SymBool)
_SETTERS = (torch._C._set_grad_enabled, _enter_autocast, _exit_autocast)
# Dynamo calls it before and after a `requires_grad_()`, as on a frozen embedding's output.
_AROUND_REQUIRES_GRAD = torch._C._functorch.set_inplace_requires_grad_allowed
_SPELLED = (
    *(type(None), type(...), bool, int, float, complex, str, enum.Enum),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)


@dataclass(frozen=True)
class Settings:
    """What a graph may change for its later nodes."""

    has_gradients: bool
    casts: tuple[tuple[str, torch.dtype, bool], ...]

    @classmethod
    def current(cls) -> "Settings":
        casts = ((d, torch.get_autocast_dtype(d), torch.is_autocast_enabled(d)) for d in _CASTING)
        return cls(torch.is_grad_enabled(), tuple(casts))

    def _apply(self) -> None:
        torch._C._set_grad_enabled(self.has_gradients)
        for device, dtype, is_enabled in self.casts:
            torch.set_autocast_dtype(device, dtype)
            torch.set_autocast_enabled(device, is_enabled)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        before = Settings.current()
        self._apply()
        try:
            yield
        finally:
            before._apply()


@dataclass(eq=False)
class Layer:
    """A stretch of a graph, with what enters and leaves it."""

    nodes: list[fx.Node]
    inputs: list[fx.Node]
    outputs: list[fx.Node]
    settings: Settings


def find_repeats(module: fx.GraphModule) -> list[list[Layer]]:
    """The outermost layers that repeat, in groups of like ones."""
    if any(node.target is torch.autograd.grad for node in walk(module.graph.nodes)):
        return []  # It would differentiate a layer twice.
    settings = _follow_settings(module.graph)
    groups: list[list[Layer]] = []
    stretches, depth = [[node for node in settings if node.op in _RUNNING]], 0
    while stretches := [part for each in stretches for part in _cut(each, depth)]:
        alike: dict[Hashable, list[Layer]] = defaultdict(list)
        for nodes in stretches:
            if (layer := _bound(nodes, settings)) and (key := _describe(layer)):
                alike[key].append(layer)
        groups += [group for group in alike.values() if len(group) >= LEAST_REPEATS]
        taken = {layer.nodes[0] for group in groups for layer in group}
        stretches, depth = [each for each in stretches if each[0] not in taken], depth + 1
    return groups


def find_example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def find_body(node: fx.Node) -> fx.GraphModule | None:
    """The graph that a node names, such as a checkpoint's."""
    if node.op != "get_attr":
        return None
    if (owner := node.graph.owning_module) is not None:
        value = operator.attrgetter(str(node.target))(owner)
    else:  # Dynamo is still tracing the graph.
        value = InstructionTranslator.current_tx().output.nn_modules.get(str(node.target))
    return value if isinstance(value, fx.GraphModule) else None


def walk(nodes: Iterable[fx.Node]) -> Iterator[fx.Node]:
    """With the nodes of the graphs that they call."""
    for node in nodes:
        yield node
        for body in filter(None, map(find_body, node.all_input_nodes)):
            yield from walk(body.graph.nodes)


def once_for_each_stack(change: Callable[[Stack], Stack]) -> Callable[[Stack], Stack]:
    """Most nodes of a layer share their stack of modules with others."""
    known = functools.cache(lambda items: change(dict(items)))
    return lambda stack: known(tuple(stack.items()))


def describe_value(value: Any) -> Hashable:
    """All that tracing can see of a tensor or a size."""
    if not isinstance(value, Tensor):
        return value.node.expr if isinstance(value, _SIZES) else value  # type: ignore[no-any-return]
    numbers = tuple(map(describe_value, (*value.shape, *value.stride(), value.storage_offset())))
    flags = value.requires_grad, value.is_conj(), value.is_neg()
    return numbers, value.dtype, value.device, flags


def _changes_settings(node: fx.Node, data: set[fx.Node]) -> bool:
    """Whether it is a call that has nothing to do with tensors. The others are added to `data`."""
    values = tree_leaves(find_example(node))
    if any(isinstance(v, (Tensor, *_SIZES)) for v in values) or data & {*node.all_input_nodes}:
        data.add(node)
    is_call = node.op in _RUNNING and node.target is not torch._C._log_api_usage_once
    return is_call and node not in data


def _follow_settings(graph: fx.Graph) -> dict[fx.Node, Settings]:
    """Those under which each node runs, up to the first that changes anything else."""
    found, data, results = {}, set[fx.Node](), dict[fx.Node, Any]()
    with contextlib.ExitStack() as stack:
        stack.enter_context((now := Settings.current()).applied())
        for node in graph.nodes:
            found[node] = now
            if not _changes_settings(node, data) or node.target is _AROUND_REQUIRES_GRAD:
                continue
            if node.target not in _SETTERS:
                break
            if node.target is _exit_autocast:
                results[node.args[0]].close()
            elif node.target is _enter_autocast:
                results[node] = stack.enter_context(contextlib.ExitStack())
                results[node].callback(_exit_autocast, _enter_autocast(*node.args))
            else:
                node.target(*node.args)
            now = Settings.current()
    return found


def _list_calls(node: fx.Node) -> list[Hashable]:
    """The calls of modules that it is part of, outermost first, and then its checkpoint."""
    source: Any = node.args[0] if node.target is operator.getitem else node
    is_checkpoint = getattr(source, "target", None) is tag_activation_checkpoint
    return [*node.meta.get("nn_module_stack", ()), *[source] * is_checkpoint]


def _cut(nodes: list[fx.Node], depth: int) -> Iterator[list[fx.Node]]:
    """The stretch of each call at that depth."""
    calls = [next(iter(_list_calls(node)[depth:]), None) for node in nodes]
    ends, start = {call: index + 1 for index, call in enumerate(calls)}, 0
    while start < len(nodes):
        end = start + 1 if calls[start] is None else ends[calls[start]]
        if calls[start] is not None:
            yield nodes[start:end]
        start = end


def _bound(nodes: list[fx.Node], settings: dict[fx.Node, Settings]) -> Layer | None:
    """None unless it is a plain function of tensors and sizes."""
    own, before = set(nodes), settings[nodes[0]]
    read = (each for node in nodes for each in node.all_input_nodes)
    inputs = [*dict.fromkeys(each for each in read if each not in own and not find_body(each))]
    outputs = [node for node in nodes if not own.issuperset(node.users)]
    if settings.get(nodes[-1].next) != before or not outputs:
        return None
    given = [find_example(node) for node in inputs]
    tensors = [*(x for x in given if not isinstance(x, torch.SymInt)), *map(find_example, outputs)]
    if len(tensors) == len(outputs) or not all(map(is_plain, tensors)):
        return None
    return Layer(nodes, inputs, outputs, before)


def is_plain(value: object) -> bool:
    return type(value) is FakeTensor and value.layout == torch.strided and not value.is_nested


def _describe(layer: Layer) -> Hashable:
    """Equal for like layers. None for one that is better traced where it is."""
    every, data = list(walk(layer.nodes)), set(layer.inputs)
    values = [v for node in (*layer.inputs, *every) for v in tree_leaves(find_example(node))]
    sizes = (n for v in values for n in (v.shape if isinstance(v, Tensor) else [v]))
    if (
        len(every) < _LEAST_NODES
        or any(node.op == "call_module" for node in every)
        or any(node.op == "get_attr" and not find_body(node) for node in every)
        or any(_changes_settings(node, data) and node.target not in _SETTERS for node in every)
        or any(isinstance(value, torch.SymFloat) for value in values)
        or any(isinstance(n, _SIZES) and free_unbacked_symbols(n) for n in sizes)
    ):
        return None
    given = tuple(describe_value(find_example(node)) for node in layer.inputs)
    leaving = tuple(map(layer.nodes.index, layer.outputs))
    return spell(layer.nodes, layer.inputs), given, leaving, layer.settings


def spell(nodes: Iterable[fx.Node], inputs: Sequence[fx.Node]) -> Hashable:
    """The nodes, with numbers for their names."""
    numbers, bodies = {node: number for number, node in enumerate((*inputs, *nodes))}, []

    def spell_value(value: Any) -> Any:
        if not isinstance(value, fx.Node):
            return value if isinstance(value, _SPELLED) else ("object", id(value))
        if body := find_body(value):
            policy = body.meta.get("_checkpoint_context_fn")
            bodies.append((spell(body.graph.nodes, ()), id(policy)))
            return ("body",)
        return "node", numbers[value]

    def spell_node(node: fx.Node) -> Hashable:
        target = None if node.op in ("placeholder", "get_attr") else node.target
        line = (node.meta.get("stack_trace") or "").rpartition('File "')[2]
        arguments = fx.node.map_aggregate((node.args, node.kwargs), spell_value)
        return node.op, target, repr(arguments), repr(node.meta.get("custom")), line

    return tuple(map(spell_node, nodes)), tuple(bodies)
