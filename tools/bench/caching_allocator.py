"""A model of PyTorch's CUDA caching allocator on one stream."""

import bisect
from collections import Counter
from dataclasses import dataclass, replace

MIB = 2**20
SMALL_LIMIT, SMALL_SEGMENT, MEDIUM_LIMIT, MEDIUM_SEGMENT = MIB, 2 * MIB, 10 * MIB, 20 * MIB
UNIT = 512
VIRTUAL_SEGMENT = 2**50


@dataclass(eq=False)
class Block:
    address: int
    size: int
    is_small: bool
    is_free: bool = False
    is_expandable: bool = False
    before: "Block | None" = None
    after: "Block | None" = None


def _rank(block: Block) -> tuple[int, int]:
    return block.size, block.address


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _list_pages(block: Block) -> list[tuple[int, int]]:
    if not block.is_expandable:
        return []
    length = SMALL_SEGMENT if block.is_small else MEDIUM_SEGMENT
    first = block.address - block.address % VIRTUAL_SEGMENT % length
    return [(start, length) for start in range(first, block.address + block.size, length)]


class CachingAllocator:
    """Best fit within two pools.

    On a full device PyTorch empties its cache and tries again. With `is_tight` the device is always
    that full, so the most that is reserved is about the smallest device that would do. While
    `expands` is set, a new segment is a range of addresses whose pages are mapped on demand.
    """

    def __init__(self, is_tight: bool = False) -> None:
        self.is_tight, self.expands = is_tight, False
        self.reserved = self.allocated = self._next_address = 0
        self._users = Counter[tuple[int, int]]()  # The blocks on each mapped page.
        self._pools: dict[bool, list[Block]] = {False: [], True: []}

    def allocate(self, size: int) -> Block:
        size = _round_up(size, UNIT)
        is_small = size <= SMALL_LIMIT
        pool = self._pools[is_small]
        index = bisect.bisect_left(pool, (size, 0), key=_rank)
        block = pool.pop(index) if index < len(pool) else self._reserve(size, is_small)
        if block.size - size > (0 if is_small else SMALL_LIMIT):
            rest = replace(block, address=block.address + size, size=block.size - size)
            rest.is_free, rest.before = True, block
            if rest.after:
                rest.after.before = rest
            block.size, block.after = size, rest
            bisect.insort(pool, rest, key=_rank)
        block.is_free = False
        self.allocated += block.size
        pages = _list_pages(block)
        missing = [page for page in pages if page not in self._users]
        self._users.update(pages)
        if missing and self.is_tight:
            self.empty_cache()
        self.reserved += sum(length for _, length in missing)
        return block

    def _reserve(self, size: int, is_small: bool) -> Block:
        if self.is_tight:
            self.empty_cache()
        self._next_address += VIRTUAL_SEGMENT
        if self.expands:
            return Block(self._next_address, VIRTUAL_SEGMENT, is_small, is_expandable=True)
        if size < MEDIUM_LIMIT:
            size = SMALL_SEGMENT if is_small else MEDIUM_SEGMENT
        block = Block(self._next_address, _round_up(size, SMALL_SEGMENT), is_small)
        self.reserved += block.size
        return block

    def free(self, block: Block) -> None:
        self.allocated -= block.size
        self._users.subtract(_list_pages(block))
        pool = self._pools[block.is_small]
        if (before := block.before) and before.is_free:
            pool.remove(before)
            block.address, block.size = before.address, block.size + before.size
            block.before = before.before
        if (after := block.after) and after.is_free:
            pool.remove(after)
            block.size, block.after = block.size + after.size, after.after
        if block.before:
            block.before.after = block
        if block.after:
            block.after.before = block
        block.is_free = True
        bisect.insort(pool, block, key=_rank)

    def empty_cache(self) -> None:
        self.reserved -= sum(length for (_, length), users in self._users.items() if not users)
        self._users = +self._users
        for pool in self._pools.values():
            for block in [b for b in pool if not (b.before or b.after or b.is_expandable)]:
                self.reserved -= block.size
                pool.remove(block)
