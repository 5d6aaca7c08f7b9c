"""Two real processes under torchrun, with gloo on loopback. ranks.py compares the gradients."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tiny_trainers import save_model


def run_ranks(script, target, folder, *args):
    """What each rank has found."""
    if target != "host":
        pytest.skip("gloo runs on the host")
    launcher = "torch.distributed.run --nproc-per-node=2 --rdzv-backend=c10d"
    loopback = "--rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    path = Path(__file__).with_name(script)
    done = subprocess.run(
        [sys.executable, "-m", *launcher.split(), *loopback.split(), path, folder, *args],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def test_attach_on_two_ranks(tmp_path, target):
    """The ranks have different budgets, and batches of different lengths."""
    settings = {"bf16": False, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    smoothed = {"label_smoothing_factor": 0.1, "loss_type": "nll"}
    model = save_model(tmp_path / "model")
    jobs = {
        "DistributedDataParallel": {
            "model": model,
            "settings": settings | smoothed | {"ddp_find_unused_parameters": True},
        },
        "FSDPLlamaForCausalLM": {
            "model": model,
            "settings": settings | {"fsdp": True},
            "resumes": True,
        },
    }
    ranks = run_ranks("trainer_ranks.py", target, tmp_path, json.dumps(jobs))
    for name, found in (item for rank in ranks for item in rank.items()):
        eager, planned = found["eager"], found["planned"]
        assert planned["wrapper"] == name and found["error"] < 1e-5
        assert planned["losses"] == pytest.approx(eager["losses"], 1e-5)
        assert planned["evaluations"] == pytest.approx(eager["evaluations"], 1e-5)
        assert (
            planned["collectives"] == eager["collectives"] == ranks[0][name]["eager"]["collectives"]
        )
        assert planned["peak"] < eager["peak"] / 3 and min(found["shares"]) > 0.95


def test_two_ranks(tmp_path, target):
    ranks = run_ranks("ranks.py", target, tmp_path)
    assert ranks[0].pop("own plans") == ranks[1].pop("own plans")
    for found in ranks:
        collectives = found.pop("collectives")
        assert collectives["order"] == collectives["eager"] and len(collectives["order"]) == 5
        split = found.pop("tensor parallel")
        assert split["peak"] < split["eager"] / 2
        assert found.pop("early") == [9, 9, 0]  # A block that runs twice holds every update back.
        assert found.pop("one is short") == 9  # Both ranks measure the norm in a first backward.
        for name, case in found.items():
            assert max(case["peaks"]) < 0.8 * min(case["eager"]), name
            # Backward still has work to do after the first gradients have left.
            assert "run" in case["order"][case["order"].index("send") :], name
        assert max(found["ddp within a size"]["peaks"]) <= 20 * 2**20
