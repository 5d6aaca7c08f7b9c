"""Has AOTAutograd trace a repeated layer once, and copies the result to each place where it runs.

The layer is traced as a graph of its own. While the whole graph is traced, one operator stands for
its forward and one for its backward. Those nodes of the layer's joint graph then replace each.

A copy is right only for the inputs, settings and tangents that the layer was traced with. Each
place checks those, and is traced as usual if they differ.
"""

import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx
from torch._guards import TracingContext
from torch._ops import HigherOrderOperator
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from lowtide._errors import UnplannableError
from lowtide._torch import dynamo, repeats, withheld
from lowtide._torch.repeats import Layer, Settings, Stack, describe_value, find_example
from lowtide._torch.withheld import Withheld

if TYPE_CHECKING:
    from lowtide._torch.aot import Joint

Tracer = Callable[[fx.GraphModule, Sequence[Any]], "Joint"]

_STACKS = ("nn_module_stack", "fwd_nn_module_stack")
_NUMBERED = ("seq_nr", "ac_graph_id")  # They tell formulas, and checkpoints, from each other.
_SPACING = 2**32

_numbers = itertools.count(1)
_places: weakref.WeakValueDictionary[int, "_Place"] = weakref.WeakValueDictionary()

_library = torch.library.Library("lowtide", "FRAGMENT")
_library.define("layer(int place, Tensor[] tensors, SymInt[] sizes) -> Tensor[]")
_library.define("layer_backward(int place, Tensor[] tangents) -> Tensor[]")
_FORWARD, _BACKWARD = torch.ops.lowtide.layer.default, torch.ops.lowtide.layer_backward.default
fx.node.has_side_effect(_FORWARD)  # It may draw random numbers.


