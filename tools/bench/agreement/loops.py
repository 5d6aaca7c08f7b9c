"""Check every loop that Lowtide claims for a library call against the whole call.

    tools/run python -m bench.agreement.loops [ENTRY ...] [--pick N]

Each OpInfo and ModuleInfo entry runs forward and backward in eager. Every ATen call in that, for
which Lowtide claims loops, runs again in two pieces along each, on its own real operands.
The exit status is 1 if any result differs.
"""

import argparse
import contextlib
import functools
import itertools
import random
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from bench.agreement.sweep_samples import ENTRIES, tensors_of
from lowtide._ir.graph import Node, Tensor
from lowtide._ops import operators, trials
from lowtide._ops.loops import Loop, find_loops

SAMPLES, TOLERANCE = 20, 1e-4


class Checker(TorchDispatchMode):
    """Holds each call that it sees to the loops that Lowtide would claim for it."""

    def __init__(self) -> None:
        super().__init__()
        self.loops, self.operators, self.wrong = 0, set[str](), set[str]()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = op(*args, **(kwargs or {}))
        is_plain = all(t.layout == torch.strided for t in tensors_of((args, kwargs, results)))
        if is_plain and not op._schema.is_mutable and not operators.is_view(op):
            given = dict(zip(operators.list_defaults(op), args, strict=False)) | (kwargs or {})
            self.check(op, list(operators.arrange(op, given)), results)
        return results

    def check(self, op: Any, args: list[Any], results: Any) -> None:
        real: dict[Tensor, torch.Tensor] = {}

        @functools.cache
        def describe(value: torch.Tensor) -> Tensor:
            tensor = Tensor(value.dtype, tuple(value.shape), value.stride())
            real[tensor] = value
            return tensor

        made = [describe(r) if torch.is_tensor(r) else None for r in tree_leaves(results)]
        node = Node(op, tuple(tree_map_only(torch.Tensor, describe, args)), made)
        if operators.effect(node) != "pure" or any(t.numel == 0 for t in real):
            return
        for loop in find_loops(node):
            self.loops += 1
            self.operators.add(str(op))
            if not holds(node, loop, real):
                self.wrong.add(f"{op} along {list(loop.values())} of {[t.sizes for t in loop]}")


def holds(node: Node, loop: Loop, real: dict[Tensor, torch.Tensor]) -> bool:
    units = min(int(tensor.sizes[dim]) for tensor, dim in loop.items())

    def run(start: int, length: int) -> Sequence[Any]:
        def cut(tensor: Tensor) -> torch.Tensor:
            if tensor not in loop:
                return real[tensor]
            step = int(tensor.sizes[loop[tensor]]) // units
            return real[tensor].narrow(loop[tensor], start * step, length * step)

        return trials.call(node.op, tree_map_only(Tensor, cut, node.args))

    try:
        for result, *pieces in zip(node.results, run(0, 1), run(1, units - 1), strict=True):
            if result is not None:
                joined = (
                    torch.cat(pieces, loop[result]) if result in loop else pieces[0] + pieces[1]
                )
                scale = (
                    float(real[result].abs().nan_to_num(0, 0).max())
                    if joined.is_floating_point()
                    else 0
                )
                torch.testing.assert_close(
                    joined,
                    real[result],
                    rtol=TOLERANCE,
                    atol=TOLERANCE * max(scale, 1),
                    equal_nan=True,
                )
    except (AssertionError, RuntimeError, IndexError):
        return False
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entries", nargs="*")
    parser.add_argument("--pick", type=int, help="a seeded sample of this many entries")
    args = parser.parse_args()
    if unknown := set(args.entries) - ENTRIES.keys():
        parser.error(f"there is no entry {unknown.pop()}")
    names = args.entries + (
        random.Random(0).sample(sorted(ENTRIES), args.pick) if args.pick else []
    )
    warnings.simplefilter("ignore")
    checker = Checker()
    for name in names or ENTRIES:
        torch.manual_seed(0)
        for sample in itertools.islice(ENTRIES[name]("cpu", None), SAMPLES):
            if sample.size() is None or not sample.has_values:
                continue
            with checker:
                outputs = tensors_of(sample.function(*sample.args, **sample.kwargs))
                outputs = [output for output in outputs if output.requires_grad]
                with contextlib.suppress(RuntimeError):  # Some have no derivative.
                    torch.autograd.backward(outputs, list(map(torch.randn_like, outputs)))
    print(*sorted(checker.wrong), sep="\n")
    print(f"{len(checker.wrong)} wrong of {checker.loops} loops, in {len(checker.operators)} ops")
    return int(bool(checker.wrong))


if __name__ == "__main__":
    sys.exit(main())
