"""From a captured graph to the operators that one kind of call is imported with."""

from dataclasses import dataclass

from lowtide._ir.graph import Graph
from lowtide._ops.forms import Forms
from lowtide._options import Options
from lowtide._rewrite import attention_tiles, decompose, masked_rows, tangents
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
    graph = request.masks.drop(request.graph, request.flags) if request.masks else request.graph
    as_eager = tangents.specialize(graph, request.differentiated)
    graph = decompose.expand(masked_rows.convert(as_eager))
    graph = attention_tiles.convert(graph, Forms(target), options.rng == "eager")
    return Rewritten(as_eager, graph, request.skip)
