"""The rewrites that a captured graph goes through, in order, before it is written to a file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lowtide._ir.graph import Graph, Node
from lowtide._ir.sizes import Size
from lowtide._ops.forms import Forms
from lowtide._rewrite import (
    attention_tiles,
    channels_last,
    decompose,
    ignored_rows,
    picks,
    tangents,
    widening,
)
from lowtide._rewrite.masks import Flags, Masks
from lowtide._toolchain.targets import Target


@dataclass(frozen=True)
class Request:
    """A captured graph, with what one call has shown of it."""

    graph: Graph
    differentiated: frozenset[int] = frozenset()  # The outputs that will have a tangent.
    masks: Masks | None = None
    flags: Flags = ()  # What the probes of `masks` found.
    skip: ignored_rows.Skip | None = None


@dataclass(frozen=True)
class Rewritten:
    """What the rewrites make of a `Request`."""

    as_eager: Graph  # The work that eager PyTorch does for the same call.
    graph: Graph  # The same work, as it is planned.
    most_kept_rows: Size | None = None  # The bound of the symbol that `Request.skip` adds.


def rewrite(
    request: Request, target: Target, symbols: Sequence[int], is_generated: Callable[[Node], bool]
) -> Rewritten:
    """A choice that depends on a size is made for these values of the `symbols`."""
    graph, tried = request.graph, Forms(target)
    if request.masks is not None:
        graph = request.masks.drop(graph, request.flags)
    as_eager = tangents.specialize(graph, request.differentiated)
    graph = picks.convert(decompose.expand(as_eager))
    if request.skip:
        graph = ignored_rows.convert(graph, request.skip)
    graph = channels_last.convert(graph, symbols, is_generated, tried)
    graph = attention_tiles.convert(widening.convert(graph, symbols), tried)
    return Rewritten(as_eager, graph, request.skip.labels.rows if request.skip else None)
