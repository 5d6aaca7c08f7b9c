"""Two real processes under torchrun, with gloo on loopback. ranks.py compares the gradients."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


def test_two_ranks(tmp_path, target):
    if target != "host":
        pytest.skip("gloo runs on the host")
    launcher = "torch.distributed.run --nproc-per-node=2 --rdzv-backend=c10d"
    loopback = "--rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    script = Path(__file__).with_name("ranks.py")
    done = subprocess.run(
        [sys.executable, "-m", *launcher.split(), *loopback.split(), script, tmp_path],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    for rank in range(2):
        found = json.loads((tmp_path / f"{rank}.json").read_text())
        collectives = found.pop("collectives")
        assert collectives["order"] == collectives["eager"] and len(collectives["order"]) == 5
        split = found.pop("tensor parallel")
        assert split["peak"] < split["eager"] / 2
        assert found.pop("early") == [9, 9, 0]  # A block that runs twice holds every update back.
        for name, case in found.items():
            assert max(case["peaks"]) < 0.8 * min(case["eager"]), name
            # Backward still has work to do after the first gradients have left.
            assert "run" in case["order"][case["order"].index("send") :], name
        assert max(found["ddp within a size"]["peaks"]) <= 20 * 2**20
