"""A seeded sample of the OpInfo and ModuleInfo entries. `bench.agreement.sweep` runs them all."""

import json
import os
import subprocess
import sys

import pytest

ENTRIES = 12

SABOTAGE = """
import torch
from bench.agreement import sweep_checks
from lowtide._run.account import watch
from lowtide._ops import workspaces
from lowtide._emit.lowerings import pointwise

def check(name, column):
    print(sweep_checks.check(name)[column])

pointwise.register_simple("tanh_backward", lambda tangent, y: tangent)
check("tanh", "values")
check("nonzero_static", "peak")
workspaces.Workspaces.attach = lambda self, node, **_: node
check("nonzero_static", "peak")
watch.Watcher.find_limit = lambda *_: None
check("nonzero_static", "peak")
"""


def run(*arguments):
    path = os.pathsep.join(sys.path)
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )


def test_a_sample_agrees_with_eager_and_keeps_its_least_budget(tmp_path, target):
    results, sizes = tmp_path / "results", ["--peaks"] if target == "host" else []
    options = ["--pick", ENTRIES, "--target", target, "--results", results, *sizes]
    done = run("-m", "bench.agreement.sweep", *options)
    assert done.returncode == 0, done.stdout + done.stderr
    checks = [json.loads(line) for line in results.read_text().splitlines()]
    assert len(checks) == 2 * ENTRIES
    assert sum(check["values"] == "agrees" for check in checks) > ENTRIES
    assert target != "host" or sum("peak" in check for check in checks) > ENTRIES


def test_the_sweep_finds_a_wrong_gradient_and_a_passed_budget(target):
    if target != "host":
        pytest.skip("measures the host's allocator")
    done = run("-c", SABOTAGE)
    outcomes = ["differs", "keeps its budget", "passes it and warns", "passes it silently"]
    assert done.stdout.splitlines() == outcomes, done.stderr
