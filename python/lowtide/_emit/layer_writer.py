"""Writes the runs of repeated layers as `tide.layer`s."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from lowtide import _graph_file
from lowtide._emit import mlir
from lowtide._emit.builder import Builder
from lowtide._emit.layers import Run
from lowtide._graph_file import Origin
from lowtide._ir.graph import Node, Tensor


class _Written(NamedTuple):
    """A layer whose body is in the file."""

    name: str
    signature: str
    unrounded: dict[int, Tensor]  # It yields these too, for the outputs at those positions.


class LayerWriter:
    """`write_body` writes nodes with the builder that it is given."""

    def __init__(self, builder: Builder, write_body: Callable[[Builder, list[Node]], None]) -> None:
        self._builder, self._write_body = builder, write_body
        self._written: dict[Hashable, _Written] = {}

    def write(self, run: Run) -> None:
        builder, body = self._builder, ""
        unrounded = _find_unrounded(builder, run.inputs)
        operands = [*run.inputs, *unrounded.values()]
        key = run.layer, *((i, t.dtype, t.sizes, t.strides) for i, t in unrounded.items())
        if key not in self._written:
            self._written[key], body = self._define(run, operands)
        layer = self._written[key]
        made = {run.outputs[index]: replace(like) for index, like in layer.unrounded.items()}
        builder.unrounded.update(made)
        names = ", ".join(map(builder.name, operands))
        streams = f" {{first_stream = {run.first_sequence} : i32}}" if run.first_sequence else ""
        builder.emit(
            f"tide.layer {layer.name}({names}){streams} : {layer.signature}{body}",
            [*run.outputs, *made.values()],
            _graph_file.location(Origin(run.path)),
        )

    def _define(self, run: Run, operands: list[Tensor]) -> tuple[_Written, str]:
        outer, inner = self._builder, Builder(self._builder.device, run.path)
        inner.is_in_forward = outer.is_in_forward
        inner.unrounded = {t: outer.unrounded[t] for t in run.inputs if t in outer.unrounded}
        pairs = zip(inner.define(operands), map(mlir.tensor_type, operands), strict=True)
        inner.lines.append(f"  ^bb0({', '.join(map(': '.join, pairs))}):")
        self._write_body(inner, run.list_body())
        unrounded = _find_unrounded(inner, run.outputs)
        results = [*run.outputs, *unrounded.values()]
        inner.emit(f"tide.yield {inner.typed(results) if results else ''}")
        taken, given = (", ".join(map(mlir.tensor_type, each)) for each in (operands, results))
        written = _Written(f'"layer{len(self._written)}"', f"({taken}) -> ({given})", unrounded)
        return written, "\n".join([" {", *inner.lines]).replace("\n", "\n  ") + "\n  }"


def _find_unrounded(builder: Builder, storages: Sequence[Tensor]) -> dict[int, Tensor]:
    return {i: builder.unrounded[t] for i, t in enumerate(storages) if t in builder.unrounded}
