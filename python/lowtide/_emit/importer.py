"""Writes a `Graph` as a graph file."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from lowtide import _graph_file
from lowtide._emit import mlir
from lowtide._emit.builder import Builder
from lowtide._emit.calls import Calls
from lowtide._emit.eager import EagerStep
from lowtide._emit.layer_writer import LayerWriter
from lowtide._emit.layers import Layers, Run
from lowtide._emit.lowerings import has_lowering, lower
from lowtide._errors import UnplannableError
from lowtide._graph_file import Origin
from lowtide._ir.graph import Graph, Node, Tensor
from lowtide._ir.sizes import Bounds, as_traced
from lowtide._ops import collectives, convolution, operators
from lowtide._ops.workspaces import Workspaces
from lowtide._options import Options
from lowtide._rewrite import convolutions
from lowtide._rewrite.pipeline import Rewritten
from lowtide._toolchain import calibration
from lowtide._toolchain.targets import Target
from lowtide._torch import tree_map

_TABLE_BYTES, _TABLE_GROWTH = 2**16, 64


def is_generated(node: Node, options: Options) -> bool:
    """Whether Lowtide will try to generate code for `node`, rather than call the library."""
    draws_as_eager = options.rng == "eager" and operators.effect(node) == "random"
    on_host = [t for t in (*node.inputs, *node.outputs) if t.storage.on_host]
    can_upload = all(tensor.rank == 0 and tensor not in node.outputs for tensor in on_host)
    return has_lowering(node.op) and not draws_as_eager and can_upload


def find_generated(graph: Graph, options: Options) -> set[Node]:
    nodes = graph.forward + graph.backward
    return {node for node in nodes if node.parts or is_generated(node, options)}


def write_graph(
    rewritten: Rewritten,
    eager: EagerStep,
    bounds: Bounds,
    values: Sequence[int] | None,
    options: Options,
    target: Target,
    library_bytes: int,
) -> str:
    """`values` are the symbols of the call that is waiting."""
    graph = rewritten.as_eager
    nodes = graph.forward + graph.backward
    device = f'device = "{target.gpu.name}", ' if target.gpu else ""
    if not target.gpu and (rates := calibration.host_rates()):
        device = f"rates = {rates.attribute()}, "
    # A graph file does not tell the CPU's tensors from the GPU's, and only the latter may move.
    has_others = any(t.storage.on_host and t.rank for node in nodes for t in node.outputs)
    if options.host_budget and target.gpu and not has_others:
        device += f"host_budget = {options.host_budget}, "
    # A rerun in another specialization must see the same masks, and only dropout may differ.
    draws = [n for n in nodes if operators.effect(n) == "random" and not is_generated(n, options)]
    if options.rng == "counter" and not graph.has_variants and draws:
        device += "free_draws, " if all(node.argument("dropout_p") for node in draws) else ""
    if bounds.products:
        factors = (" * ".join(f"s{symbol}" for symbol in each) for each in bounds.products)
        products = ", ".join(f"#tide.size<{each}>" for each in factors)
        limits = ", ".join(map(str, bounds.products.values()))
        device += f"products = [{products}], product_bounds = array<i64: {limits}>, "
    head = (
        f"tide.graph version {_graph_file.VERSION}{f' bounds {list(bounds)}' if bounds else ''} "
        f"attributes {{{device}library_bytes = {library_bytes}, "
        f"eager_peak = #tide.size<{eager.peak}>, "
        f"eager_profile = array<i64: {', '.join(map(str, eager.profile))}>, "
        f"eager_launches = {eager.launches}, "
        f"eager_bytes = #tide.size<{eager.traffic}>, "
        f"eager_randoms = #tide.size<{eager.randoms}>}} {{"
    )
    workspaces = Workspaces(target, set(graph.inputs.values()), bounds, values)
    return _Importer(rewritten, options, target, Calls(target, workspaces)).write(head)


class _Importer:
    """Writes a graph, node by node."""

    def __init__(
        self, rewritten: Rewritten, options: Options, target: Target, calls: Calls
    ) -> None:
        self.graph = graph = rewritten.graph
        self.skip, self.options, self.calls = rewritten.skip, options, calls
        self.uploads = target.name != "host"
        self.builder = Builder(target.device.type)
        read = [tensor for node in (*graph.forward, *graph.backward) for tensor in node.inputs]
        self.needed = {tensor.storage for tensor in read} | graph.escaping
        self.needed |= {n.outputs[0] for n in (*graph.forward, *graph.backward) if n.defines}
        labels = [self.skip.labels.tensor.storage] if self.skip else []
        self.layers = Layers(graph, [*graph.escaping, *labels])
        self.layer_writer = LayerWriter(self.builder, self.write_body)

    def write(self, head: str) -> str:
        self.write_forward()
        self.write_backward()
        aliases = self.builder.locations.items()
        locations = [f"{alias} = {_graph_file.location(origin)}" for origin, alias in aliases]
        return "\n".join([head, *self.builder.lines, "}", *locations, ""])

    def write_body(self, builder: Builder, nodes: list[Node]) -> None:
        outer, self.builder = self.builder, builder
        self.write_nodes(nodes)
        self.builder = outer

    def write_nodes(self, nodes: Sequence[Node | Run]) -> None:
        sent: dict[Tensor, list[Tensor]] = {}  # What each collective reads, by its results.
        for node in nodes:
            if isinstance(node, Run):
                self.layer_writer.write(node)
                continue
            self.builder.origin = node.origin
            for storage in (t.storage for t in node.inputs if t.storage in self.graph.absent):
                if storage not in self.builder.names:
                    self.builder.define_absent(storage, node.on_gpu)
            if collectives.is_functional(node.op):
                self.builder.call(
                    node, sent.get(node.inputs[0], ()) if collectives.is_wait(node) else ()
                )
                sent.update(dict.fromkeys(node.outputs, node.inputs))
            else:
                for part in self.split(node):
                    self.write_node(part)
        self.builder.origin = Origin()

    def split(self, node: Node) -> list[Node]:
        """A convolution gives way to its parts, if the library does each of those right."""
        if not convolution.is_convolution(node) or node.touches_host:
            return [node]
        parts = convolutions.split(self.without_unused_results(node))
        calls = filter(convolution.is_convolution, parts)
        return parts if all(map(self.calls.find_channels_last, calls)) else [node]

    def write_node(self, node: Node) -> None:
        if is_generated(node, self.options) and lower(self.builder, self.on_device(node)):
            return
        call = self.calls.describe(self.without_unused_results(node))
        is_relaid = "preferred" in dict(call.forms)
        self.builder.call(call, faulty=() if is_relaid else self.calls.forms.find_faulty(call))
        for view in (result for result in call.outputs if result.base is not None):
            self.builder.define_view(view.storage, view)  # The call has made the view itself.

    def on_device(self, node: Node) -> Node:
        """A GPU's kernel cannot read the CPU scalars that PyTorch lets an operator take."""
        if not self.uploads or not node.touches_host:
            return node
        uploaded = {t: self.builder.upload(t) for t in node.inputs if t.storage.on_host}
        return replace(node, args=tree_map(lambda value: uploaded.get(value, value), node.args))

    def without_unused_results(self, node: Node) -> Node:
        """Fake tensors are least faithful for the auxiliary results that nothing reads."""
        results = [r if r and r.storage in self.needed else None for r in node.results]
        return (
            replace(node, results=results)
            if any(results) and not operators.describe(node).out
            else node
        )

    def write_parameters(
        self, op: str, tensors: dict[int, Tensor], flags: dict[Tensor, str]
    ) -> None:
        for index, tensor in sorted(tensors.items()):
            flag = flags.get(tensor, "")
            text = f"tide.{op} {index} {flag}{mlir.layout(tensor)} : {mlir.tensor_type(tensor)}"
            self.builder.emit(text, [tensor])

    def find_tables(self) -> list[Tensor]:
        """The tiny transient inputs that library calls make far more from, such as a codebook.

        Nothing is recomputed from a transient input, so those calls read a copy instead.
        """
        graph = self.graph
        unwritten = graph.transient - {target for target, _ in graph.writes}
        found = [
            table
            for node in graph.forward
            if operators.effect(node) == "pure" and not is_generated(node, self.options)
            for table in (tensor.storage for tensor in node.inputs)
            if table in unwritten and table.order is not None and not table.on_host
            if isinstance(table.nbytes, int) and 0 < table.nbytes <= _TABLE_BYTES
            if as_traced(node.outputs[0].nbytes) >= _TABLE_GROWTH * table.nbytes
        ]
        return list(dict.fromkeys(found))

    def find_looked_up(self) -> set[Tensor]:
        """The pinned tables of embeddings. Marked as transient, they are read where they lie."""
        graph, lookup = self.graph, torch.ops.aten.embedding.default
        others = (*(node for node in graph.forward if node.op is not lookup), *graph.backward)
        read_whole = {tensor.storage for node in others for tensor in node.inputs}
        return {graph.inputs[index] for index in graph.pinned} - read_whole

    def write_forward(self) -> None:
        graph, builder = self.graph, self.builder
        flags = dict.fromkeys(graph.transient | self.find_looked_up(), "transient ")
        for tensor in map(graph.inputs.__getitem__, graph.pinned):
            flags[tensor] = f"{flags.get(tensor, '')}host "
        self.write_parameters("input", graph.inputs, flags)
        for table in self.find_tables():
            builder.names[table] = builder.names[builder.copy(table, table)]
        self.write_nodes(self.layers.divide(graph.forward))
        if self.skip and (labels := self.skip.labels).tensor.storage in builder.names:
            promise = f"{builder.name(labels.tensor)} equal {labels.ignored} but <{self.skip.kept}>"
            builder.emit(f"tide.ignored_rows {promise} : {mlir.tensor_type(labels.tensor)}")

        # All that is read from an input is read before any input changes.
        targets = [target for target, _ in graph.writes]
        read_later = {tensor.storage for node in graph.backward for tensor in node.inputs}
        changing = read_later & {*targets, *graph.transient}
        old = {t: builder.copy(t, t) for t in graph.inputs.values() if t in changing}
        values = [
            builder.copy(value, target)
            if value.storage in targets
            or (value.dtype, value.sizes) != (target.dtype, target.sizes)
            else value
            for target, value in graph.writes
        ]
        for target, value in zip(targets, values, strict=True):
            builder.emit(f"tide.write {builder.name(value)} to {builder.typed([target])}")
        kept = f"{{kept = array<i64: {str(sorted(graph.kept))[1:-1]}>}} " if graph.kept else ""
        builder.emit(
            f"tide.end_forward {kept}{builder.typed(graph.outputs) if graph.outputs else ''}"
        )
        for target, copy in old.items():
            if target.order is None:
                raise UnplannableError("backward reads a strided input that forward changes")
            builder.names[target] = builder.names[copy]

    def write_backward(self) -> None:
        graph, builder = self.graph, self.builder
        builder.is_in_forward = False
        relaid = {tangent: "relaid " for tangent in graph.tangents.values() if tangent.rank > 0}
        self.write_parameters("tangent", graph.tangents, relaid)
        self.write_nodes(self.layers.divide(graph.backward))

        # Autograd adopts a gradient as `.grad`, so it may share its storage with nothing.
        free = {result for node in graph.backward for result in node.outputs}
        gradients = {}
        for index, gradient in graph.gradients.items():
            is_whole = gradient.order is not None and gradient.nbytes == gradient.storage.nbytes
            if gradient.storage in free and is_whole:
                free.remove(gradient.storage)
                gradients[index] = gradient
            else:
                gradients[index] = builder.copy(
                    gradient, replace(graph.inputs[index], dtype=gradient.dtype)
                )
        for index, gradient in gradients.items():
            consumed = " consumed" if index in graph.consumed else ""
            # Autograd copies a gradient that is not laid out as its weight is.
            is_copied = consumed and gradient.order != graph.inputs[index].order
            size = graph.consumed.get(index, 0)
            if is_copied and isinstance(gradient.nbytes, int):
                size = max(size, gradient.nbytes)
            taken = f" {{workspace = {size}}}" if size else ""
            name, kind = builder.name(gradient), mlir.tensor_type(gradient)
            builder.emit(f"tide.gradient {index}{consumed} is {name}{taken} : {kind}")
