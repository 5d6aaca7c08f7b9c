"""Random programs with windows, gathers and scans, in long regions of several sizes."""

import os
import random

import pytest

from long_programs import KINDS
from loops import Loops
from support import assert_same, compiled, run_step


@pytest.fixture(scope="module")
def streamed():
    """Whether each program ran a loop. A sample in which most do not is no test of streaming."""
    flags = []
    yield flags
    assert len(flags) < 8 or sum(flags) > len(flags) / 2


@pytest.mark.parametrize("seed", range(int(os.environ.get("LOWTIDE_TEST_SEEDS", "6"))))
@pytest.mark.parametrize("kind", KINDS)
def test_long_program(kind, seed, streamed, monkeypatch, tmp_path, record_property):
    (net, x), (twin, _) = KINDS[kind](seed), KINDS[kind](seed)
    rng, loops = random.Random(seed), Loops(monkeypatch, tmp_path)
    loops.above(rng.choice([1500, 3000]), held=rng.choice([2000, 6000]))
    assert_same(run_step(compiled(twin), [x], {}), run_step(net, [x], {}), tolerance=1e-9)
    record_property("loops", loops.count)
    streamed.append(loops.count > 0)
