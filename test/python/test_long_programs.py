"""Random programs with windows, gathers and scans, in long regions of several sizes."""

import os
import random

import pytest

from long_programs import KINDS
from loops import Loops
from support import assert_same, compiled, run_step

FIRST, SEEDS = (
    int(os.environ.get(f"LOWTIDE_TEST_{n}", d)) for n, d in [("FIRST", 0), ("SEEDS", 6)]
)


@pytest.mark.parametrize("seed", range(FIRST, FIRST + SEEDS))
@pytest.mark.parametrize("kind", KINDS)
def test_long_program(kind, seed, monkeypatch, tmp_path, record_property):
    (net, x), (twin, _) = KINDS[kind](seed), KINDS[kind](seed)
    rng, loops = random.Random(seed), Loops(monkeypatch, tmp_path)
    loops.above(rng.choice([1500, 3000]), held=rng.choice([2000, 6000]))
    assert_same(run_step(compiled(twin), [x], {}), run_step(net, [x], {}), tolerance=1e-9)
    record_property("loops", loops.count)
    print("LOOPS", kind, seed, loops.count, net.names)
