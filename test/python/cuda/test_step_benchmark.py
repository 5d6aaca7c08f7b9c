"""`bench.gpu.steps`, which only a real GPU can time."""

import torch

from bench.gpu import steps
from bench.harness.workloads import Workload
from support import mlp

CPU = [torch.profiler.ProfilerActivity.CPU]


def test_it_holds_a_step_to_its_plan_and_rates_its_kernels(target, monkeypatch):
    monkeypatch.delenv("LOWTIDE_CHECK", raising=False)
    if target == "dry-cuda":  # CUDA's profiler needs a real driver.
        monkeypatch.setattr(
            steps, "profile", lambda activities: torch.profiler.profile(activities=CPU)
        )
    inputs = {"input": torch.randn(8192, 256)}
    work = Workload(mlp(2, 256), inputs, [], lambda out: out.square().mean())
    contender = steps.Contender(work, "lowtide", lists_kernels=True)
    contender.take_turn()
    row, *kernels = contender.describe()
    assert 0 < row["peak_mib"] <= row["planned_mib"] and row["step_ms"] > 0
    assert {"map", "rows", "columns"} <= {each["family"] for each in contender.own.values()}
    if target == "cuda":
        assert row["error"] < 1e-3 and any(each.get("gb_per_s") for each in kernels)
