"""How far predicted times are from those that others measured on real GPUs. It needs no GPU.

    tools/run python -m bench.gpu.cost_model FOLDER [--only products attention steps]

FOLDER holds these files, whose sources docs/planner.md credits:

products.csv   gpu, m, n, k, ms                                             a product in bf16
attention.csv  gpu, kernel, batch, length, heads, kv_heads, head_size, ms   causal, forward, in bf16
steps.csv      source, gpu, model, tuning, kernels, batch, length, seconds  a training step

The rates were fitted to half of the calls. The others are "held out". The exit status is 1 if a
target is missed.
"""

import argparse
import csv
import math
import re
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from bench.gpu.measured_steps import predict_step
from bench.harness.tables import Table
from lowtide import _native
from lowtide._emit import mlir, rules
from lowtide._ir.graph import Node, Tensor
from lowtide._ops import operators

aten = torch.ops.aten

MAX_PRODUCT_ERROR, MAX_STEP_ERROR = 0.10, 0.15
LARGE_SIDE = 256

Row = dict[str, str]


class Call(NamedTuple):
    gpu: str
    node: Node
    seconds: float
    is_held_out: bool


def read(file: Path) -> list[Row]:
    with file.open(newline="") as stream:
        return list(csv.DictReader(stream))


def halves(*sizes: int) -> Tensor:
    return Tensor.dense(torch.bfloat16, sizes)


def is_held_out(*sizes: int) -> bool:
    """The black squares of a chessboard on which each step doubles one size."""
    return sum(round(math.log2(size)) for size in sizes) % 2 == 1


def describe_product(row: Row) -> Call:
    m, n, k = (int(row[name]) for name in "mnk")
    node = Node(aten.mm.default, (halves(m, k), halves(k, n)), [halves(m, n)], on_gpu=True)
    return Call(row["gpu"], node, float(row["ms"]) / 1000, is_held_out(m, n, k))


def describe_attention(row: Row) -> Call:
    batch, length, heads, size = (int(row[n]) for n in ("batch", "length", "heads", "head_size"))
    query, result = (halves(batch, heads, length, size) for _ in range(2))
    key, value = (halves(batch, int(row["kv_heads"]), length, size) for _ in range(2))
    if row["kernel"].endswith("fa3"):
        # PyTorch does not call FlashAttention 3. cuDNN's kernel uses the same instructions.
        op = aten._scaled_dot_product_cudnn_attention.default
        args: tuple[object, ...] = (query, key, value, None, False, 0.0, True, False, None)
    else:
        op = aten._scaled_dot_product_flash_attention.default
        args = (query, key, value, 0.0, True, False, None)
    node = Node(op, args, [result], on_gpu=True)
    return Call(row["gpu"], node, float(row["ms"]) / 1000, is_held_out(batch, length, heads))


def write_graph(call: Call) -> str:
    node, result = call.node, call.node.outputs[0]
    facts = operators.describe(node)
    rule = f"#tide.rule<{rules.spell_kind(facts)}>"
    inputs = [
        f"%{i} = tide.input {i} {mlir.layout(tensor)} : {mlir.tensor_type(tensor)}"
        for i, tensor in enumerate(node.inputs)
    ]
    return "\n".join(
        [
            f'tide.graph version 2 attributes {{device = "{call.gpu}"}} {{',
            *inputs,
            f'%result = tide.call pure "{node.op.name()}"'
            f"({', '.join(f'%{i}' for i in range(len(inputs)))})",
            f"layouts [#tide.layout{mlir.layout(result)}]",
            f"{{flops = #tide.size<{facts.flops}>, rule = {rule}}}",
            f": ({', '.join(map(mlir.tensor_type, node.inputs))}) -> {mlir.tensor_type(result)}",
            f"tide.end_forward %result : {mlir.tensor_type(result)}",
            "}",
        ]
    )


def predict_calls(calls: Sequence[Call]) -> list[float]:
    """Plan each call as a graph of its own."""
    command = [str(_native.find("lowtide-opt")), "--tide-search", "--mlir-disable-threading"]
    graphs = "\n".join(map(write_graph, calls))
    planned = subprocess.check_output(command, input=graphs, text=True)
    return [float(seconds) for seconds in re.findall(r" seconds = (\S+)", planned)]


def report_calls(title: str, calls: Sequence[Call]) -> float:
    """Print a row for each GPU, and return the largest median error."""
    errors: dict[str, list[tuple[float, bool]]] = defaultdict(list)
    for call, seconds in zip(calls, predict_calls(calls), strict=True):
        errors[call.gpu].append((abs(seconds / call.seconds - 1), call.is_held_out))
    table = Table(f"{title}", "Calls", "Median error", "Median, held out", "90th percentile")
    medians = []
    for gpu, found in errors.items():
        every = sorted(error for error, _ in found)
        median = statistics.median(every)
        unseen = statistics.median([error for error, held_out in found if held_out] or [math.nan])
        tail = every[len(every) * 9 // 10]
        table.add(f"`{gpu}`", len(every), f"{median:.1%}", f"{unseen:.1%}", f"{tail:.0%}")
        medians.append(median)
    table.print()
    return max(medians, default=0)


def report_products(rows: list[Row]) -> bool:
    sides = [min(int(row[name]) for name in "mnk") for row in rows]
    calls = list(zip(map(describe_product, rows), sides, strict=True))
    large = [call for call, side in calls if side >= LARGE_SIDE]
    worst = report_calls(f"Products, every side at least {LARGE_SIDE}", large)
    report_calls("Narrower products", [call for call, side in calls if side < LARGE_SIDE])
    return worst <= MAX_PRODUCT_ERROR


def report_attention(rows: list[Row]) -> bool:
    report_calls("Causal attention", list(map(describe_attention, rows)))
    return True


def report_steps(rows: list[Row]) -> bool:
    table = Table(
        "Model", "Tuning", "GPU", "Batch", "Length", "Measured, s", "Predicted, s", "Error"
    )
    holds = True
    for row in rows:
        if row["kernels"] != "eager":
            continue
        names = ("model", "tuning", "gpu", "batch", "length", "seconds")
        cells, seconds = [row[name] for name in names], predict_step(row)
        if seconds is None:
            cells += ["not planned", ""]
        else:
            error = seconds / float(row["seconds"]) - 1
            cells += [f"{seconds:.4g}", f"{error:+.1%}"]
            holds &= abs(error) <= MAX_STEP_ERROR
        table.add(*cells)
    table.print()
    return holds


REPORTS: dict[str, Callable[[list[Row]], bool]] = {
    "products": report_products,
    "attention": report_attention,
    "steps": report_steps,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", default=list(REPORTS), choices=REPORTS)
    args = parser.parse_args()
    files = {name: args.folder / f"{name}.csv" for name in args.only}
    if missing := [str(file) for file in files.values() if not file.is_file()]:
        parser.error(f"there is no {', '.join(missing)}")
    holds = [REPORTS[name](read(file)) for name, file in files.items()]
    sys.exit(not all(holds))


if __name__ == "__main__":
    main()
