"""Adds a recorded call to Dynamo's trace once more, for another layer."""

import functools
import itertools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo import variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.variables.base import ValueMutationNew
from torch._dynamo.variables.builder import VariableBuilder, wrap_fx_proxy
from torch._dynamo.variables.nn_module import record_nn_module_stack
from torch._guards import Guard, Source
from torch.fx._lazy_graph_module import _LazyGraphModule

from lowtide._torch import aside, repeats, single_call
from lowtide._torch.copies.operands import Group, Own, Same, Slot, require
from lowtide._torch.copies.recorder import Call, Gap, Record
from lowtide._torch.copies.twins import Twins
from lowtide._torch.copies.watch import LAYER, Mover, find_root, is_within
from lowtide._torch.repeats import Stack
from lowtide._torch.stamps import imitate

_numbers = itertools.count()


class Template:
    """`witness` is an earlier call of a like layer that has left an equal record."""

    def __init__(self, call: Call, record: Record, witness: Record | None) -> None:
        self.record, self._witness = record, witness and witness.root
        self.path, self._module, self._watch = find_path(call), call.layer.value, call.watch

    @functools.cached_property
    def _guards(self) -> list[Guard]:
        """Those on the layer, but for what only its gaps have read."""
        root, watch = self.record.root, self._watch
        unread = set(map(Mover(LAYER, root), self.record.passed)) - watch.reads
        named = (guard for guard in watch.output.guards if root.name in guard.name)
        own = (guard for guard in named if is_within(guard.originating_source, root))
        return [guard for guard in own if guard.originating_source not in unread]

    @functools.cached_property
    def _read(self) -> dict[Source, Any]:
        root, watch = self.record.root, self._watch
        read = (way for way in watch.reads if root.name in way.name and is_within(way, root))
        sources = (*(guard.originating_source for guard in self._guards), *read)
        return {source: watch.find_value(source) for source in sources}

    @functools.cached_property
    def _weights(self) -> dict[fx.Node, Source]:
        within = Mover(LAYER, self.record.root)
        return {node: within(way) for node, way in self.record.weights.items()}

    @functools.cached_property
    def _others(self) -> dict[Source, Any]:
        """What it has had within reach, outside itself."""
        reached = aside.list_reached(self._watch.output, [*dict.fromkeys(self.record.touched)])
        named = {find_root(each): each for each in reached if each.source is not None}
        return {way: each for way, each in named.items() if not is_within(way, self.record.root)}

    def is_proven_for(self, call: Call) -> bool:
        """Two calls of one layer do not show what is that layer's own."""
        is_alone = self._witness == self.record.root
        return self._witness is not None and (not is_alone or call.root == self.record.root)

    def suits(self, call: Call) -> bool:
        """Whether the layer is built as this one is, and agrees with it in all that was read."""
        watch, roots = self._watch, (self.record.root, call.root)
        twins, move = Twins(), watch.find_mover(*roots)
        try:
            if not twins.agree(self._module, call.layer.value):
                return False
            values = {way: (own, watch.find_value(move(way))) for way, own in self._read.items()}
        except Exception:  # It holds what cannot be compared, or lacks what was read.
            return False
        checks = ((g.inner_create_fn(), values[g.originating_source]) for g in self._guards)
        return (
            all(itertools.starmap(twins.agree, values.values()))
            and all(a is b for check, (a, b) in checks if check is GuardBuilder.ID_MATCH)
            and all(all(map(watch.is_private, pair, roots)) for pair in twins.list_own())
            # It may have asked whether it is that other layer, or has one of its weights.
            and not any(is_within(w, call.root) or is_within(call.root, w) for w in self._others)
        )

    def read_layer(self, call: Call) -> dict[fx.Node, fx.Node]:
        """Guard on a layer that it suits, and return the graph's input for each of its tensors."""
        watch, output = self._watch, call.tx.output
        move, inputs = watch.find_mover(self.record.root, call.root), {}
        is_single = single_call.is_traced(output)
        held = {way: node for node, way in self._weights.items()} if is_single else {}
        for source, value in self._read.items():
            if isinstance(value, Tensor):
                weight = watch.find_value(move(source))
                if source in held:
                    watch.note_route(move(source), weight)
                    inputs[source] = single_call.hold(held[source], move(source), weight)
                else:
                    inputs[source] = VariableBuilder(call.tx, move(source))(weight).as_proxy().node
            if source in output.guard_on_key_order:
                output.guard_on_key_order.add(move(source))
        watch.reads.update(map(move, self._read))
        watch.touched += self._others.values()
        for guard in self._guards:
            if _is_copied(guard, is_single):
                source = move(guard.originating_source)
                own = source.make_guard(move.move_check(guard.create_fn))
                own.user_stack = guard.user_stack
                install_guard(own)
        found = {node: inputs.get(way) for node, way in self._weights.items()}
        require(all(own and _describe(own) == _describe(node) for node, own in found.items()))
        return found  # type: ignore[return-value]


