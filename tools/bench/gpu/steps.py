"""Time forward and backward on a real GPU beside the peers, and say where the time goes.

    tools/run python -m bench.gpu.steps MODEL [CONTENDER ...] [--each]

It prints a line of JSON for each contender, and with --each one more for each of its kernels.
harness/contenders.py lists the contenders. They share the model and take turns. The loss is in the
graph wherever it can be traced. The models of harness/published.py have two layers.

step_ms       the elapsed time of a step, in the fastest of several batches of steps
kernels_ms    the time of its kernels alone, which is less if the GPU waits for the host
predicted_ms  Lowtide's plan.seconds
peak_mib      the most that a step allocates, gradients included; planned_mib predicts it
error         the distance of all gradients from eager's, over their norm, unless the model draws
"""

import argparse
import json
import math
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
import torch._functorch.config
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

import lowtide
from bench.gpu.kernels import save_kernels
from bench.harness import published, turns
from bench.harness.clock import seconds
from bench.harness.contenders import forward
from bench.harness.workloads import WORKLOADS, Workload

LAYERS, CALLS, TURNS = 2, 3, 3
MODELS: dict[str, Callable[[], Workload]] = {
    **{name: partial(build, True) for name, build in WORKLOADS.items()},
    **{name: partial(build, LAYERS) for name, build in published.MODELS.items()},
}


def prepare(work: Workload, contender: str) -> Callable[[], list[Tensor]]:
    """Return forward and backward, which gives the gradients and leaves none behind."""
    autocast = torch.autocast("cuda", work.autocast, enabled=work.autocast is not None)
    loss = autocast(forward(work, contender, work.loss_traces))
    weights = list(work.model.train().parameters())

    def step() -> list[Tensor]:
        loss().backward()
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        for weight in weights:
            weight.grad = None
        return gradients

    return step


def compare(work: Workload, step: Callable[[], list[Tensor]]) -> dict[str, float]:
    state = torch.cuda.get_rng_state()
    wanted = prepare(work, "eager")()
    if not torch.equal(state, torch.cuda.get_rng_state()):
        return {}
    pairs = zip(step(), wanted, strict=True)
    norms = [torch.stack([torch.dist(a, b), b.norm()]).float() for a, b in pairs]
    distance, norm = torch.stack(norms).norm(dim=0)
    return {"error": round(float(distance / norm), 4)}


def time_kernels(step: Callable[[], object]) -> tuple[Counter[str], Counter[str]]:
    """The launches of each kernel in a step, and its nanoseconds."""
    with profile(activities=[ProfilerActivity.CUDA]) as found:
        seconds(step)
    assert found.profiler is not None
    launches, times = Counter[str](), Counter[str]()
    for event in found.profiler.kineto_results.events():
        if event.device_type().name == "CUDA":
            launches[event.name()] += 1
            times[event.name()] += event.duration_ns()
    return launches, times


def list_own_kernels(plans: list[lowtide.Plan]) -> dict[str, dict[str, str]]:
    """Nothing unless there is one plan, since each numbers its kernels from zero."""
    if len(plans) != 1:
        return {}
    with tempfile.TemporaryDirectory() as folder:
        return {row["name"]: row for row in save_kernels(plans[0], Path(folder))}


class Contender:
    """One way to run the model. Making it takes the first step."""

    def __init__(self, work: Workload, name: str, lists_kernels: bool) -> None:
        known = len(lowtide.plans())
        self.work, self.name, self.step = work, name, prepare(work, name)
        self.first, self.fastest = seconds(self.step), math.inf
        self.plans = lowtide.plans()[known:]
        torch.cuda.empty_cache()
        self.own = list_own_kernels(self.plans) if lists_kernels else None

    def take_turn(self) -> None:
        self.step()
        self.fastest = min(self.fastest, seconds(self.step, calls=CALLS))

    def describe(self) -> Iterator[dict[str, object]]:
        torch.cuda.reset_peak_memory_stats()
        launches, times = time_kernels(self.step)
        row: dict[str, object] = {
            "contender": self.name,
            "first_s": round(self.first, 1),
            "step_ms": round(1e3 * self.fastest, 2),
            "kernels_ms": round(times.total() / 1e6, 2),
            "launches": launches.total(),
            "peak_mib": (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) >> 20,
        }
        if self.plans:
            row["predicted_ms"] = round(1e3 * sum(plan.seconds for plan in self.plans), 2)
            row["planned_mib"] = sum(plan.peak_bytes for plan in self.plans) >> 20
        yield row | compare(self.work, self.step)
        if self.own is None:
            return
        for name, time in times.most_common():
            row = {"kernel": name[:160], "launches": launches[name], "us": round(time / 1e3)}
            if own := self.own.get(name):
                rate = launches[name] * int(own["least_bytes"]) / time
                row |= {"family": own["family"], "gb_per_s": round(rate)}
            yield row


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("contenders", nargs="*", default=["eager", "inductor", "lowtide"])
    parser.add_argument("--each", action="store_true", help="list each kernel too")
    args = parser.parse_args()
    torch.manual_seed(0)
    with torch.device("cuda"):
        work = MODELS[args.model]()
    # Or the activations would wait on the GPU, which others share, while backward compiles.
    torch._functorch.config.force_non_lazy_backward_lowering = True
    contenders = [Contender(work, name, args.each) for name in args.contenders]
    turns.wait()
    for contender in contenders * TURNS:
        contender.take_turn()
    for contender in contenders:
        for row in contender.describe():
            print(json.dumps({"model": args.model} | row), flush=True)


if __name__ == "__main__":
    main()
