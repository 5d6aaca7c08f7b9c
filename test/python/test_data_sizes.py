"""Sizes that depend on data: one plan serves every count, or else the graph breaks there."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowtide
from lowtide._torch import tracer
from support import assert_same, assert_same_gradients, compiled, leaf, memory_use, run_step

WEIGHT = torch.linspace(-1, 1, 36, device="cpu").view(6, 6).sin()


def count(mask):
    return mask.nonzero().shape[0]


def assign(x, mask):
    y = x.clone()
    y[mask != 0] = x[mask != 0].tanh()
    return y


def select_twice(x, mask):
    y = x[mask]
    return y[y[:, 0] > 0].exp()


def branch_ahead_of_loop(x, mask):
    rows = mask.nonzero()
    for _ in range(2):
        x = x.sin() if rows.numel() else x.cos()
    return x


PLANNED = {
    "rows": lambda x, m: (x[m] @ WEIGHT.to(x)).tanh(),
    "loss": lambda x, m: F.cross_entropy(x[m != 0], x.argmax(1)[m != 0]),
    "mean": lambda x, m: x.view(-1, 2, 3)[m[:, None].repeat(1, 2)].mean(),
    "elements": lambda x, m: x.masked_select(m[:, None]).softmax(0),
    "unique": lambda x, m: x[(m.cumsum(0) // 2).unique()].sin(),
    "unread": lambda x, m: x[: count(m)].sum() * torch.arange(count(m)).sum() + x.cos(),
    "derived": lambda x, m: (x / max(count(m), 1), x[m][1:].sin()),
    "assigned": assign,
    "nested": select_twice,
}
BROKEN = {
    "branch": branch_ahead_of_loop,
    "unbounded": lambda x, m: x.repeat_interleave(m.long(), 0).sin(),
    "squeeze": lambda x, m: x[m.nonzero().squeeze()].sin(),
    "broadcast": lambda x, m: x[m] + x[torch.arange(len(x)) == 2],
    "backward": lambda x, m: x[m].cumsum(0),
}


def assert_agrees_at(function, counts, rows=40, dynamic=None, **options):
    planned = compiled(function, dynamic, **options)
    for number in counts:
        length = rows + (number % 3 if dynamic else 0)
        args = leaf(length, 6), torch.randperm(length) < number
        assert_same(run_step(planned, args, {}), run_step(function, args, {}))


def assert_one_plan():
    assert not tracer.breaks
    assert [plan.unplanned_reason for plan in lowtide.plans()] == [None]


@pytest.mark.parametrize("name", PLANNED)
def test_one_plan_serves_every_count(name):
    assert_agrees_at(PLANNED[name], [17, 0, 1, 40], budget="min")
    assert_one_plan()


def test_the_bound_follows_a_symbolic_input():
    assert_agrees_at(PLANNED["loss"], [17, 0, 1, 50], dynamic=True)
    assert_one_plan()


@pytest.mark.parametrize("name", BROKEN)
def test_what_cannot_be_planned_breaks_the_graph(name):
    assert_agrees_at(BROKEN[name], [17, 1])
    assert tracer.breaks and all(plan.unplanned_reason is None for plan in lowtide.plans())


def test_the_pairs_of_a_few_rows_among_many_are_not_planned_at_their_bound():
    assert_agrees_at(lambda x, m: (x[m] @ x[m].t()).tanh(), [5], rows=2**14, budget="2MiB")


def test_dynamos_own_settings_give_right_results():
    settings = {"capture_dynamic_output_shape_ops": True, "capture_scalar_outputs": True}
    with torch._dynamo.config.patch(settings), warnings.catch_warnings(action="ignore"):
        assert_agrees_at(PLANNED["rows"], [17, 0])
        assert_one_plan()
        assert_agrees_at(BROKEN["unbounded"], [17, 0])
        assert_agrees_at(lambda x, m: x[m.nonzero().squeeze()].sum(), [17, 1])
        assert_agrees_at(lambda x, m: x[: m.sum().item()].sin(), [17, 0])


def test_other_backends_see_no_change():
    graphs = []
    assert_agrees_at(PLANNED["rows"], [17])
    torch.compile(lambda x: x.cos()[x > 0].sin(), backend=lambda g, _: graphs.append(g) or g)(
        leaf(4)
    )
    assert len(graphs) == 2


def test_the_maximum_of_nothing_raises():
    planned = compiled(lambda x, mask: x[mask].max())
    planned(leaf(4), torch.ones(4, dtype=torch.bool))
    with pytest.raises(RuntimeError, match="non-zero size"):
        planned(leaf(4), torch.zeros(4, dtype=torch.bool))


def test_each_call_keeps_its_own_size_for_any_backward():
    def run(function):
        torch.manual_seed(0)
        x = leaf(40, 6)
        first, second = (function(x, torch.arange(40) < number) for number in (3, 29))
        for loss in first[0].sum(), second[1].sum(), first[0].sum() + first[1].sum():
            loss.backward(retain_graph=True)
        return {"gradient": x.grad}

    def function(x, mask):
        return x[mask].exp().sum(), x[~mask].sin()

    assert_same(run(compiled(function)), run(function))
    assert not tracer.breaks


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(8, 3)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(8, 256), nn.GELU(), nn.Linear(256, 8)) for _ in range(3)
        )

    def forward(self, x, choice):
        weight, out = self.router(x).softmax(-1), x
        for number, expert in enumerate(self.experts):
            (rows,) = torch.where(choice == number)
            out = out.index_add(0, rows, expert(x[rows]) * weight[rows, number, None])
        return out.square().mean()


def test_experts_run_in_tiles_however_few_rows_they_get():
    model, x = Experts(), torch.randn(2048, 8)
    twin = copy.deepcopy(model)
    planned = compiled(twin, budget="min")
    for choice in torch.randint(3, (2048,)), torch.zeros(2048), (torch.arange(2048) < 1) * 2.0:
        model(x, choice.long()).backward()
        planned(x, choice.long()).backward()
        assert_same_gradients(model, twin)
    assert_one_plan()
    [plan] = lowtide.plans()
    assert plan.peak_bytes - plan.library_bytes < 2048 * 256 * 4


def test_memory_follows_the_real_size():
    weight, x, mask = leaf(8, 512), leaf(4096, 8), torch.arange(4096) < 16
    planned = compiled(lambda: (x[mask] @ weight).tanh().square().sum())
    for _ in range(2):
        peak, _ = memory_use(lambda: planned().backward())
    assert_one_plan()
    assert peak < 2**20 < lowtide.plans()[0].peak_bytes


def test_a_prediction_is_for_the_bounds():
    model, args = Experts(), (torch.randn(64, 8), torch.randint(3, (64,)))
    predicted = lowtide.plan(model, args)
    compiled(model)(*args).backward()
    assert predicted.peak_bytes == pytest.approx(lowtide.plans()[-1].peak_bytes, rel=0.1)
    assert "held" in predicted.explain().lower()
