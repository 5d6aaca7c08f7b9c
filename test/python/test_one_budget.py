"""The graphs of one step share its budget."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import lowtide
from lowtide._run.account import ledger, sharing
from support import assert_same_gradients, compiled, memory_use, mlp

GUARDS = 64 * 1024  # Checking mode puts them around each segment.


class Broken(nn.Sequential):
    def forward(self, x):
        x = self[1](self[0](x))
        torch._dynamo.graph_break()
        x = self[3](self[2](x))
        torch._dynamo.graph_break()
        return self[5](self[4](x)).square().mean()


def with_graph_breaks(model, **options):
    return compiled(Broken(*model), **options)


def block_by_block(model, **options):
    blocks = [compiled(block, **options) for block in model]

    head = compiled(lambda x: x.square().mean(), **options)

    def loss(x):
        for block in blocks:
            x = block(x)
        return head(x)

    return loss


def peaks_of_steps(model, function, x, steps=3):
    def step():
        model.zero_grad()
        function(x).backward()

    peaks = []
    for _ in range(steps):
        model.zero_grad()
        peaks.append(memory_use(step)[0])
    return peaks


def smallest_budget(split, model, x):
    budget = 1000
    while True:
        torch.compiler.reset()
        try:
            split(model, budget=budget)(x).backward()
        except lowtide.BudgetError as error:
            assert all(weight.grad is None for weight in model.parameters())
            if "graphs of this step" in str(error):
                assert "Largest tensors at the peak" in error.explanation
                return error.smallest_bytes
            budget = error.smallest_bytes
        else:
            pytest.fail("the budget of one graph was enough for the whole step")


@pytest.fixture(params=[with_graph_breaks, block_by_block])
def split(request):
    return request.param


@pytest.mark.usefixtures("library_products")
def test_one_budget_holds_in_every_step(split):
    model, x = mlp(6, 64), torch.randn(4096, 64)
    [eager] = peaks_of_steps(model, lambda x: model(x).square().mean(), x, 1)
    twin = copy.deepcopy(model)
    twin.zero_grad()
    smallest = smallest_budget(split, twin, x)
    assert smallest < eager / 3
    for budget in (smallest, (smallest + eager // 2) // 2):
        torch.compiler.reset()
        peaks = peaks_of_steps(twin, split(twin, budget=budget), x)
        assert max(peaks) <= budget - lowtide.plans()[-1].library_bytes + GUARDS
        assert_same_gradients(model, twin)


def test_a_call_keeps_its_program_in_a_larger_batch_under_a_named_budget(monkeypatch):
    def make_call(place):
        choices = [sharing.Choice(100 - 40 * n, 100 - 40 * n, 1 + n / 2, n) for n in range(2)]
        compiled = SimpleNamespace(plan=SimpleNamespace(eager_seconds=1))
        return SimpleNamespace(place=place, choices=choices, default=choices[0], compiled=compiled)

    def divide(beside):
        monkeypatch.setattr(ledger, "count_beside", lambda _: beside)
        return own.divide([make_call(0), make_call(1)]).choices

    own = ledger.Ledger("lean", torch.device("cpu"))
    first = divide([0, 0])
    assert first[0] != first[1]
    assert divide([1000, 0]) == divide([1000, 5000]) == first


@pytest.mark.parametrize("budget", ["lean", "min"])
def test_named_budgets_reach_across_graphs(budget):
    model, x = mlp(6, 64), torch.randn(4096, 64)
    auto = peaks_of_steps(model, block_by_block(model), x)
    torch.compiler.reset()
    assert max(peaks_of_steps(model, block_by_block(model, budget=budget), x)) < 0.7 * min(auto)


@pytest.mark.parametrize("rng", ["counter", "eager"])
def test_an_evicted_call_keeps_its_masks_and_statistics(rng):
    def block():
        return nn.Sequential(
            nn.Linear(32, 256), nn.BatchNorm1d(256), nn.Dropout(), nn.Linear(256, 32)
        )

    model, x = nn.Sequential(*(block() for _ in range(3))), torch.randn(1024, 32)
    twin = copy.deepcopy(model)
    for each, budget in ((model, "auto"), (twin, "min")):
        function = block_by_block(each, budget=budget, rng=rng)
        for seed in range(2):
            torch.manual_seed(seed)
            function(x).backward()
    assert_same_gradients(model, twin)
    torch.testing.assert_close(list(twin.buffers()), list(model.buffers()))


@pytest.mark.parametrize("early", [False, True])
def test_an_input_that_eager_does_not_save_may_change_around_an_eviction(early):
    def run(wrap, model):
        first, second = wrap(lambda x: model[0](x + 1)), wrap(model[1])
        x = torch.ones(512, 32) * torch.arange(32)
        hidden = first(x)
        if early:
            x.neg_()
        y = second(hidden)
        x.mul_(3)
        y.square().sum().backward()

    model = mlp(2)
    twin = copy.deepcopy(model)
    run(lambda function: function, model)
    run(lambda function: compiled(function, budget="min"), twin)
    assert_same_gradients(model, twin)


def test_an_input_from_inference_mode_that_eager_does_not_save(budget):
    with torch.inference_mode():
        x = torch.randn(512, 32)
    model = mlp(2)
    twin = copy.deepcopy(model)
    model[1](model[0](x + 1)).square().sum().backward()
    first, second = (compiled(f, budget=budget) for f in (lambda x: twin[0](x + 1), twin[1]))
    second(first(x)).square().sum().backward()
    assert_same_gradients(model, twin)


def test_evaluation_under_a_named_budget_evicts_nothing(monkeypatch):
    monkeypatch.setattr(ledger.Call, "evict", lambda _: pytest.fail("a call was evicted"))
    model, x = mlp(2), torch.randn(512, 32)
    function = compiled(lambda x: model(x).sum(), budget="lean")
    loss = function(x)
    with torch.no_grad():
        function(x)
    loss.backward()


@pytest.mark.usefixtures("library_products")
def test_a_summed_loss_takes_about_what_one_step_does():
    model, batches = mlp(6, 64), [torch.randn(4096, 64) for _ in range(4)]
    function = compiled(lambda x: model(x).square().mean(), budget="lean")
    one = peaks_of_steps(model, function, batches[0])
    four = peaks_of_steps(model, lambda _: sum(map(function, batches)), None)
    assert four[0] < 1.25 * one[0]


def test_a_summed_loss_under_auto_is_named_once():
    function, x = compiled(lambda x: x.exp().sum()), torch.ones(8, requires_grad=True)
    with pytest.warns(UserWarning, match="4 losses of one graph") as caught:
        sum(function(x) for _ in range(9)).backward()
    assert len(caught) == 1


def test_evaluation_between_forward_and_backward_fits_too():
    model, x = mlp(6, 64), torch.randn(4096, 64)
    budget = 20 * 2**20
    function = compiled(lambda x: model(x).square().mean(), budget=budget)

    def step():
        loss = function(x)
        with torch.no_grad():
            function(x)
        loss.backward()

    assert memory_use(step)[0] <= budget


def test_the_division_is_the_fastest_that_fits():
    keep, lean = sharing.Choice(10, 8, 1.0, 10), sharing.Choice(6, 4, 1.2, 6)
    again = sharing.Choice(10, 0, 1.3, 10, reruns=True)
    demands = [sharing.Demand([keep, lean, again], beside) for beside in (2, 1, 0)]
    assert sharing.fastest(demands, 26) == (keep, keep, keep)
    assert sorted(sharing.fastest(demands, 18)) == sorted((again, keep, keep))
    assert sharing.least_budget(demands) == 12
    assert sharing.fastest(demands, 11) is None
    assert sharing.smallest(demands, 3.0) == (keep, keep, keep)
