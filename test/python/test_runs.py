"""A sample of the generated training runs. As for users, calibration is on and checking is off."""

import subprocess
import sys

import pytest

from bench.agreement import runs


@pytest.fixture(autouse=True)
def as_a_user(target, monkeypatch):
    if target != "host":
        pytest.skip("a run picks its own target")
    for name in ("LOWTIDE_CALIBRATE", "LOWTIDE_CHECK"):
        monkeypatch.delenv(name)


@pytest.mark.parametrize("seed", [seed for seed in range(30) if runs.draw(seed)["ranks"] == 1])
def test_a_run_ends_as_in_eager(seed):
    runs.compare(seed)


def test_runs_of_two_ranks_end_as_in_eager(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    words = [sys.executable, "-m", runs.__name__, "--ranks=2", "--count=4"]
    done = subprocess.run(words, capture_output=True, text=True, timeout=900)
    assert "4 of 4 runs agree" in done.stdout, done.stdout + done.stderr[-4000:]


def test_a_thousand_runs_have_every_pair_of_features():
    assert runs.list_missing_pairs(map(runs.draw, range(1000))) == []
