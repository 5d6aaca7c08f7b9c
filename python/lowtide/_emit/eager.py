"""Predicts what a graph costs in eager PyTorch, which the named budgets are relative to."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch

from lowtide._ir.graph import Graph, Node, Tensor
from lowtide._ir.sizes import Size, at_bounds
from lowtide._ops import operators, recurrence_costs

_FORWARD_POINTS = 128
# Of PyTorch's kernel for sums: what one block takes, and how many blocks an A100 runs at once.
_BLOCK_COLUMNS, _BLOCK_ROWS, _RESIDENT_BLOCKS = 128, 64, 1728


@dataclass(frozen=True)
class EagerStep:
    """The memory that eager PyTorch holds over a step, and the work that it does."""

    profile: list[int]  # The most held in each stretch of the step. A third are of forward.
    # Of the operators that Lowtide generates code for. Library calls cost the same either way.
    launches: int
    traffic: int
    randoms: int
    saved: int  # From forward until backward, besides the inputs.

    @functools.cached_property
    def peak(self) -> int:
        return max(self.profile)


def predict_eager(graph: Graph, generated: Collection[Node], bounds: Sequence[int]) -> EagerStep:
    def amount(size: Size) -> int:
        return at_bounds(size, bounds)

    passed = _find_passed_on(graph)
    generated = set(generated) - passed.keys()
    traffic = sum(
        min(amount(tensor.nbytes), amount(tensor.storage.nbytes))
        for node in generated
        for tensor in (*node.inputs, *node.outputs)
    )
    random = [node for node in generated if operators.effect(node) == "random"]
    randoms = sum(amount(node.outputs[0].numel) for node in random)

    nodes = [*graph.forward, None, *graph.backward]
    change = [0] * (len(nodes) + 1)
    # On a CPU, eager's dropout saves its noise in the input's type, where a traced one has a mask.
    dropouts = (node for node in graph.forward if node.op is torch.ops.aten.native_dropout.default)
    noise = {node.results[1]: node.outputs[0].nbytes for node in dropouts if not node.on_gpu}
    noise |= recurrence_costs.find_eager_tapes(graph.forward)
    made, end, saved, in_tiles = {}, len(graph.forward), 0, _find_in_tiles(graph)
    weightless = in_tiles | {node.outputs[0] for node in passed}
    for first, last, storage in _find_lifetimes(graph, nodes, passed):
        made[storage] = first
        size = 0 if storage in weightless else amount(noise.get(storage, storage.nbytes))
        change[first] += size
        change[last + 1] -= size
        saved += size if first < end < last else 0
    for index in graph.consumed.keys() & graph.gradients.keys() if graph.ranks > 1 else ():
        storage = graph.gradients[index].storage
        change[made.get(storage, 0) + 1] -= (
            amount(storage.nbytes) * (graph.ranks - 1) // graph.ranks
        )

    def count_workspace(node: Node | None) -> int:
        if node is None:
            return 0
        if tiled := [tensor for tensor in node.outputs if tensor in in_tiles]:
            return min(node.eager_tile, amount(tiled[0].numel)) * torch.bfloat16.itemsize
        if node in generated:
            return _count_partial_sums(node, bounds)
        if recurrence_costs.is_recurrence(node):
            return amount(recurrence_costs.count_eager_workspace(node))
        return amount(operators.describe(node).workspace)

    lives = zip(itertools.accumulate(change), nodes, strict=False)
    held = [live + count_workspace(node) for live, node in lives]
    held[-1] += max(graph.consumed.values(), default=0)  # Eager updates once backward has ended.
    profile = _sample(held[: end + 1], _FORWARD_POINTS) + _sample(held[end:], 2 * _FORWARD_POINTS)
    return EagerStep(profile, len(generated), traffic, randoms, saved)


def _find_passed_on(graph: Graph) -> dict[Node, Tensor]:
    """The sums of a gradient and an absent one. Autograd passes the former on, and adds nothing."""
    sums = (n for n in graph.backward if n.op is torch.ops.aten.add.Tensor and len(n.inputs) == 2)
    return {
        node: term.storage
        for node in sums
        for term, other in itertools.permutations(node.inputs)
        if other.storage in graph.absent and term.nbytes == node.outputs[0].nbytes
    }


def _find_in_tiles(graph: Graph) -> set[Tensor]:
    """The values of which eager only ever has a tile: those that never leave a tiled region."""
    nodes = graph.forward + graph.backward
    made = {tensor for node in nodes if node.eager_tile for tensor in node.outputs}
    left = {tensor.storage for node in nodes if not node.eager_tile for tensor in node.inputs}
    return made - left - graph.escaping


def _count_partial_sums(node: Node, bounds: Sequence[int]) -> int:
    """A GPU sums long columns, as for a bias's gradient, in blocks that each leave a buffer."""
    if not node.on_gpu or node.op is not torch.ops.aten.sum.dim_IntList:
        return 0
    source, dims = node.args[:2]
    if not dims or any(source.strides[dim] == 1 for dim in dims):
        return 0
    columns = max(at_bounds(node.outputs[0].numel, bounds), 1)
    rows = at_bounds(source.numel, bounds) // columns
    across = -(-columns // _BLOCK_COLUMNS)
    if rows < 16 * _BLOCK_ROWS or across > _RESIDENT_BLOCKS:
        return 0
    down = max(min(-(-_RESIDENT_BLOCKS // across), rows // _BLOCK_ROWS), rows // (16 * _BLOCK_ROWS))
    return 4 * _BLOCK_COLUMNS * columns * down if down > 1 else 0


def _sample(held: list[int], points: int) -> list[int]:
    starts = [index * len(held) // points for index in range(points + 1)]
    return [max(held[start : max(end, start + 1)]) for start, end in itertools.pairwise(starts)]


def _find_lifetimes(
    graph: Graph, nodes: list[Node | None], passed: dict[Node, Tensor]
) -> list[tuple[int, int, Tensor]]:
    end = len(graph.forward)
    reads: dict[Tensor, list[int]] = defaultdict(list)
    for step, node in enumerate(nodes[: end + 1]):
        for tensor in graph.outputs if node is None else node.inputs:
            reads[tensor.storage].append(step)
    # Autograd holds what a formula is given until the whole formula has run.
    first = end + 1
    for formula, members in itertools.groupby(graph.backward, lambda node: node.formula):
        group = list(members)
        own = {result for node in group for result in node.outputs}
        for step, node in enumerate(group, first):
            for tensor in node.inputs:
                is_given = formula is not None and tensor.storage not in own
                reads[tensor.storage].append(first + len(group) - 1 if is_given else step)
        first += len(group)
    for tensor in (*graph.gradients.values(), *(graph.outputs[index] for index in graph.kept)):
        reads[tensor.storage].append(len(nodes) - 1)
    for total, term in reversed(passed.items()):
        reads[term] += reads[total.outputs[0]]

    lifetimes = [(end, max([end, *reads[tangent]]), tangent) for tangent in graph.tangents.values()]
    # The plan allows for a copy of each tangent, which is no reason to recompute more.
    lifetimes += [(end, end, tangent) for tangent in graph.tangents.values()]
    for step, node in enumerate(nodes):
        zeros = (
            graph.absent & {t.storage for t in node.inputs} if node and node not in passed else ()
        )
        lifetimes += [(step, step, storage) for storage in zeros]
    regions = [node.checkpoint if node else None for node in nodes]
    recomputed: dict[int, list[Tensor]] = defaultdict(list)
    for step, node in enumerate(nodes):
        for storage in node.outputs if node else ():
            early = [read for read in reads[storage] if read <= end]
            region = regions[step] if step < end else None
            # A checkpointed region keeps nothing, and makes it all again when backward gets there.
            if region is not None and all(regions[read] == region for read in early):
                lifetimes.append((step, max([step, *early]), storage))
                recomputed[region] += [storage] if len(early) < len(reads[storage]) else []
            else:
                lifetimes.append((step, max([step, *reads[storage]]), storage))
    finished: dict[int | None, int] = {}
    for region, storages in recomputed.items():
        if late := [read for storage in storages for read in reads[storage] if read > end]:
            first, finished[region] = min(late), max(late)
            lifetimes += [(first, reads[storage][-1], storage) for storage in storages]
    if not finished:
        return lifetimes
    # It holds its inputs until backward has left it, whether or not a formula reads them.
    for index, (step, last, storage) in enumerate(lifetimes):
        if step < end:
            readers = {regions[read] for read in reads[storage] if read < end} - {regions[step]}
            lifetimes[index] = step, max([last, *(finished.get(r, 0) for r in readers)]), storage
    return lifetimes
