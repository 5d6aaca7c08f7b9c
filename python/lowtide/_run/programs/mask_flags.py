"""Runs the probes that tell which of a call's attention masks can be dropped."""

from typing import Any

import torch

from lowtide._ir.sizes import Symbols
from lowtide._options import Options
from lowtide._rewrite import mask_regions
from lowtide._rewrite.masks import FLAGS_PER_MASK, Flags, Masks
from lowtide._run.programs.family import Programs, run_probe
from lowtide._toolchain.targets import Target


class MaskReader:
    """The programs of a graph's two probes, and what the fixed one has said for each size."""

    def __init__(self, masks: Masks, symbols: Symbols, target: Target) -> None:
        self._fixed, self._varying, self._target = masks.fixed_probe, masks.varying_probe, target
        self._on_host = Programs(symbols, Options(), Target(), listed=False)
        self._on_device = Programs(symbols, Options(), target, listed=False)
        self._by_size: dict[tuple[int, ...], Flags] = {}

    def read(self, symbols: list[int], args: list[Any]) -> Flags:
        """The flags of a real call."""
        fixed, device = self._read_fixed(symbols, args), self._target.device
        if not self._varying.outputs:
            return fixed
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return fixed + (False,) * len(self._varying.outputs)
        found = run_probe(self._on_device, self._varying, symbols, args)
        # One byte says all three, and a mask of zeros needs no other flag.
        triples = zip(*(found[i::FLAGS_PER_MASK] for i in range(FLAGS_PER_MASK)), strict=True)
        kinds = [
            int((causal | 7 * zero | 4 * later).to(torch.uint8)) for causal, zero, later in triples
        ]
        return fixed + tuple(flag for k in kinds for flag in (k % 4 == 1, k == 7, k in (4, 5)))

    def predict(self, symbols: list[int], args: list[Any], real: dict[int, torch.Tensor]) -> Flags:
        """For fake `args`. A mask stays unless `real` has, by `id`, the values that it needs."""
        fixed, needed = self._read_fixed(symbols, args), self._varying.inputs
        if not self._varying.outputs or any(id(args[index]) not in real for index in needed):
            return fixed + (False,) * len(self._varying.outputs)
        given = [real[id(arg)].cpu() if i in needed else arg for i, arg in enumerate(args)]
        return fixed + tuple(map(bool, run_probe(self._on_host, self._varying, symbols, given)))

    def _read_fixed(self, symbols: list[int], args: list[Any]) -> Flags:
        if self._fixed.outputs and tuple(symbols) not in self._by_size:
            settled = mask_regions.settle(self._fixed, symbols)
            found = settled or run_probe(self._on_host, self._fixed, symbols, args)
            self._by_size[tuple(symbols)] = tuple(map(bool, found))
        return self._by_size.get(tuple(symbols), ())
