"""From a captured graph to the operators that one kind of call is imported with."""

from dataclasses import dataclass

from lowtide._ir.graph import Graph
from lowtide._ops.forms import Forms
from lowtide._options import Options
from lowtide._rewrite import (
    assignments,
    attention_choice,
    attention_tiles,
    decompose,
    grouped,
    low_rank,
    masked_rows,
    sinks,
    sorted_rows,
    tangents,
)
from lowtide._rewrite.labels import Skip
from lowtide._rewrite.masks import Flags, Masks
from lowtide._toolchain.targets import Target


@dataclass(frozen=True)
class Request:
    """A captured graph, with what one call has shown of it."""

    graph: Graph
    differentiated: frozenset[int] = frozenset()  # The outputs that will have a tangent.
    masks: Masks | None = None
    flags: Flags = ()  # What the probes of `masks` found.
    skip: Skip | None = None


@dataclass(frozen=True)
class Rewritten:
    """What is imported for a `Request`."""

    as_eager: Graph  # The work that eager PyTorch does for the same call.
    graph: Graph  # The same work, decomposed and with Lowtide's attention.
    skip: Skip | None
    is_fixed: bool = False  # Whether it has the numbers of one call in the place of its symbols.


def rewrite(request: Request, target: Target, options: Options) -> Rewritten:
    def specialize(graph: Graph) -> Graph:
        graph = request.masks.drop(graph, request.flags) if request.masks else graph
        return tangents.specialize(graph, request.differentiated)

    def convert(graph: Graph) -> Graph:
        graph = sorted_rows.keep_sorted(low_rank.separate(grouped.convert(graph)))
        graph = assignments.close_gaps(decompose.expand(masked_rows.convert(graph)))
        graph = attention_choice.share_keys(graph, target)
        return attention_tiles.convert(graph, Forms(target), options.rng == "eager")

    written, graph = request.graph, None
    if sinks.has_two_ways(written):
        graph = sinks.fold(convert(specialize(sinks.choose(written, is_fused=True))))
        written = sinks.choose(written, is_fused=False)
    as_eager = specialize(written)
    return Rewritten(as_eager, graph or convert(as_eager), request.skip)
