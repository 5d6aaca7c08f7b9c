"""The tables that benchmarks print, in Markdown, as the manual has them."""

import sys

from tabulate import tabulate


class Table:
    """A row may take minutes, so each is also shown on standard error as it is added."""

    def __init__(self, *heads: str) -> None:
        self._heads = heads
        self._rows: list[list[str]] = []

    def add(self, *cells: object) -> None:
        self._rows.append([str(cell) for cell in cells])
        print(*cells, sep="\t", file=sys.stderr, flush=True)

    def print(self) -> None:
        aligns = ["left", *["right"] * (len(self._heads) - 1)] if self._rows else None
        text = tabulate(self._rows, self._heads, "pipe", disable_numparse=True, colalign=aligns)
        print(text, end="\n\n", flush=True)
