"""Every plan on the frontier is the one that it is said to be, and gives the same gradients."""

import copy
import itertools
import os
import random

import pytest
import torch
from torch import nn

import lowtide
from lowtide._toolchain import compiler
from support import assert_agrees, assert_same, compiled, leaf, mlp, run_step


def spread(frontier, count):
    return [frontier[(len(frontier) - 1) * index // (count - 1)] for index in range(count)]


def test_one_search_serves_other_budgets_and_explanations(tmp_path, monkeypatch):
    def run_child(graph, flags, descriptor):
        is_known = os.fstat(descriptor).st_size > 0
        searched.append(not is_known)
        return original(graph, flags, descriptor)

    def find_plan(budget):
        torch.compiler.reset()
        compiled(model, budget=budget)(leaf(512, 32))
        return lowtide.plans()[-1]

    model, searched, original = mlp(2), [], compiler._run_child
    monkeypatch.setenv("LOWTIDE_CACHE_DIR", str(tmp_path / "shared"))
    monkeypatch.setattr(compiler, "_run_child", run_child)
    with pytest.raises(lowtide.BudgetError):
        find_plan(1)
    fastest, least = find_plan("auto"), find_plan("min")
    assert least.peak_bytes < fastest.peak_bytes and least.explain()
    assert len(searched) >= 4 and sum(searched) == 1
    monkeypatch.setenv("LOWTIDE_CACHE_DIR", str(tmp_path / "empty"))
    assert find_plan("min").frontier == least.frontier and searched[-1]
    [program] = (tmp_path / "empty").glob("*.program")
    assert program.read_bytes() == (tmp_path / "shared" / program.name).read_bytes()


def test_each_budget_picks_a_point_of_one_frontier():
    model, x = mlp(4, 32), leaf(512, 32)

    def plan_for(budget):
        torch.compiler.reset()
        compiled(model, budget=budget)(x)
        return lowtide.plans()[-1]

    auto = plan_for("auto")
    assert len(auto.frontier) > 4
    for faster, smaller in itertools.pairwise(auto.frontier):
        assert faster.peak_bytes > smaller.peak_bytes
        assert 0 < faster.seconds < smaller.seconds
    assert (auto.peak_bytes, auto.seconds) in auto.frontier
    assert auto.seconds <= 1.02 * auto.frontier[0].seconds
    for point in spread(auto.frontier, 4):
        plan = plan_for(point.peak_bytes)
        assert ((plan.peak_bytes, plan.seconds), plan.frontier) == (point, auto.frontier)
    assert plan_for("min").peak_bytes == auto.frontier[-1].peak_bytes


class Stateful(nn.Module):
    """Draws random numbers, updates statistics, and overwrites a buffer that it has read."""

    def __init__(self):
        super().__init__()
        self.mix, self.norm, self.dropout = nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Dropout(0.3)
        self.register_buffer("shift", torch.randn(32))

    def forward(self, x):
        y = self.mix((x + self.shift).tanh() * torch.rand_like(x))
        self.shift.add_(1)
        return x + self.dropout(self.norm(y)).sin()


@pytest.mark.parametrize("rng", ["counter", "eager"])
def test_recomputation_repeats_no_draw_and_no_effect(rng):
    model, x = nn.Sequential(*(Stateful() for _ in range(4))), leaf(256, 32)

    def step(budget):
        torch.compiler.reset()
        return run_step(compiled(copy.deepcopy(model), budget=budget, rng=rng), [x], {})

    fastest = step("1GiB")
    if rng == "eager":
        assert_same(fastest, run_step(copy.deepcopy(model), [x], {}))
    frontier = lowtide.plans()[0].frontier
    assert len(frontier) >= 4
    for point in spread(frontier, 4)[1:]:
        assert_same(step(point.peak_bytes), fastest)


class Attention(nn.Module):
    """Backward's products read the results of dropout, which its kernels can make again."""

    def __init__(self):
        super().__init__()
        self.qkv, self.dropout, self.mlp = nn.Linear(16, 48), nn.Dropout(0.3), mlp(1, 16, 0.3)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        x = x + self.dropout((q @ k.mT / 4).softmax(-1)) @ v
        return x + self.mlp(x)


def test_backwards_kernels_redraw_the_masks_of_forward():
    model, x = nn.Sequential(*(Attention() for _ in range(3))), leaf(4, 96, 16)

    def step(budget):
        torch.compiler.reset()
        return run_step(compiled(copy.deepcopy(model), budget=budget), [x], {})

    fastest = step("1GiB")
    for point in spread(lowtide.plans()[0].frontier, 4)[1:]:
        assert_same(step(point.peak_bytes), fastest)


class Tangle(nn.Module):
    """Layers that read any earlier results, through views, and share a few weights."""

    def __init__(self, seed):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))
        rng = random.Random(seed)
        self.steps = [
            (rng.randrange(5), rng.randrange(3), rng.randrange(count)) for count in range(1, 15)
        ]

    def forward(self, x):
        values = [x]
        for kind, layer, skip in self.steps:
            y, other = self.layers[layer](values[-1]), values[skip]
            if kind == 0:
                y = y.softmax(-1) + other
            elif kind == 1:
                y = torch.cat(y.chunk(2, -1)[::-1], -1) * other.tanh()
            elif kind == 2:
                y = y.mul_(other.sigmoid()).sort(-1)[0]
            elif kind == 3:
                y = nn.functional.layer_norm(y.mT.contiguous().view(y.shape) + other, [16])
            else:
                y = y @ (other.mT @ y / len(y)).tanh()
            values.append(y)
        return values[-1], values[len(values) // 2]


@pytest.mark.parametrize("seed", range(4))
def test_tangled_models_agree_with_eager_along_the_frontier(seed):
    x = leaf(96, 16)
    assert_agrees(Tangle(seed), x, budget="min", tolerance=5e-4)
    for point in spread(lowtide.plans()[0].frontier, 4)[1:3]:
        torch.compiler.reset()
        assert_agrees(Tangle(seed), x, budget=point.peak_bytes, tolerance=5e-4)
        assert lowtide.plans()[-1].peak_bytes == point.peak_bytes
