"""`cmake --install` gives a package for other projects. tools/check-install tries the wheel."""

import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(not (ROOT / "build/LowtideConfig.cmake").exists(), reason="needs a full build")
def test_another_project_runs_the_passes(tmp_path):
    for arguments in (
        ["--install", ROOT / "build", "--prefix", "prefix"],
        ["-S", ROOT / "test/Install", "-B", "build", f"-DCMAKE_PREFIX_PATH={tmp_path}/prefix"],
        ["--build", "build"],
    ):
        subprocess.run(["cmake", *arguments], cwd=tmp_path, check=True)
    graph = ROOT / "test/Runtime/Inputs/version-1.mlir"
    peak = int(subprocess.check_output([tmp_path / "build/print-peak", graph]))
    plan = subprocess.check_output(
        [tmp_path / "prefix/bin/lowtide-opt", graph, "--tide-plan=budget=min"], text=True
    )
    assert f"peak_bytes = {peak} " in plan and peak > 0
