"""Runs the probe that tells on how many rows a call's loss head must work."""

from typing import Any

import torch

from lowtide._ir.graph import Graph
from lowtide._ir.sizes import Symbols, at_bounds, name_symbol
from lowtide._options import Options
from lowtide._rewrite.ignored_rows import Skip, find_labels
from lowtide._run.programs.family import Programs, run_probe
from lowtide._toolchain.targets import Target

_LEAST_LOGITS = 2**21  # A smaller head takes no longer than the probe and the gathering.
_LEAST_IGNORED = 1 / 4  # Of the labels.
_ROUNDING = 64  # Of the rows, so that a library meets few distinct shapes.


class LabelCounter:
    """The first call decides whether the head skips rows. Either way, every later call is right."""

    def __init__(self, graph: Graph, symbols: Symbols, target: Target) -> None:
        self._labels, self._target = find_labels(graph), target
        self._on_host = Programs(symbols, Options(), Target(), listed=False)
        self._on_device = Programs(symbols, Options(), target, listed=False)
        self._skip: Skip | None = None

    def read(self, symbols: list[int], args: list[Any]) -> tuple[Skip | None, list[int]]:
        """What a real call skips, and the values of its symbols with that of the kept rows."""
        if self._labels is None:
            return None, symbols
        rows = at_bounds(self._labels.rows, symbols)
        can_wait = (
            self._target.device.type != "cuda" or not torch.cuda.is_current_stream_capturing()
        )
        ignored = self._count(self._on_device, symbols, args) if can_wait else 0
        self._skip = self._skip or self._choose(symbols, ignored)
        if self._skip is None:
            self._labels = None
            return None, symbols
        kept = -(-max(rows - ignored, 1) // _ROUNDING) * _ROUNDING
        return self._skip, [*symbols, min(kept, rows)]

    def predict(
        self, symbols: list[int], args: list[Any], real: dict[int, torch.Tensor]
    ) -> Skip | None:
        """For fake `args`. Nothing is skipped unless `real` has, by `id`, the labels' sources."""
        needed = self._labels.probe.inputs if self._labels else {}
        if not needed or any(id(args[index]) not in real for index in needed):
            return None
        given = [real[id(arg)].cpu() if i in needed else arg for i, arg in enumerate(args)]
        return self._choose(symbols, self._count(self._on_host, symbols, given))

    def _count(self, programs: Programs, symbols: list[int], args: list[Any]) -> int:
        assert self._labels is not None
        rows, classes = (at_bounds(n, symbols) for n in (self._labels.rows, self._labels.classes))
        if rows * classes < _LEAST_LOGITS:
            return 0
        ignored = int(run_probe(programs, self._labels.probe, symbols, args)[0])
        return ignored if 0 <= ignored <= rows else 0

    def _choose(self, symbols: list[int], ignored: int) -> Skip | None:
        assert self._labels is not None
        is_worth_it = ignored > 0 and ignored >= _LEAST_IGNORED * at_bounds(
            self._labels.rows, symbols
        )
        return Skip(self._labels, name_symbol(len(symbols))) if is_worth_it else None
