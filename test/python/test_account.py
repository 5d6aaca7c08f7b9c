"""A budget counts all that a step holds, `auto` stays below eager, and any excess is told once."""

import copy
import functools
import os
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import lowtide
from lowtide._optimizers import updates
from lowtide._run.account import calls
from lowtide._toolchain import cache
from lowtide._torch import tracer
from lowtide._trainers import fused_head
from support import assert_same_gradients, compiled, memory_use, mlp

MIB = 2**20


@pytest.fixture(autouse=True)
def unchecked(target, monkeypatch):
    if target != "host":
        pytest.skip("reads the figures of the CPU's allocator")
    monkeypatch.delenv("LOWTIDE_CHECK")


def measure(step, model, steps=3):
    """The peak of each step, and the warnings of them all."""
    peaks = []
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for _ in range(steps):
            model.zero_grad()
            peaks.append(memory_use(step)[0])
    return peaks, [str(each.message) for each in said if each.category is lowtide.UnplannedWarning]


def read_figure(message):
    return float(re.match(r"A step held ([\d.]+) MiB", message)[1]) * MIB


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def test_auto_holds_no_more_than_checkpointed_layers_that_are_compiled_one_by_one():
    model, x = nn.Sequential(*(Checkpointed(*b) for b in mlp(8, 64))), torch.randn(2048, 64)
    twin = copy.deepcopy(model)
    [eager], _ = measure(lambda: model(x).square().mean().backward(), model, 1)
    layers = nn.Sequential(*map(compiled, twin))
    peaks, _ = measure(lambda: layers(x).square().mean().backward(), twin)
    assert max(peaks) <= eager
    assert_same_gradients(model, twin)


def test_auto_holds_no_more_than_a_sum_of_checkpointed_losses():
    model, batches = Checkpointed(mlp(4, 64)), torch.randn(3, 2048, 64)

    def loss(x):
        return model(x).mean()

    [eager], _ = measure(lambda: sum(map(loss, batches)).backward(), model, 1)
    planned = compiled(loss)
    assert max(measure(lambda: sum(map(planned, batches)).backward(), model)[0]) <= eager


def test_auto_holds_no_more_than_the_tiles_that_plain_code_stands_in_for():
    head, x = nn.Linear(32, 4096, bias=False), torch.randn(2048, 32)

    def loss(x):
        with tracer.tiled_in_eager(2**22):
            return head(x).logsumexp(1).mean()

    planned = compiled(loss)
    assert max(measure(lambda: planned(x).backward(), head)[0]) <= 9 * MIB
    assert lowtide.plans()[-1].eager_peak_bytes < 16 * MIB


class Classifier(nn.Sequential):
    """Its logits take 16 MiB."""

    def __init__(self):
        super().__init__(mlp(3, 64), nn.Linear(64, 2048))
        self.x, self.labels = torch.randn(2048, 64), torch.randint(2048, (2048,))

    def forward(self):
        logits = super().forward(self.x)
        return F.cross_entropy(logits, self.labels), logits


def keep_logits(function):
    loss, logits = function()
    loss.backward()
    return logits.shape


@pytest.mark.parametrize("budget", ["auto", 30 * MIB])
@pytest.mark.usefixtures("library_products")
def test_a_budget_counts_the_outputs_that_the_caller_keeps(budget):
    model = Classifier()
    twin = copy.deepcopy(model)
    [eager], _ = measure(lambda: keep_logits(model), model, 1)
    planned = compiled(twin, budget=budget)
    peaks, said = measure(lambda: keep_logits(planned), twin)
    assert max(peaks) <= (eager if budget == "auto" else budget) and not said
    plan = lowtide.plans()[-1]
    assert peaks[-1] == pytest.approx(plan.peak_bytes - plan.library_bytes, rel=0.02)
    assert_same_gradients(model, twin)


def test_outputs_that_are_dropped_take_no_second_plan():
    model = Classifier()
    planned = compiled(model)
    measure(lambda: planned()[0].backward(), model)
    assert len(lowtide.plans()) == 1


