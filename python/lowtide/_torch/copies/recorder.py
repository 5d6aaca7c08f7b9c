"""Notes what one call of a layer adds to Dynamo's trace."""

import contextlib
import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx
from torch._guards import Source

from lowtide._torch import repeats, single_call
from lowtide._torch.copies.operands import Operands, UnlikeError, read_version, require
from lowtide._torch.copies.watch import LAYER, Mover, Watch, find_root, is_within
from lowtide._torch.stamps import imitate_input


class Call:
    """A call of a layer. Two that may leave the same nodes have equal keys."""

    def __init__(self, watch: Watch, tx: Any, layer: Any, arguments: list[Any]) -> None:
        self.watch, self.tx, self.layer, self.root = watch, tx, layer, find_root(layer)
        self.operands, self.stored = Operands(watch, self.root), watch.find_stored()
        given, self._state = tuple(map(self.operands.describe, arguments)), watch.describe_state(tx)
        self.key = type(layer.value), given, (*self.stored.items(),), self._state, watch.locate(tx)

    def check(self, tx: Any) -> None:
        """That the settings, and all that it has been given or has handed out, are as they were."""
        require(self.watch.describe_state(tx) == self._state and self.operands.is_intact())

    def check_end(self) -> None:
        self.check(self.tx)
        require(self.watch.find_stored() == self.stored)


@dataclass(frozen=True)
class Gap:
    """A call of a method of an argument, such as a cache's `update`. Each copy makes it anew."""

    function: Any
    operands: tuple[Hashable, ...]
    names: tuple[str, ...]  # Of the last operands.
    result: Hashable
    method: Any = field(compare=False)
    stack: repeats.Stack = field(compare=False)
    # What the layer has changed for the time being. A copy does not, so the gap may not look at it.
    fenced: list[Any] = field(compare=False)


@dataclass
class Record:
    """All that a call has done. Those of two layers are equal if they did the same."""

    form: object
    root: Source = field(compare=False)
    depth: int = field(compare=False)  # How many modules were running around it.
    steps: list[fx.Node | Gap] = field(compare=False)
    slots: list[fx.Node] = field(compare=False)
    blanks: dict[int, Tensor] = field(compare=False)  # Of the slots that it made and handed out.
    weights: dict[fx.Node, Source] = field(compare=False)  # The layer's own inputs of the graph.
    passed: set[Source] = field(compare=False)  # What it has handed to gaps unread.
    touched: list[Any] = field(compare=False)
    result: Hashable = field(compare=False)


class Recorder:
    """Follows a call while Dynamo traces it."""

    def __init__(self, call: Call) -> None:
        self._call, self._watch, self._graph = call, call.watch, call.tx.output.graph
        self._depth, self._tables = len(call.tx.nn_module_stack), call.watch.measure_tables()
        self._last, self._objects = _find_last(self._graph), set(call.operands.objects)
        self._looks = self._watch.count_looks(self._objects)
        self._start = len(self._watch.touched)
        self._open_gaps = 0  # One that cannot be recorded stays open.
        self._steps: list[fx.Node | Gap] = []
        self._blanks: dict[int, Tensor] = {}

    def owns(self, variable: Any) -> bool:
        """Whether it is an argument whose methods are gaps."""
        return not self._open_gaps and variable in self._objects

    def follow_gap(
        self, tx: Any, method: Any, args: Any, kwargs: Any, run: Callable[[], Any]
    ) -> Any:
        call, watch = self._call, self._watch
        self._open_gaps += 1
        try:
            self._catch_up()
            call.check(tx)
            operands = tuple(map(self._hand_out, (*args, *kwargs.values())))
        except UnlikeError:
            return run()
        fenced = [each for each, now in watch.find_stored().items() if call.stored.get(each) != now]
        before = watch.count_looks(fenced)
        result = run()
        with contextlib.suppress(UnlikeError):
            require(watch.count_looks(fenced) == before)
            made, stack = call.operands.describe(result), dict(tx.nn_module_stack)
            require(call.operands.objects == self._objects)
            self._steps.append(Gap(method.fn, operands, (*kwargs,), made, method, stack, fenced))
            self._last, self._looks = _find_last(self._graph), watch.count_looks(self._objects)
            self._open_gaps -= 1
        return result

    def finish(self, returned: Any) -> Record:
        call, root = self._call, self._call.root
        self._catch_up()
        call.check_end()
        result, slots = self._hand_out(returned), list(call.operands.slots)
        nodes = [step for step in self._steps if isinstance(step, fx.Node)]
        require(not self._open_gaps and all(map(_can_copy, repeats.walk(nodes))))
        known = {*nodes, *slots}
        read = (each for node in nodes for each in node.all_input_nodes)
        free = [*dict.fromkeys(each for each in read if each not in known)]
        require(not any(map(read_version, free)))
        sources = {node: way for node in free if (way := single_call.find_source(node))}
        move = Mover(root, LAYER)
        weights = {node: move(way) for node, way in sources.items() if is_within(way, root)}
        require(all(repeats.is_plain(repeats.find_example(node)) for node in weights))
        gaps = [(i, step) for i, step in enumerate(self._steps) if isinstance(step, Gap)]
        places = [nodes.index(slots[number]) for number in self._blanks]
        spelled = repeats.spell(nodes, [*(n for n in slots if n not in nodes), *free])
        form = spelled, [weights.get(node, node) for node in free], gaps, places, result
        touched = [*call.operands.named, *self._watch.touched[self._start :]]
        made = self._steps, slots, self._blanks, weights, call.operands.unread, touched, result
        return Record(form, root, self._depth, *made)

    def has_made_only_nodes(self) -> bool:
        return self._watch.measure_tables() == self._tables

    def _catch_up(self) -> None:
        """With the layer's own work since the last gap."""
        require(self._watch.count_looks(self._objects) == self._looks)
        newest = itertools.takewhile(lambda n: n is not self._last, reversed(self._graph.nodes))
        self._steps += reversed([node for node in newest if not single_call.is_input(node)])
        self._last = _find_last(self._graph)

    def _hand_out(self, variable: Any) -> Hashable:
        """A copy will have to make the like of it."""
        operands = self._call.operands
        count = len(operands.slots)
        described = operands.describe(variable)
        for number, node in itertools.islice(enumerate(operands.slots), count, None):
            value = repeats.find_example(node)
            require(node in self._steps and operands.is_alone(node))
            require(value.requires_grad != value.is_leaf and not value.is_conj() | value.is_neg())
            with value.fake_mode:
                self._blanks[number] = imitate_input(value)
        return described


def _find_last(graph: fx.Graph) -> fx.Node | None:
    return next(iter(reversed(graph.nodes)), None)


def _can_copy(node: fx.Node) -> bool:
    """Each copy would need symbols or constants of its own for the others."""
    if node.op == "get_attr":
        return repeats.find_body(node) is not None
    return node.op != "call_module" and not node.meta.get("unbacked_bindings")
