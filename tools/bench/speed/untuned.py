"""Step time on architectures that nothing was tuned for, at the default budget.

    tools/run python -m bench.speed.untuned [ARCHITECTURE ...] [--bf16] [--inductor]

The contenders take their steps in turn, and the fastest of each counts. Memory is the peak of
PyTorch's allocator beyond the gradients. The exit status is 1 if a target is missed.
"""

import argparse
import ctypes
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import lowtide
from bench.harness.untuned import UNTUNED
from lowtide import _native

MEAN_RATIO, MEAN_MEMORY, MOST_ERROR = 0.7, 0.4, 0.2
_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # Options of `mallopt`.


def find_loss(model: torch.nn.Module, inputs: dict[str, Any]) -> torch.Tensor:
    output = model(**inputs)
    first: torch.Tensor = output if torch.is_tensor(output) else output[0]
    return first.float().square().mean() if first.dim() else first


def measure(name: str, args: argparse.Namespace) -> tuple[dict[str, float], float, float]:
    """Each contender's seconds, Lowtide's predicted ones, and its memory over eager's."""
    torch.compiler.reset()
    torch.manual_seed(0)
    model, inputs = UNTUNED[name]()
    with torch.no_grad():  # Some models change their configuration in their first call.
        model.train()(**inputs)

    def step(function: Callable[..., torch.Tensor]) -> float:
        model.zero_grad()
        start = time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16, enabled=args.bf16):
            loss = function(model, inputs)
        loss.backward()
        return time.perf_counter() - start

    def count_working(function: Callable[..., torch.Tensor], meter: Any) -> int:
        step(function)
        return int(meter.peak - meter.held)

    known = len(lowtide.plans())
    backends = ["lowtide", *["inductor"] * args.inductor]
    functions = {"eager": find_loss} | {b: torch.compile(find_loss, backend=b) for b in backends}
    step(functions["lowtide"])
    held = {}
    for contender, function in functions.items():
        model.zero_grad()
        held[contender] = _native.runtime().with_meter(
            torch.device("cpu"), partial(count_working, function)
        )
    turns = [[step(function) for function in functions.values()] for _ in range(args.steps)]
    seconds = dict(zip(functions, map(min, zip(*turns, strict=True)), strict=True))
    predicted = sum(plan.seconds for plan in lowtide.plans()[known:])
    return seconds, predicted, held["lowtide"] / held["eager"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", nargs="*", help=f"by default, {', '.join(UNTUNED)}")
    parser.add_argument("--bf16", action="store_true", help="under autocast")
    parser.add_argument("--inductor", action="store_true", help="it takes minutes to compile each")
    parser.add_argument("--steps", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.architectures) - UNTUNED.keys():
        parser.error(f"there is no {unknown.pop()}; choose from {', '.join(UNTUNED)}")
    warnings.simplefilter("ignore")
    # Freed memory stays with the process, so that nobody pays for page faults.
    for option, value in (_TRIM_THRESHOLD, 2**31 - 1), (_MMAP_MAX, 0):
        ctypes.CDLL(None).mallopt(option, value)

    print("| Architecture | Faster peer, s | Lowtide over it | Error of the prediction | Memory |")
    print("|---|--:|--:|--:|--:|")
    rows = []
    for name in args.architectures or UNTUNED:
        seconds, predicted, memory = measure(name, args)
        own = seconds.pop("lowtide")
        peer = min(seconds.values())
        rows.append((own / peer, predicted / own - 1, memory))
        cells = f"{peer:.2f} | {own / peer:.2f} | {predicted / own - 1:+.0%} | {memory:.2f}"
        print(f"| {name} | {cells} |", flush=True)
    ratios, errors, memories = zip(*rows, strict=True)
    ratio, memory = map(statistics.geometric_mean, (ratios, memories))
    print(f"| Geometric mean | | {ratio:.2f} | | {memory:.2f} |")
    holds = ratio <= MEAN_RATIO and max(ratios) <= 1 and memory <= MEAN_MEMORY
    return int(not holds or max(map(abs, errors)) > MOST_ERROR)


if __name__ == "__main__":
    sys.exit(main())
