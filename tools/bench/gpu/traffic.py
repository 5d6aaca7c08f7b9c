"""Count the launches of forward and backward, and the bytes that they move, beside Inductor's.

    tools/run python -m bench.gpu.traffic [MODEL ...] [--each]

Both run on the dry GPU as an H100, in bf16, with the loss in the graph. A kernel or a library call
moves each of its operands and results once, and a gather reads no more than it writes. Inductor's
kernels are generated but not compiled. Each stands for one launch, and for the bytes that Inductor
itself counts for it. The exit status is 1 if Lowtide has more of either.
"""

import argparse
import json
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch._inductor.config
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import lowtide
from bench.gpu.kernels import save_kernels
from bench.harness import dry_gpu
from bench.harness.contenders import forward
from bench.harness.published import MODELS
from bench.harness.tables import Table
from bench.harness.workloads import Workload

aten = torch.ops.aten

GATHERS = {aten.embedding, aten.gather, aten.index, aten.index_select}


class Tally(TorchDispatchMode):
    """The launches and bytes of each kernel and operator. As a mode, it adds the library calls."""

    def __init__(self) -> None:
        super().__init__()
        self.launches, self.bytes = Counter[str](), Counter[str]()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def add(self, name: str, launches: int, size: int) -> None:
        self.launches[name] += launches
        self.bytes[name] += size

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "lowtide":  # It is made of PyTorch's operators, and each is counted.
            with self:
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CUDA), *args, **kwargs)
        results: list[Any] = []
        if launches := dry_gpu.count_launches(lambda: results.append(op(*args, **kwargs))):
            given = [args, [value for name, value in kwargs.items() if name != "out"]]
            read, written = _list_bytes(given), _list_bytes(results)
            if op.overloadpacket in GATHERS:
                read[0] = min(read[0], written[0])
            elif op.overloadpacket in (aten.copy_, aten.fill_, aten.zero_):
                read[0] = 0
            elif op is aten.convolution_backward.default:  # One gradient needs only one of the two.
                read[1:3] = read[1] * args[-1][1], read[2] * args[-1][0]
            self.add(op.overloadpacket.__name__, launches, sum(read) + sum(written))
        return results[0]


def _list_bytes(values: object) -> list[int]:
    tensors = (value for value in tree_leaves(values) if isinstance(value, torch.Tensor))
    return [min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors]


def prepare(work: Workload, contender: str) -> Callable[[], None]:
    """Return forward and backward, compiled."""
    autocast = torch.autocast("cuda", work.autocast, enabled=work.autocast is not None)
    loss = autocast(forward(work, contender, loss_only=True))

    def step() -> None:
        loss().backward()
        work.model.zero_grad()

    work.model.train()
    step()
    return step


def count_inductor(work: Workload) -> Tally:
    tally, started = Tally(), list[tuple[str, int]]()

    def stand_in(_compiler: object, name: str, source: str, **_: object) -> SimpleNamespace:
        size = round(1e9 * float(re.findall(r"'kernel_num_gb': ([^,}]+)", source)[0]))
        return SimpleNamespace(run=lambda *_, **__: started.append((name, size)))

    with (
        torch._inductor.config.patch(benchmark_kernel=True, compile_threads=1),
        torch.compiler.config.patch(force_disable_caches=True),  # type: ignore[attr-defined]
        mock.patch.object(AsyncCompile, "triton", stand_in),
        mock.patch.object(PythonWrapperCodegen, "defines_triton_kernels_as_code", lambda _: False),
    ):
        step = prepare(work, "inductor")
    started.clear()
    with tally:
        launches = dry_gpu.count_launches(step)
    assert tally.launches.total() == launches, "a kernel of Inductor's was compiled"
    for name, size in started:
        tally.add(name, 1, size)
    return tally


def count_lowtide(work: Workload, budget: str) -> Tally:
    tally, step = Tally(), prepare(work, f"lowtide@{budget}")
    with torch.autograd.profiler.profile() as profile, tally:
        launches = dry_gpu.count_launches(step)
    (plan,) = lowtide.plans()
    with tempfile.TemporaryDirectory() as folder:
        sizes = {row["name"]: int(row["least_bytes"]) for row in save_kernels(plan, Path(folder))}
    assert profile.kineto_results is not None
    for name in (event.name() for event in profile.kineto_results.events()):
        if name.startswith("lowtide_"):
            tally.add(name, 1, sizes[name])
    assert tally.launches.total() == launches, "a launch is of no kernel and of no call"
    return tally


def measure(name: str, layers: int, contender: str) -> dict[str, tuple[int, int]]:
    with torch.device("cuda"):
        work = MODELS[name](layers)
    tally = count_inductor(work) if contender == "inductor" else count_lowtide(work, contender)
    return {kernel: (tally.launches[kernel], size) for kernel, size in tally.bytes.most_common()}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", help=f"by default, {', '.join(MODELS)}")
    parser.add_argument("--layers", type=int, default=2, help="of a ResNet, in each stage")
    parser.add_argument("--budget", default="auto")
    parser.add_argument("--each", action="store_true", help="list each kernel and operator too")
    parser.add_argument("--worker", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        print(json.dumps(measure(*args.worker)))
        return 0
    if unknown := set(args.models) - MODELS.keys():
        parser.error(f"there is no {unknown.pop()}; choose from {', '.join(MODELS)}")

    table = Table("Model", "Inductor's launches", "Lowtide's", "Inductor's GiB", "Lowtide's")
    holds = True
    for name in args.models or MODELS:
        totals = []
        for contender in "inductor", args.budget:
            found = dry_gpu.ask(90, "bench.gpu.traffic", [name, args.layers, contender])
            totals.append([sum(column) for column in zip(*found.values(), strict=True)])
            if args.each:
                each = Table(f"{name}, {contender}", "Launches", "MiB")
                for kernel, (count, size) in found.items():
                    each.add(kernel, count, f"{size / 2**20:,.1f}")
                each.print()
        launches, sizes = zip(*totals, strict=True)
        table.add(name, *launches, *(f"{size / 2**30:.2f}" for size in sizes))
        holds &= launches[1] <= launches[0] and sizes[1] <= sizes[0]
    table.print()
    return int(not holds)


if __name__ == "__main__":
    sys.exit(main())