class Copy:
    """`inputs` are from `Template.read_layer`. After an error, the trace must start again."""

    def __init__(self, template: Template, call: Call, inputs: dict[fx.Node, fx.Node]) -> None:
        self._record, self._call, self._tx = template.record, call, call.tx
        self._paths, self._number = (template.path, find_path(call)), next(_numbers)
        self._nodes, self._stack = dict(inputs), dict(call.tx.nn_module_stack)
        self._move_stack = repeats.once_for_each_stack(self._make_stack)

    def make(self) -> Any:
        """Returns what the layer does."""
        output = self._tx.output
        self._learn_slots()
        for step in self._record.steps:
            if isinstance(step, Gap):
                self._fill(step)
            elif body := repeats.find_body(step):
                name = str(step.target).rpartition("_")[0]
                target = output.install_subgraph(name, self._copy_body(body))
                self._add(step, target)
            else:
                self._add(step, step.target)
        self._call.check_end()
        return self._build(self._record.result)

    def _learn_slots(self) -> None:
        self._nodes.update(zip(self._record.slots, self._call.operands.slots, strict=False))

    def _add(self, node: fx.Node, target: Any) -> None:
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda n: self._nodes.get(n, n))
        self._nodes[node] = made = self._tx.output.create_node(node.op, target, args, kwargs)
        made.meta = self._adapt(node.meta) | made.meta

    def _copy_body(self, body: fx.GraphModule) -> fx.GraphModule:
        graph = fx.Graph()
        graph.output(graph.graph_copy(body.graph, {}))
        copied = _LazyGraphModule(body, graph)
        copied.meta = dict(body.meta)
        for node in graph.nodes:
            node.meta = self._adapt(node.meta)
            if inner := repeats.find_body(node):
                setattr(copied, str(node.target), self._copy_body(inner))
        return copied

    def _adapt(self, meta: dict[str, Any]) -> dict[str, Any]:
        stack = meta.get("nn_module_stack")
        return meta | ({"nn_module_stack": self._move_stack(stack)} if stack else {})

    def _make_stack(self, stack: Stack) -> Stack:
        old, new = self._paths
        inner = itertools.islice(stack.items(), self._record.depth, None)
        return self._stack | {
            f"{key}@copy{self._number}": (new + path[len(old) :] if is_own else path, kind)
            for key, (path, kind) in inner
            for is_own in [f"{path}.".startswith((f"{old}.", f"{old}["))]
        }

    def _fill(self, gap: Gap) -> None:
        tx, given = self._tx, list(map(self._build, gap.operands))
        call, count = self._call, len(given) - len(gap.names)
        before = call.watch.count_looks(gap.fenced)
        tx.nn_module_stack.update(stack := self._move_stack(gap.stack))
        try:
            named = dict(zip(gap.names, given[count:], strict=True))
            result = gap.method.call_function(tx, given[:count], named)
        finally:
            for key in stack.keys() - self._stack.keys():
                del tx.nn_module_stack[key]
        require(call.watch.count_looks(gap.fenced) == before)
        require(call.operands.describe(result) == gap.result)
        self._learn_slots()

    def _build(self, described: Hashable) -> Any:
        if isinstance(described, Same):
            return described.variable
        if isinstance(described, Group):
            return self._build_group(described)
        if isinstance(described, Own):
            source = Mover(LAYER, self._call.root)(described.source)
            return variables.LazyVariableTracker.create(self._call.watch.find_value(source), source)
        assert isinstance(described, Slot)
        operands, node = self._call.operands, self._nodes[self._record.slots[described.number]]
        if node not in operands.slots:
            with self._tx.fake_mode, torch.enable_grad():
                value = _Blank.apply(self._record.blanks[described.number])
            del node.meta["example_value"]
            proxy = fx.Proxy(node, self._tx.output.current_tracer)
            require(operands.describe(wrap_fx_proxy(self._tx, proxy, value)) == described)
        return operands.slots[node]

    def _build_group(self, group: Group) -> Any:
        operands = self._call.operands
        if group.number is not None and group.number < len(operands.groups):
            return list(operands.groups)[group.number]
        items: Any = list(map(self._build, group.items))
        if group.kind is variables.ConstDictVariable:
            items = dict(zip(items[::2], items[1::2], strict=True))
        made = group.kind(items, mutation_type=ValueMutationNew())
        operands.describe(made)
        return made


class _Blank(torch.autograd.Function):
    """A new fake tensor like the given one, and no leaf. Nothing can be differentiated by it."""

    @staticmethod
    def forward(ctx: Any, like: Tensor) -> Tensor:
        return imitate(like)


def find_path(call: Call) -> str:
    """The name that Dynamo gives the layer."""
    source = call.layer.get_nn_module_stack_source()
    with record_nn_module_stack("", source, call.tx, call.layer.value):
        return str([*call.tx.nn_module_stack.values()][-1][0])


def _is_copied(guard: Guard, is_single: bool) -> bool:
    """A tensor gets its own guard. A trace for a single call has use only for those of `suits`."""
    check = guard.inner_create_fn()
    return check is GuardBuilder.ID_MATCH if is_single else check is not GuardBuilder.TENSOR_MATCH


def _describe(node: fx.Node) -> object:
    value = repeats.find_example(node)
    return type(value), repeats.describe_value(value)
