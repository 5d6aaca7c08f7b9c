"""Measure a GPU's link to the host, and check and time a step that keeps all it can there.

    tools/run python -m bench.gpu.link

It prints a line of JSON for each case, and raises if the offloaded step's losses are not those of
the same step without offload.
"""

import copy
import json
from functools import partial

import torch

import lowtide
from bench.harness import turns
from bench.harness.clock import seconds
from bench.harness.configs import llama
from lowtide._fit import hub
from lowtide._run.updates import pinned
from lowtide._toolchain import targets

BYTES, STEPS = 2**29, 4


def measure_link() -> None:
    host = pinned.Host(targets.for_device(torch.device("cuda", 0), False))
    near = torch.empty(2, BYTES, dtype=torch.uint8, device="cuda")
    far = host.pin_like(near)
    send, fetch = (far[0], near[0], True), (near[1], far[1], False)

    def move(copies: list[tuple[torch.Tensor, torch.Tensor, bool]]) -> None:
        for transfer in [host.link.start(*each) for each in copies]:
            host.link.wait(transfer)

    for name, copies in ("to the host", [send]), ("from it", [fetch]), ("both", [send, fetch]):
        rate = len(copies) * BYTES / seconds(partial(move, copies), calls=2, tries=3)
        print(json.dumps({"case": name, "gb_per_s": round(rate / 1e9, 1)}), flush=True)


def main() -> None:
    with torch.device("cuda"):
        model = hub.describe(llama(1024, 4096, 4, 16, ties=True)).build(torch.bfloat16, 0, None)
        ids = torch.randint(128256, (1, 8192))
    moved = {"host_budget": "8GiB", "offload": ("optimizer", "weights")}
    runs = {}
    for name, options in ("on the device", {}), ("offloaded", moved):
        twin = copy.deepcopy(model)
        optimizer = torch.optim.AdamW(twin.parameters(), lr=1e-3)
        step = lowtide.train_step(twin, optimizer, budget="min", **options)  # type: ignore[arg-type]
        train = partial(step, input_ids=ids, labels=ids)
        runs[name] = train, torch.stack([train() for _ in range(STEPS)]), lowtide.plans()[-1]
    torch.testing.assert_close(runs["offloaded"][1], runs["on the device"][1], rtol=2e-2, atol=0)

    turns.wait()
    measure_link()
    for name, (train, _, plan) in runs.items():
        figures = {"seconds": seconds(train, calls=1, tries=3), "predicted": plan.seconds}
        sizes = {"peak_mib": plan.peak_bytes >> 20, "host_mib": plan.host_bytes >> 20}
        print(json.dumps({"case": name} | figures | sizes), flush=True)


if __name__ == "__main__":
    main()
