"""Stacks of experts that stay on the host, under an emulator that delays every copy."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lowtide
import support
from loops import Loops
from lowtide._verify.models import Mixture

pytestmark = pytest.mark.cuda_executor


def find_loss(output):
    return output.square().mean()


@pytest.mark.parametrize(
    ("rank", "more"), [(0, {}), (4, {}), (0, {"accumulate": 2, "max_grad_norm": 0.1})]
)
def test_experts_move_one_at_a_time(rank, more, monkeypatch, tmp_path):
    (loops := Loops(monkeypatch, tmp_path)).above(2**15 if rank else 0)
    model = nn.Sequential(*(Mixture(128, 512, rank=rank) for _ in range(2)))
    twin, x, calls = copy.deepcopy(model), torch.randn(200, 128), more.get("accumulate", 1)
    optimizer, other = (torch.optim.SGD(m.parameters(), lr=0.1) for m in (model, twin))
    options = support.DEFAULTS | {"host_budget": "1GiB", "budget": "min", "offload": "weights"}
    step = lowtide.train_step(twin, other, loss=find_loss, **options | more)
    for _ in range(2):
        for _ in range(calls):
            (find_loss(model(x)) / calls).backward()
            step(x)
        nn.utils.clip_grad_norm_(model.parameters(), more.get("max_grad_norm", torch.inf))
        optimizer.step()
        optimizer.zero_grad()
    assert_close(twin.state_dict(), model.state_dict(), rtol=1e-4, atol=1e-5)
    assert b"grouped_mm_remote" in loops.programs
    assert (b"grouped_outer_remote" in loops.programs) == (not rank)
