"""Runs the tests of test/python/cuda on the dry GPU, which must be loaded before PyTorch is."""

import subprocess
from pathlib import Path

import pytest

from bench.harness import dry_gpu

FILES = {
    80: ("attention", "allocator", "full_device", "kernels", "enclosed_kernels", "libraries"),
    90: ("attention",),
}


@pytest.mark.parametrize(
    ("architecture", "name"), [(sm, name) for sm, names in FILES.items() for name in names]
)
def test_on_the_dry_gpu(architecture, name, target):
    if target != "host":
        pytest.skip("has a target of its own")
    tests = Path(__file__).parent / "cuda" / f"test_{name}.py"
    words = [*dry_gpu.command(architecture), "-m", "pytest", "-q", "--target=dry-cuda", tests]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout + done.stderr