def test_kept_outputs_that_leave_no_room_are_named_once():
    head, x = nn.Linear(8, 2048), torch.randn(2048, 8)
    weight = torch.ones(2**22, requires_grad=True)
    planned = compiled(lambda: (weight.sum(), head(x)), budget=20 * MIB)

    def step():
        weight.grad = None
        keep_logits(planned)

    peaks, [said] = measure(step, head)
    assert read_figure(said) == pytest.approx(peaks[0], rel=0.05)
    assert re.search(r"keeps 16.0 MiB of outputs through backward, from .*test_account.py", said)


def make_wide():
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2**15))


def log_sum(scores):
    return scores.logsumexp(1).mean()


@pytest.mark.parametrize("kind", updates._ELEMENTWISE)
def test_an_update_in_slices_is_the_optimizers_own(kind):
    weights = [nn.Parameter(torch.ones(1100, 500)) for _ in range(2)]
    optimizers = [
        kind([weight], lr=0.01, weight_decay=0.1) if kind is not optim.Rprop else kind([weight])
        for weight in weights
    ]
    for _ in range(7):
        weights[0].grad = weights[1].grad = torch.randn(1100, 500)
        optimizers[0].step()
        updates.apply(optimizers[1], optimizers[1].param_groups[0], weights[1])
    torch.testing.assert_close(*weights)
    torch.testing.assert_close(*(each.state_dict()["state"] for each in optimizers))


@pytest.mark.parametrize(("kind", "fits"), [(optim.RAdam, True), (optim.Adafactor, False)])
def test_a_budget_counts_the_temporaries_of_the_update(kind, fits):
    budget = (18 if fits else 15) * MIB
    model, x = make_wide(), torch.randn(8, 64)
    optimizer = kind(model.parameters(), lr=1e-4)
    step = lowtide.train_step(model, optimizer, loss=log_sum, budget=budget)
    peaks, said = measure(lambda: step(x), model, 7)
    plan = lowtide.plan(
        model,
        [x],
        loss=log_sum,
        optimizer=optimizer,
        train_step=True,
        budget=budget,
        device="cpu",
    )
    assert peaks[-1] == pytest.approx(plan.peak_bytes - plan.library_bytes, rel=0.02)
    assert plan.peak_bytes == lowtide.plans()[-1].peak_bytes
    assert (plan.peak_bytes <= budget) == fits
    assert ["The optimizer's update takes" in each for each in said] == ([] if fits else [True])


def test_the_step_of_an_optimizer_that_couples_its_weights_is_measured():
    class Hungry(optim.SGD):
        def step(self):
            print(end="")
            torch.zeros(2**23)
            super().step()

    model, x = mlp(1), torch.randn(8, 32)
    step = lowtide.train_step(model, Hungry(model.parameters()), loss=torch.mean, budget="8MiB")
    _, [said] = measure(lambda: step(x), model)
    assert "The optimizer's update takes 32.0 MiB" in said


def test_a_prediction_keeps_the_gradients_that_train_step_keeps():
    model, x = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(8))), torch.ones(4, 64)
    for layer, piece in zip(model, torch.randn(8, 64, 64), strict=True):
        layer.weight = nn.Parameter(piece)
    optimizer = optim.SGD(model.parameters())
    plan = lowtide.plan(
        model, [x], loss=torch.sum, optimizer=optimizer, train_step=True, device="cpu"
    )
    lowtide.train_step(model, optimizer, loss=torch.sum)(x)
    real = lowtide.plans()[-1]
    assert (plan.peak_bytes, plan.keeps_gradients) == (real.peak_bytes, real.keeps_gradients)


def test_the_least_plan_of_train_step_holds_no_gradient_back():
    with torch.device("meta"):
        model, x = mlp(6, 1024), torch.empty(2, 64, 1024)
    plan = lowtide.plan(model, [x], loss=log_sum, train_step=True, budget="min", device="t4")
    assert plan.breakdown["gradients"] < 2 * model[0][1].weight.nbytes


