"""Generates whole training runs from seeds, and compares each with the same run in eager.

    tools/run python -m bench.agreement.runs [--first 0] [--count 1000]

A run mixes optimizers, schedules, accumulation, clipping, a scaler, offload, two ranks, hooks,
checkpoints, unused outputs, carried state, changing shapes, freezing, evaluation and resuming.
Each step's memory is measured too: against eager's, against a size, and against `lowtide.plan`.
It prints each run that differs, and exits with 1 if there is one.
"""

import argparse
import itertools
import operator
import os
import random
import sys
import tempfile
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import spawn
from torch.utils._pytree import keystr, tree_flatten_with_path

import lowtide
from bench.agreement.training_run import FEATURES, Outcome, Run, is_possible, is_predictable, train
from lowtide._budgets import parse_size
from lowtide._run.account.watch import NEGLIGIBLE_BYTES
from lowtide._toolchain import extension

_TOLERANCE, _NOISE = 1e-3, 1e-6  # Of a tensor's norm, and for one that is all rounding.
_PREDICTION = 0.02


def draw(seed: int) -> Run:
    """Each feature has its plainest value two times in three, but the first four are even."""
    generator = random.Random(seed)
    while True:
        run = {
            name: generator.choice(
                values if n < 4 else (*values[1:], *values[:1] * (2 * len(values) - 2))
            )
            for n, (name, values) in enumerate(FEATURES.items())
        }
        if is_possible(run):
            return run


def list_missing_pairs(runs: Iterable[Run]) -> list[Any]:
    items = [(name, value) for name, values in FEATURES.items() for value in values]
    plain = {name: values[0] for name, values in FEATURES.items()}
    seen = {pair for run in runs for pair in itertools.combinations(run.items(), 2)}
    pairs = (pair for pair in itertools.combinations(items, 2) if pair[0][0] != pair[1][0])
    return [pair for pair in pairs if pair not in seen and is_possible(plain | dict(pair))]


def compare(seed: int, rank: int = 0) -> None:
    """Raises unless the run was planned, and ends as in eager."""
    run, known = draw(seed), len(lowtide.plans())
    torch.compiler.reset()
    with (
        warnings.catch_warnings(record=True) as said,
        torch._dynamo.config.patch(recompile_limit=64),
    ):
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", category=lowtide.UnplannedWarning)
        warnings.filterwarnings("always", "A step held .* passed its budget")
        warnings.filterwarnings("error", ".*fault of Lowtide's")
        eager, planned = (train(run, seed, rank, each) for each in (False, True))
        assert len(lowtide.plans()) > known, "no plan ran"
        if run["rows"] == max(FEATURES["rows"]):  # The others hold next to nothing.
            _check_memory(run, eager, planned, has_warned=bool(said))
    want, got = _flatten(eager.results), _flatten(planned.results)
    assert got.keys() == want.keys(), f"only one has {got.keys() ^ want.keys()}"
    for name, value in want.items():
        is_close = torch.is_tensor(value) and value.is_floating_point()
        limit = _TOLERANCE * float(value.nan_to_num(0, 0, 0).norm()) + _NOISE if is_close else 0
        torch.testing.assert_close(got[name], value, rtol=0, atol=limit, msg=f"{name} differs")


def _check_memory(run: Run, eager: Outcome, planned: Outcome, has_warned: bool) -> None:
    if run["budget"] == "auto":
        excess = max(map(operator.sub, planned.peaks, eager.peaks))
        assert excess <= NEGLIGIBLE_BYTES, f"it held {planned.peaks}, and eager {eager.peaks}"
    elif (size := parse_size(run["budget"])) is not None:
        is_kept = max(planned.peaks) <= size + NEGLIGIBLE_BYTES
        assert is_kept or has_warned, f"it held {planned.peaks} in silence"
    if is_predictable(run):
        plan = planned.predict()
        predicted, held = plan.peak_bytes - plan.library_bytes, planned.peaks[-1]
        if extension.runtime().has_own_products():  # The allocator sees oneDNN's share of the rest.
            predicted = min(max(held, predicted), plan.peak_bytes)
        assert abs(predicted - held) <= _PREDICTION * held, f"it held {held}, and not {predicted}"


def _flatten(results: dict[str, Any]) -> dict[str, Any]:
    return {keystr(path): value for path, value in tree_flatten_with_path(results)[0]}


def _work(rank: int, seeds: Sequence[int], folder: Path) -> None:
    """Two processes share the runs of one rank, and then take those of two together."""
    torch.set_num_threads(1)
    alone, together = ([s for s in seeds if draw(s)["ranks"] == ranks] for ranks in (1, 2))
    for seed in [*alone[rank::2], *together]:
        if together and seed == together[0]:
            dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
        try:
            compare(seed, rank if seed in together else 0)
        except Exception as error:
            print(f"Run {seed}, {draw(seed)}: {error!r:.400}", flush=True)
            (folder / f"{seed}.failed").touch()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="seed")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--ranks", type=int, choices=(1, 2), help="only the runs with this many")
    args = parser.parse_args()
    every = (s for s in itertools.count(args.first) if args.ranks in (None, draw(s)["ranks"]))
    seeds = list(itertools.islice(every, args.count))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        spawn(_work, (seeds, Path(folder)), nprocs=2)
        failures = len(list(Path(folder).glob("*.failed")))
    missing = list_missing_pairs(map(draw, seeds))
    print(f"{len(seeds) - failures} of {len(seeds)} runs agree with eager.")
    print(f"{len(missing)} pairs of features were in no run.", *missing[:5])
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
