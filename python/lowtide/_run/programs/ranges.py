"""The bounds to compile a graph for, so that few programs serve all its calls.

Roomy bounds serve many calls, but their plan may not fit. So there are several proposals for a
call, from the roomiest to its own sizes. Once the calls show that one size falls as another rises,
as batch and length do at a fixed count of tokens, their product gets a bound of its own.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from lowtide._ir.graph import Graph
from lowtide._ir.sizes import Bounds, Product, Room, Symbols, list_terms

# How far a bound rises when a call outgrows it. A size as the budget would pay for so much room
# with recomputation, so its bounds only double.
_GROWTH = 4
_PLAUSIBLE_GROWTH = 64  # A declared bound further than this above the size is taken for none.
_SNUG, _TIGHT = 8, 32  # Such a bound is one part in this many above the size.
_TRADING = 1.25  # Sizes trade if the product of their maxima is this far above the largest product.


class Proposal(NamedTuple):
    room: Room
    bounds: Bounds


class Ranges:
    """What the calls of one graph have shown of its sizes."""

    def __init__(self, symbols: Symbols, is_sized: bool) -> None:
        """`is_sized` says that the budget is a size."""
        self._symbols, self._growth = symbols, 1 if is_sized else _GROWTH
        self._room: Room = {}  # Of the proposal that was last taken.
        self._seen: Room = {}
        self._calls: list[list[int]] = []  # The symbols of those that needed a compile.

    def take(self, proposal: Proposal) -> None:
        self._room = proposal.room

    def propose(self, args: Sequence[Any], graph: Graph) -> Iterator[Proposal]:
        """The first bounds are as declared, or powers of two. The last are the call's sizes."""
        sizes, values = self._symbols.read(args), self._symbols.values(args)
        declared = {key: self._symbols.find_declared(key, args) or 2**62 for key in sizes}
        self._seen = {key: max(size, self._seen.get(key, 0)) for key, size in sizes.items()}
        self._calls.append(values)

        def round_up(room: Room) -> Room:
            return {k: min(1 << max(n - 1, 0).bit_length(), declared[k]) for k, n in room.items()}

        def grow(least: Room, growth: int) -> Room:
            room = {}
            for key, size in sizes.items():
                last = self._room.get(key, 0)
                room[key] = max(least[key], last if size <= last else growth * last)
                if declared[key] <= _PLAUSIBLE_GROWTH * size:
                    room[key] = declared[key]
            return room

        def cover(room: Room) -> Proposal:
            return Proposal(room, Bounds(map(max, self._symbols.evaluate(room), values)))

        rounded = round_up(sizes)
        yield cover(grow(rounded, self._growth))
        if products := self._find_trading(graph):
            wide = grow(round_up({key: 2 * n for key, n in self._seen.items()}), _GROWTH)
            for room, part in (wide, _SNUG), (wide, _TIGHT), (round_up(self._seen), _TIGHT):
                yield self._tighten(cover(room), products, part)
        yield cover(rounded)
        yield cover({key: min(n + n // _SNUG, rounded[key]) for key, n in sizes.items()})
        yield cover(sizes)

    def _find_most(self, product: Product) -> int:
        return max(math.prod(call[symbol] for symbol in product) for call in self._calls)

    def _find_trading(self, graph: Graph) -> list[Product]:
        """The products in the sizes of its tensors, if some are of sizes that trade."""
        made = (t for node in (*graph.forward, *graph.backward) for t in node.outputs)
        shapes = {tensor.sizes: tensor for tensor in (*graph.inputs.values(), *made)}
        products = {p for t in shapes.values() for p in list_terms(t.numel) if len(set(p)) > 1}
        trades = any(
            math.prod(self._find_most((symbol,)) for symbol in p) > _TRADING * self._find_most(p)
            for p in products
        )
        return sorted(products) if trades else []

    def _tighten(self, proposal: Proposal, products: list[Product], part: int) -> Proposal:
        def allow(product: Product) -> int:
            return (most := self._find_most(product)) + most // part

        joint = self._symbols.list_joint()
        symbols = (min(n, allow((i,))) if i in joint else n for i, n in enumerate(proposal.bounds))
        return proposal._replace(bounds=Bounds(symbols, {p: allow(p) for p in products}))
