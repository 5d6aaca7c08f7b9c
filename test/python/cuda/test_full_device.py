"""A job that is said to fit trains, on a dry GPU that has no more memory than that."""

import gc
from functools import partial

import pytest
import torch

import lowtide
from bench.gpu import long_run
from bench.harness import dry_gpu
from lowtide._run.account import recovery
from support import compiled, mlp

MIB = 2**20

pytestmark = pytest.mark.filterwarnings("error:The GPU ran out of memory")


@pytest.fixture(autouse=True)
def empty_device(target):
    if target != "dry-cuda":
        pytest.skip("changes the size of the device")
    gc.collect()


class Job:
    def __init__(self, rows=16384, optimizer=torch.optim.AdamW, **options):
        self.model, self.x = mlp(8, 1024), torch.randn(rows, 1024)
        self.optimizer = optimizer(self.model.parameters())
        self.loss = compiled(self.find_loss, **options)

    def find_loss(self):
        return self.model(self.x).square().mean()

    def train(self, steps=3):
        for _ in range(steps):
            self.loss().backward()
            with torch.device("cpu"):  # Or PyTorch 2.11 counts its steps on the dry GPU.
                self.optimizer.step()
            self.optimizer.zero_grad()

    def predict(self, **options):
        loss = lambda out: out.square().mean()  # noqa: E731
        return lowtide.plan(self.model, [self.x], loss=loss, optimizer=self.optimizer, **options)


def test_auto_leaves_room_for_the_optimizers_state():
    job = Job()
    roomy = job.predict()
    with dry_gpu.capacity(roomy.total_bytes - roomy.breakdown["optimizer"] // 2):
        job.train()
    plan = lowtide.plans()[-1]
    assert plan.fits and plan.peak_bytes < roomy.peak_bytes and plan.reserve_bytes > 0


def test_auto_leaves_no_room_for_state_that_will_not_come():
    job = Job(optimizer=torch.optim.SGD)
    roomy = job.predict()
    with dry_gpu.capacity(int(1.05 * roomy.total_bytes) + 64 * MIB):
        job.train()
    assert lowtide.plans()[-1].peak_bytes == roomy.peak_bytes


@pytest.mark.parametrize("fused", [True, None])
@pytest.mark.parametrize("rows", [64, 16384])
def test_the_predicted_total_is_enough_and_no_more(rows, fused):
    job = Job(rows, partial(torch.optim.AdamW, fused=fused), budget="lean")
    plan = job.predict(budget="lean", device="a100-80gb")
    allocated, _ = dry_gpu.measure(job.train)
    assert allocated == pytest.approx(plan.total_bytes, rel=0.03)


def test_the_reserve_is_three_percent_of_a_small_card_and_capped_on_a_large_one():
    job = Job(64)
    small, large = job.predict(device="10GiB"), job.predict(device="80GiB")
    assert (small.reserve_bytes, large.reserve_bytes) == (int(0.03 * 10 * 2**30), 1536 * MIB)
    assert not job.predict(device=small.total_bytes + MIB).fits


@pytest.mark.parametrize("is_foreseen", [True, False])
def test_auto_plans_lower_when_memory_goes_missing(is_foreseen, monkeypatch):
    if not is_foreseen:
        monkeypatch.setattr(recovery, "_LEAST_CHECKED", 2**62)
    job, steps = Job(), []
    job.optimizer.register_step_post_hook(lambda *_: steps.append(None))
    allocated, _ = dry_gpu.measure(job.train)
    before = lowtide.plans()[-1].peak_bytes
    earlier = torch.cuda.memory_stats()["num_ooms"]
    with dry_gpu.capacity(allocated - before // 3):
        with pytest.warns(RuntimeWarning, match="goes on with a plan of"):
            job.train(2)
        failures = torch.cuda.memory_stats()["num_ooms"]
        job.train(2)
    assert torch.cuda.memory_stats()["num_ooms"] == failures and len(steps) == 7
    assert lowtide.plans()[-1].peak_bytes < before * 2 // 3
    assert (failures == earlier) == is_foreseen


def test_a_budget_of_the_users_own_is_not_lowered():
    job = Job(budget="8GiB")
    allocated, _ = dry_gpu.measure(job.train)
    with dry_gpu.capacity(allocated // 2), pytest.raises(torch.OutOfMemoryError):
        job.train()


def test_a_short_form_of_the_long_run():
    run = long_run.train("auto", steps=40, evaluate_every=8, layers=1)
    assert run.compiles <= 3 and run.growth < 1.01 and run.failed_at is None