def test_trls_head_streams_by_rows_with_all_its_outputs():
    head = fused_head.PlainHead(nn.Module)

    def loss(hidden, weight, labels):
        settings = 1.0, 32768, None, 1.0, ("entropy", "is_top1"), None, None
        scores, entropy, _, _, is_top, _ = head.apply(hidden, weight, None, labels, *settings)
        return scores, entropy.detach(), is_top

    with torch.device("meta"):
        hidden, weight = (torch.empty(n, 4096, dtype=torch.bfloat16) for n in (4096, 128256))
        args = hidden.requires_grad_(), weight, torch.zeros(4096, dtype=torch.int64)
    plan = lowtide.plan(loss, args, budget="min", device="a100-80gb")
    assert plan.peak_bytes < weight.nbytes


def test_a_budget_that_was_accepted_stays_accepted_for_no_larger_a_batch():
    layer = nn.Linear(32, 32)

    def loss(x, copies):
        return torch.cumsum(layer(x).repeat(copies, 1).flatten(), 0).square().mean()

    planned, x = compiled(loss, dynamic=False, budget="2MiB"), torch.randn(1024, 32)
    assert not measure(lambda: planned(x, 1).backward(), layer)[1]
    peaks, [said] = measure(lambda: planned(x, 32).backward(), layer)
    assert read_figure(said) == pytest.approx(peaks[-1], rel=0.05)
    assert "accepted for an earlier batch" in said and "test_account.py" in said
    with pytest.raises(lowtide.BudgetError):
        planned(torch.randn(2048, 32), 32)


def test_eager_code_ahead_of_the_first_graph_is_counted():
    model, x = nn.ModuleList([nn.LSTM(32, 32, 2), nn.Linear(32, 8)]), torch.randn(200, 16, 32)
    in_eager = torch.compiler.disable(model[0])
    planned = compiled(lambda x: model[1](in_eager(x)[0]).square().sum(), budget="4MiB")
    peaks, [said] = measure(lambda: planned(x).backward(), model)
    assert read_figure(said) == pytest.approx(peaks[-1], rel=0.1)
    assert "PyTorch broke the graph at" in said and "test_account.py" in said


def test_a_later_step_that_passes_a_size_is_noticed():
    model, x = mlp(1), torch.randn(8, 32)
    planned = compiled(model, budget="4MiB")

    def step(copies):
        planned(x).repeat(copies, 1).exp().sum().backward()

    assert not measure(lambda: step(1), model)[1]
    peaks, [said] = measure(lambda: step(8192), model)
    assert read_figure(said) == pytest.approx(peaks[0], rel=0.05)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_step_of_checkpoints_around_graphs_is_measured(is_reentrant):
    model, x = mlp(1, 64), torch.randn(1024, 64, requires_grad=True)
    planned = compiled(model, budget="5MiB")

    def step():
        hidden = x
        for _ in range(32):
            hidden = checkpoint(planned, hidden, use_reentrant=is_reentrant)
        hidden.sum().backward()

    peaks, [said] = measure(step, model, 2)
    assert read_figure(said) == pytest.approx(peaks[0], rel=0.1)


@pytest.mark.parametrize("budget", ["auto", "lean", "64MiB"])
def test_the_work_for_a_call_does_not_grow_with_the_calls_before_it(budget, monkeypatch):
    layer, looks = nn.Linear(8, 8), []
    cell, saved = compiled(lambda h: layer(h).tanh(), budget=budget), calls.Call.saved.fget
    monkeypatch.setattr(calls.Call, "saved", property(lambda c: looks.append(0) or saved(c)))

    def count(length):
        looks.clear()
        hidden = torch.ones(4, 8, requires_grad=True)
        for _ in range(length):
            hidden = cell(hidden)
        hidden.sum().backward()
        return len(looks) / length

    assert count(1000) < 2 * count(100)


