"""Where a step's time goes, by operator, in eager, Inductor and Lowtide.

    tools/run python -m bench.speed.operators WORKLOAD [CONTENDER ...]

Generated kernels are one row, and Lowtide's are also listed by name. Bytes are those that kernels
and library calls read and write, as each compiler counts them.
"""

import argparse
import re
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._inductor import config, metrics

import lowtide
from bench.harness.contenders import forward
from bench.harness.tables import Table
from bench.harness.untuned import UNTUNED
from bench.harness.workloads import WORKLOADS
from bench.speed.untuned import find_loss

PRODUCTS = re.compile(r"aten::(mm|addmm|bmm|baddbmm)$")
GENERATED = re.compile(r"lowtide_\d|graph_\d+_cpp_fused|cpp_fused")
ROWS = 14


def classify(name: str) -> str:
    if PRODUCTS.match(name):
        return "matrix products"
    if GENERATED.match(name):
        return "generated kernels"
    return next((kind for kind in ("convolution", "attention") if kind in name), name)


def prepare(workload: str, contender: str) -> tuple[torch.nn.Module, Callable[[], Any]]:
    """The model, and a function that gives its loss."""
    if workload in WORKLOADS:
        work = WORKLOADS[workload](False)
        model, inputs, loss = work.model, work.inputs, forward(work, contender, loss_only=False)
    else:
        model, inputs = UNTUNED[workload]()
        compiled = torch.compile(find_loss, backend=contender, disable=contender == "eager")
        loss = partial(compiled, model, inputs)
    with torch.no_grad():  # A classifier changes its configuration in its first call.
        model.train()(**inputs)
    return model, loss


def profile(workload: str, contender: str, bf16: bool) -> tuple[Counter[str], str]:
    """Milliseconds by operator, and a line on the traffic."""
    torch.compiler.reset()
    metrics.reset()
    model, loss = prepare(workload, contender)
    loss = torch.autocast("cpu", torch.bfloat16, enabled=bf16)(loss)
    loss().backward()
    model.zero_grad()
    with torch.autograd.profiler.profile() as profiler:
        loss().backward()
    events = profiler.key_averages()
    times = Counter({event.key: round(event.self_cpu_time_total / 1e3) for event in events})
    launches = sum(
        event.count
        for event in events
        if classify(event.key) in ("matrix products", "generated kernels")
    )
    if contender == "eager":
        return times, ""
    moved = metrics.num_bytes_accessed if "inductor" in contender else lowtide_bytes()
    return times, f"{contender}: {launches:,} kernels and products, {moved / 2**30:.2f} GiB moved"


def lowtide_bytes() -> int:
    return lowtide.plans()[-1]._require_source().report.moved_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=[*WORKLOADS, *UNTUNED])
    parser.add_argument("contenders", nargs="*", default=["eager", "inductor", "lowtide"])
    parser.add_argument("--bf16", action="store_true", help="under autocast")
    args = parser.parse_args()
    # Inductor names its kernels and counts its bytes only on request, and not from its cache.
    config.cpp.enable_kernel_profile, config.fx_graph_cache = True, False
    torch._logging.set_logs(inductor_metrics=True)  # type: ignore[attr-defined]
    found = {name: profile(args.workload, name, args.bf16) for name in args.contenders}

    columns = [Counter[str]() for _ in found]
    for column, (times, _) in zip(columns, found.values(), strict=True):
        for name, milliseconds in times.items():
            column[classify(name)] += milliseconds
    table = Table("Milliseconds", *found)
    for name, _ in sum(columns, Counter[str]()).most_common(ROWS):
        table.add(name, *(column[name] for column in columns))
    table.add("All", *(column.total() for column in columns))
    table.print()
    for times, traffic in found.values():
        kernels = [f"{n} {ms}" for n, ms in times.most_common() if re.match(r"lowtide_\d", n)]
        print(traffic, *kernels[:6], sep="\n  ", end="\n" if traffic else "")


if __name__ == "__main__":
    main()