def _make_outputs(place: int, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    return [imitate(node.meta["val"]) for node in _places[place].stamp.outputs]


def _make_gradients(place: int, tangents: list[Tensor]) -> list[Tensor]:
    return [imitate(node.meta["val"]) for node in _places[place].gradients.values()]


torch.library.register_fake(_FORWARD, _make_outputs, lib=_library)
torch.library.register_fake(_BACKWARD, _make_gradients, lib=_library)


class UnforeseenError(Exception):
    """A layer has met other inputs, settings or tangents than its trace has. Trace again."""


class Stamps:
    """The repeated layers of one of Dynamo's graphs."""

    def __init__(self, module: fx.GraphModule, trace: Tracer) -> None:
        self._module, self._places = module, list[_Place]()
        placeholders = module.graph.find_nodes(op="placeholder")
        symbols = [node for node in placeholders if isinstance(find_example(node), torch.SymInt)]
        candidates = withheld.list_candidates(module.graph)
        for group in repeats.find_repeats(module) if TracingContext.try_get() else ():
            for layer in group:  # A tensor's size may be made of symbols that no operand names.
                tensors = [node for node in layer.inputs if torch.is_tensor(find_example(node))]
                layer.inputs = [*tensors, *(n for n in layer.inputs if n not in tensors), *symbols]
            if stamp := _Stamp.make(group[0], trace):
                self._places += [_Place(layer, stamp, candidates) for layer in group]

    def outline(self) -> tuple[fx.GraphModule, Withheld]:
        """The graph with one call for each of those layers, and the inputs that it lacks."""
        self._places = places = [place for place in self._places if place.is_foreseen]
        hidden = {node for place in places for node in place.hidden.values()}
        if not places:
            return self._module, Withheld(self._module.graph, ())
        graph, copies = fx.Graph(), dict[fx.Node, Any]()
        lasts = {place.layer.nodes[-1]: place for place in places}
        inner = {node for place in places for node in place.layer.nodes} | hidden
        for node in self._module.graph.nodes:
            if place := lasts.get(node):
                operands = (copies[place.layer.inputs[index]] for index in place.shown)
                call = graph.call_function(_call, (place.number, *operands))
                for index, output in enumerate(place.layer.outputs):
                    copies[output] = graph.call_function(operator.getitem, (call, index))
            elif node not in inner:
                copies[node] = dynamo.copy_node(node, graph, copies)
        return dynamo.with_graph(self._module, graph), Withheld(self._module.graph, hidden)

    def check(self) -> None:
        """Once the graph of `outline()` has been traced."""
        if not all(place.is_foreseen for place in self._places):
            raise UnforeseenError

    def inline(self, joint: "Joint", lacking: Withheld) -> None:
        """Put the layers, and the inputs that it lacks, into its joint graph."""
        if not self._places:
            return
        graph, added = joint.module.graph, lacking.add_inputs(joint)
        gradients: dict[fx.Node, fx.Node] = {}
        copies = {place: place.take_hidden(added) for place in self._places}
        effects = {node for node in graph.nodes if not node.users}  # AOTAutograd has kept them.
        for call in [node for node in graph.nodes if node.target in (_FORWARD, _BACKWARD)]:
            place = _places[call.args[0]]
            place.replace(call, copies[place])
            if call.target is _BACKWARD:
                made = ((node, place.stamp.gradients.get(i)) for i, node in place.hidden.items())
                gradients |= {node: copies[place][each] for node, each in made if each}
        lacking.add_gradients(joint, gradients)
        graph.eliminate_dead_code(lambda node: node in effects or node.is_impure())


class _Stamp:
    """The joint graph of a layer."""

    def __init__(self, layer: Layer, given: Sequence[Any], joint: "Joint") -> None:
        self.layer, self.module, graph = layer, joint.module, joint.module.graph
        self.given, self.differentiable = list(map(describe_value, given)), joint.differentiable
        placeholders = graph.find_nodes(op="placeholder")
        self.inputs, self.tangents = placeholders[: len(given)], placeholders[len(given) :]
        results = tree_leaves(graph.output_node().args[0])
        self.outputs, gradients = results[: joint.num_outputs], results[joint.num_outputs :]
        self.gradients = {i: node for i, node in enumerate(gradients) if node is not None}
        made = [node for node in graph.nodes if node.op in ("call_function", "get_attr")]
        early = joint.find_forward()
        self.forward = [node for node in made if node in early]
        self.backward = [node for node in made if node not in early]

    @classmethod
    def make(cls, layer: Layer, trace: Tracer) -> "_Stamp | None":
        """None for a layer that does more than make new tensors."""
        with TracingContext.get().fake_mode:  # type: ignore[union-attr]
            given = [imitate_input(find_example(node)) for node in layer.inputs]
        try:
            with layer.settings.applied():
                joint = trace(_extract(layer), given)
        except (RuntimeError, UnplannableError) as error:
            if dynamo.is_restart(error):
                raise
            return None  # The whole graph may not need what has failed.
        if not joint.eager or joint.eager.changed or joint.num_outputs != len(layer.outputs):
            return None
        stamp = cls(layer, given, joint)
        return stamp if not joint.updated and stamp._only_makes_tensors() else None

    def _only_makes_tensors(self) -> bool:
        def list_storages(nodes: list[fx.Node]) -> list[StorageWeakRef]:
            tensors = filter(torch.is_tensor, (node.meta["val"] for node in nodes))
            return [StorageWeakRef(tensor.untyped_storage()) for tensor in tensors]

        nodes, made = self.forward + self.backward, list_storages(self.outputs)
        return (
            len(set(made) - set(list_storages(self.inputs))) == len(made)
            and not any(isinstance(node.target, HigherOrderOperator) for node in nodes)
            and not any(node.meta.get("unbacked_bindings") for node in nodes)
        )


class _Place:
    """One run of a layer."""

    def __init__(self, layer: Layer, stamp: _Stamp, candidates: set[fx.Node]) -> None:
        """Those of the `candidates` that only it reads are `hidden` from AOTAutograd."""
        self.layer, self.stamp, self.number, self.is_foreseen = layer, stamp, next(_numbers), True
        _places[self.number], own = self, set(layer.nodes)
        inputs = enumerate(layer.inputs)
        self.hidden = {i: n for i, n in inputs if n in candidates and own.issuperset(n.users)}
        # One that is trained stays in sight, so that autograd must come to the layer's backward.
        self.hidden.pop(next((i for i in self.hidden if i in stamp.gradients), -1), None)
        self.shown = [index for index in range(len(layer.inputs)) if index not in self.hidden]
        self.gradients = {i: node for i, node in stamp.gradients.items() if i not in self.hidden}

    def run(self, args: Sequence[Any]) -> Sequence[Tensor]:
        expected = [self.stamp.given[index] for index in self.shown]
        self.is_foreseen &= [*map(describe_value, args)] == expected
        self.is_foreseen &= Settings.current() == self.layer.settings
        return _Function.apply(self, *args)  # type: ignore[no-any-return]

    def take_hidden(self, added: dict[fx.Node, fx.Node]) -> dict[fx.Node, Any]:
        """The input of the whole graph for each of the stamp's that is hidden."""
        copies = {self.stamp.inputs[index]: added[node] for index, node in self.hidden.items()}
        for like, node in copies.items():
            node.meta["val"] = like.meta["val"]
        return copies

    def replace(self, call: fx.Node, copies: dict[fx.Node, Any]) -> None:
        """`copies` has the node of the whole graph for each of the stamp's."""
        stamp, graph, is_forward = self.stamp, call.graph, call.target is _FORWARD
        operands = tree_leaves(call.args[1:])
        taken = map(stamp.inputs.__getitem__, self.shown) if is_forward else stamp.tangents
        copies.update(zip(taken, operands, strict=True))
        with graph.inserting_before(call):
            for node in stamp.forward if is_forward else stamp.backward:
                if node.op == "get_attr":
                    name = f"layer_{self.number}_{node.name}"
                    setattr(graph.owning_module, name, getattr(stamp.module, str(node.target)))
                    copies[node] = graph.create_node("get_attr", name)
                else:
                    copies[node] = graph.node_copy(node, copies.__getitem__)
                copies[node].meta = self._adapt(node.meta)
                copies[node].meta["partitioner_tag"] = "is_forward" if is_forward else "is_backward"
        results = stamp.outputs if is_forward else list(self.gradients.values())
        for item in list(call.users):
            item.replace_all_uses_with(copies[results[item.args[1]]])  # type: ignore[index]
            graph.erase_node(item)
        graph.erase_node(call)

    @functools.cached_property
    def _move_stack(self) -> Callable[[Stack], Stack]:
        """Gives each module of the layer that was traced its path here."""
        stacks = (
            [node.meta.get("nn_module_stack", {}).values() for node in repeats.walk(layer.nodes)]
            for layer in (self.stamp.layer, self.layer)
        )
        pairs = (pair for both in zip(*stacks, strict=True) for pair in zip(*both, strict=False))
        paths = {theirs[0]: own[0] for theirs, own in pairs}
        return repeats.once_for_each_stack(
            lambda stack: {key: (paths.get(p, p), kind) for key, (p, kind) in stack.items()}
        )

    def _adapt(self, meta: dict[str, Any]) -> dict[str, Any]:
        own = dict(meta)
        for name in filter(meta.get, _STACKS):
            own[name] = self._move_stack(meta[name])
        for name in _NUMBERED:
            if meta.get(name) is not None:
                own[name] += self.number * _SPACING
        return own


def _call(place: int, *args: Any) -> Sequence[Tensor]:
    return _places[place].run(args)


class _Function(torch.autograd.Function):
    """It saves nothing, since its backward will read the nodes of its forward."""

    @staticmethod
    def forward(ctx: Any, place: _Place, *args: Any) -> tuple[Tensor, ...]:
        tensors = list(filter(torch.is_tensor, args))
        outputs = _FORWARD(place.number, tensors, args[len(tensors) :])
        ctx.place = place
        ctx.set_materialize_grads(False)
        plain = (x for i, x in enumerate(outputs) if i not in place.stamp.differentiable)
        ctx.mark_non_differentiable(*plain)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        place, stamp = ctx.place, ctx.place.stamp
        tangents = [given[index] for index in stamp.differentiable]
        expected = (node.meta["val"] for node in stamp.tangents)
        place.is_foreseen &= all(map(_is_laid_out_as, tangents, expected))
        present = [tangent for tangent in tangents if tangent is not None]
        made = _BACKWARD(place.number, present) if present else ()
        gradients = dict(zip(place.gradients, made, strict=False))
        return None, *map(gradients.get, place.shown)


def _is_laid_out_as(tensor: Tensor | None, expected: Tensor) -> bool:
    def describe(each: Tensor) -> list[Any]:
        sizes = list(map(describe_value, each.shape))
        steps = (step for size, step in zip(sizes, each.stride(), strict=True) if size != 1)
        numbers = map(describe_value, (*steps, each.storage_offset()))
        return [sizes, *numbers, each.dtype, each.is_conj(), each.is_neg()]

    return tensor is not None and describe(tensor) == describe(expected)


def _extract(layer: Layer) -> fx.GraphModule:
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for index, node in enumerate(layer.inputs):
        copies.setdefault(node, graph.placeholder(f"input_{index}"))
    for node in layer.nodes:
        copies.update((b, graph.node_copy(b)) for b in node.all_input_nodes if b not in copies)
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(map(copies.__getitem__, layer.outputs)))
    return fx.GraphModule(layer.nodes[0].graph.owning_module, graph)  # type: ignore[arg-type]


def imitate(like: Tensor) -> Tensor:
    """A new fake tensor with the same layout."""
    made = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)
    if describe_value(offset := like.storage_offset()) != 0:
        elements = offset + made.untyped_storage().nbytes() // like.element_size()
        made = made.new_empty(elements).as_strided(like.shape, like.stride(), offset).detach()
    return made


def imitate_input(like: Any) -> Any:
    return imitate(like).requires_grad_(like.requires_grad) if torch.is_tensor(like) else like