def test_the_cache_drops_what_was_used_longest_ago(tmp_path, monkeypatch):
    monkeypatch.setenv("LOWTIDE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("LOWTIDE_CACHE_SIZE", "350KB")
    (tmp_path / "notes.txt").write_bytes(bytes(10**6))
    for age, key in enumerate("dcba"):
        cache.write(key, "program", bytes(100_000))
        os.utime(cache._locate(key, "program"), (0, 1000 - age))
    assert cache.read("a", "program")
    compiled(torch.sin)(torch.ones(4))
    assert [key for key in "abcd" if cache.read(key, "program")] == ["a", "c", "d"]
    assert (tmp_path / "notes.txt").exists()
    monkeypatch.setenv("LOWTIDE_CACHE_SIZE", "plenty")
    with pytest.raises(ValueError, match="invalid LOWTIDE_CACHE_SIZE 'plenty'"):
        compiled(torch.cos)(torch.ones(4))


def test_an_input_that_changes_unseen_keeps_a_call_from_running_again():
    model = Classifier()
    twin, x = copy.deepcopy(model), torch.randn(2048, 64)

    def step(model, wrap):
        def forward(x):
            logits = nn.Sequential.forward(model, x / 2)
            return F.cross_entropy(logits, model.labels), logits

        given = x.clone()
        outputs = wrap(forward)(given)
        given.numpy()[:] = 0
        outputs[0].backward()

    step(model, lambda forward: forward)
    with pytest.warns(lowtide.UnplannedWarning, match="outputs through backward"):
        step(twin, lambda forward: compiled(forward, budget=30 * MIB))
    assert_same_gradients(model, twin)


def test_a_retained_graph_that_passes_a_size_is_named_at_its_line():
    model, x = mlp(4, 64), torch.randn(2048, 64)
    loss = compiled(lambda x: model(x).square().mean(), budget="16MiB")(x)
    with pytest.warns(lowtide.UnplannedWarning, match="retain_graph=True") as said:
        loss.backward(retain_graph=True)
    assert said[0].filename == __file__


@pytest.mark.parametrize("kind", [optim.AdamW, functools.partial(optim.SGD, momentum=0.9)])
def test_the_update_of_a_transposed_weight_is_counted(kind, library_products):
    model, x = nn.Linear(1024, 1024, bias=False), torch.randn(8, 1024)
    model.weight.data = model.weight.data.t()
    twin = copy.deepcopy(model)
    step = lowtide.train_step(twin, kind(twin.parameters(), lr=0.1), loss=log_sum)
    optimizer, (peaks, _) = kind(model.parameters(), lr=0.1), measure(lambda: step(x), twin, 2)
    for _ in range(2):
        log_sum(model(x)).backward()
        optimizer.step()
        optimizer.zero_grad()
    plan = lowtide.plans()[-1]
    assert peaks[-1] <= 1.02 * (plan.peak_bytes - plan.library_bytes) <= 1.1 * model.weight.nbytes
    torch.testing.assert_close(twin.weight, model.weight, atol=2e-3, rtol=0)


@pytest.mark.parametrize("kind", [optim.AdamW, functools.partial(optim.SGD, momentum=0.9)])
def test_the_state_of_a_permuted_weight_is_the_optimizers_own(kind):
    start = torch.randn(3, 4, 5, 6).contiguous(memory_format=torch.channels_last)
    weights = [nn.Parameter(start.clone()) for _ in range(2)]
    optimizers = [kind([weight], lr=0.1) for weight in weights]
    for _ in range(3):
        weights[0].grad = weights[1].grad = torch.randn_like(start)
        optimizers[0].step()
        updates.apply(optimizers[1], optimizers[1].param_groups[0], weights[1])
    torch.testing.assert_close(*weights)
    states = (each.state_dict()["state"] for each in optimizers)
    torch.testing.assert_close(*states, check_stride=True)
