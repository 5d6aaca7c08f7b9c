"""Runs the tests of test/python/cuda on the dry GPU, which must be loaded before PyTorch is."""

import subprocess
from pathlib import Path

import pytest

from bench.harness import dry_gpu


@pytest.mark.parametrize(("architecture", "part"), [(80, ""), (90, "test_attention.py")])
def test_on_the_dry_gpu(architecture, part, target):
    if target != "host":
        pytest.skip("has a target of its own")
    tests = Path(__file__).parent / "cuda" / part
    words = [*dry_gpu.command(architecture), "-m", "pytest", "-q", "--target=dry-cuda", tests]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout + done.stderr
