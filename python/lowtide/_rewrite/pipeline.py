"""The rewrites that a captured graph goes through, in order, before it is written to a file."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from lowtide._ir.graph import Graph, Node
from lowtide._ir.sizes import Size
from lowtide._ops import collectives
from lowtide._ops.forms import Forms
from lowtide._rewrite import (
    attention_tiles,
    channels_last,
    decompose,
    ignored_rows,
    picks,
    tangents,
    tied_embeddings,
    widening,
)
from lowtide._rewrite.masks import Flags, Masks
from lowtide._rewrite.summed_steps import SummedSteps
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
    training_steps: int  # How many of those the graph holds.
    forms: list[Graph]  # Equivalent graphs to plan from, in order of preference.
    most_kept_rows: Size | None = None  # The bound of the symbol that `Request.skip` adds.


def rewrite(
    request: Request, target: Target, is_generated: Callable[[Node], bool], may_reorder: bool
) -> Rewritten:
    """`may_reorder` says that dropout need not draw in eager's order."""
    graph, tried = request.graph, Forms(target)
    if request.masks is not None:
        graph = request.masks.drop(graph, request.flags)
    graph = tangents.specialize(graph, request.differentiated)

    steps = SummedSteps(graph)
    forms = steps.list_forms(is_generated) if may_reorder else [graph]
    forms = [picks.convert(decompose.expand(form)) for form in forms]
    if request.skip:
        forms = [ignored_rows.convert(form, request.skip) for form in forms]
    forms = [tied_embeddings.convert(form) for form in forms]
    forms = [widening.convert(channels_last.convert(form, is_generated, tried)) for form in forms]
    forms = [_delay_waits(attention_tiles.convert(form, tried)) for form in forms]
    return Rewritten(graph, steps.count, forms, request.skip.labels.rows if request.skip else None)


def _delay_waits(graph: Graph) -> Graph:
    forward, backward = map(collectives.delay_waits, (graph.forward, graph.backward))
    return replace(graph, forward=forward, backward=backward)
