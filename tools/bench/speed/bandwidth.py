"""The bandwidth of each family of generated kernels, against a copy on the same device.

    tools/run python -m bench.speed.bandwidth --device cuda

A case's bytes are its inputs' and its result's, each once. Every result is compared with eager's,
so `--small` serves as a workload for compute-sanitizer.
"""

import argparse
import itertools
import json
import re
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import lowtide
from bench.harness import turns
from bench.harness.allocator import keep_freed_memory
from bench.harness.clock import seconds

# Each takes two matrices of the given width.
CASES: dict[str, tuple[int, Callable[[Tensor, Tensor], Tensor]]] = {
    "map": (1024, lambda x, y: F.gelu(x + y)),
    "map, odd size": (1001, lambda x, y: x[:, 1:] * y[:, :-1]),
    "dropout": (1024, lambda x, y: x + F.dropout(y, 0.1)),
    "short rows": (64, lambda x, y: (x + y).softmax(-1)),
    "rows": (1024, lambda x, y: F.layer_norm(x + y, [1024])),
    "long rows": (32000, lambda x, y: (x + y).log_softmax(-1)),
    "columns": (1024, lambda x, y: (x.float() * y).mean(0)),
    "whole sum": (1024, lambda x, y: (x.float() * y).mean()),
    "transpose": (4096, lambda x, y: (x + y).t().contiguous()),
}


def make_operands(name: str, dtype: torch.dtype, device: str, size: int) -> list[Tensor]:
    """Each has `size` bytes, so that neither type fits a cache that the other does not."""
    width, elements = CASES[name][0], size // dtype.itemsize
    return [torch.randn(elements // width, width, dtype=dtype, device=device) for _ in range(2)]


def compile_checked(name: str, x: Tensor, y: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    function = CASES[name][1]
    compiled = torch.compile(function, backend="lowtide", dynamic=False)
    result, expected = compiled(x, y).float(), function(x.float(), y.float())
    if name == "dropout":
        expected = torch.where(result == x, x, x.float() + y.float() / 0.9)
    tolerance = 1e-4 if x.dtype is torch.float32 else 5e-2
    torch.testing.assert_close(result, expected, rtol=tolerance, atol=tolerance)
    return compiled


def measure(
    compiled: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor, calls: int
) -> dict[str, float]:
    moved = x.nbytes + y.nbytes + compiled(x, y).nbytes
    rate = moved / seconds(partial(compiled, x, y), calls=calls, tries=3)
    copy_rate = 2 * x.nbytes / seconds(partial(y.copy_, x), calls=calls, tries=3)
    return {"gb_per_s": round(rate / 1e9, 1), "of_copy": round(rate / copy_rate, 2)}


def save_program(folder: Path, name: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    lowtide.plans()[-1].save_mlir(graph := folder / f"{name}.mlir")
    subprocess.run(["lowtide-compile", graph, "-o", graph.with_suffix(".program")], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--small", action="store_true", help="too small to time, for a sanitizer")
    parser.add_argument("--save-programs", type=Path, metavar="FOLDER", help="for kernels.cpp")
    args = parser.parse_args()
    keep_freed_memory()
    size, calls = (2**19, 1) if args.small else (2**30, 10) if args.device == "cuda" else (2**27, 2)
    cases = []
    for dtype, name in itertools.product((torch.float32, torch.bfloat16), CASES):
        case = {"case": name, "dtype": str(dtype).removeprefix("torch.")}
        operands = partial(make_operands, name, dtype, args.device, size)
        cases.append((case, operands, compile_checked(name, *operands())))
        if args.save_programs:
            save_program(
                args.save_programs, "-".join(re.findall(r"\w+", f"{name} {case['dtype']}"))
            )
    turns.wait()
    for case, operands, compiled in cases:
        x, y = operands()
        print(json.dumps(case if args.small else case | measure(compiled, x, y, calls)), flush=True)


if __name__ == "__main__":
    main()
