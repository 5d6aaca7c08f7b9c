"""`lowtide.plan` answers whether a job fits."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import lowtide
from support import assert_same_gradients, compiled, leaf, memory_use, mlp


def mean_square(output):
    return output.square().mean()


def count_bytes(tensors):
    return sum(tensor.nbytes for tensor in tensors if tensor.dim())


@pytest.fixture
def job():
    with torch.device("meta"):
        model, x = mlp(6, 256), torch.empty(16384, 256)
    return partial(lowtide.plan, model, [x], loss=mean_square, device="t4"), model


@pytest.mark.parametrize(
    "make",
    [
        optim.AdamW,
        optim.Adafactor,
        partial(optim.Adam, amsgrad=True),
        partial(optim.SGD, momentum=0.9),
        optim.SGD,
    ],
)
def test_the_optimizers_state_is_the_real_one(make):
    model, x = mlp(2), torch.randn(512, 32)  # The step outweighs the optimizer's temporaries.
    model[0].requires_grad_(False)
    optimizer = make(model.parameters(), lr=0.1)
    plan = lowtide.plan(model, [x], loss=mean_square, optimizer=optimizer, device="t4")
    assert not optimizer.state
    mean_square(model(x)).backward()
    optimizer.step()
    state = (value for entries in optimizer.state.values() for value in entries.values())
    assert plan.breakdown["optimizer"] == count_bytes(state)
    assert plan.breakdown["weights"] == count_bytes(model.parameters())
    assert sum(plan.breakdown.values()) == plan.total_bytes


def test_the_eager_peak_is_the_measured_one():
    model, x = mlp(4, 64, dropout=0.1), torch.randn(2048, 64)
    plan = lowtide.plan(model, [x], loss=mean_square, device=x.device.type)
    measured, _ = memory_use(lambda: mean_square(model(x)).backward())
    assert plan.eager_peak_bytes - plan.library_bytes == pytest.approx(measured, rel=0.05)


def test_auto_pays_time_to_fit_a_small_device(job):
    ask, _ = job
    roomy = ask()
    tight, tiny = ask(device=roomy.total_bytes // 2), ask(device="32 MiB")
    assert (roomy.fits, roomy.fitting_slowdown) == (True, 1)
    assert tight.fits and tight.fitting_slowdown > 1
    assert (tiny.fits, tiny.fitting_slowdown) == (False, None)
    assert "does not fit in 32.0 MiB" in tiny.explain().replace("\n", " ")


def test_the_largest_batch():
    def ask(batch):
        x = torch.empty(batch, 512, 64, device="meta")
        return lowtide.plan(mlp(2, 64), [x], device="100MiB", budget="min")

    batch = ask(4).largest_batch()
    assert ask(batch).fits and not ask(batch + max(batch // 20, 2)).fits


def test_ranks(job):
    ask, model = job
    alone, ddp, fsdp = (
        ask(optimizer=optim.AdamW, ranks=ranks, parallel=parallel).breakdown
        for ranks, parallel in ((1, None), (4, "ddp"), (4, "fsdp"))
    )
    weights = count_bytes(model.parameters())
    assert ddp == alone | {"communication": weights}
    assert (fsdp["weights"], fsdp["optimizer"]) == (weights // 4, weights // 2)
    assert fsdp["communication"] == 4 * weights // 6


def test_a_function_that_refers_to_a_real_model():
    model, x = mlp(2), torch.randn(64, 32)
    direct = lowtide.plan(model, [x], loss=mean_square, optimizer=optim.Adam, device="t4")
    wrapped = lowtide.plan(lambda x: mean_square(model(x)), [x], optimizer=optim.Adam, device="t4")
    assert wrapped.total_bytes == direct.total_bytes
    again = lowtide.plan(compiled(model), [x], loss=mean_square, optimizer=optim.Adam, device="t4")
    assert again.total_bytes == direct.total_bytes


def test_an_exported_program():
    class Model(nn.Sequential):
        def forward(self, x):
            return super().forward(x + torch.arange(32, device=x.device))

    model, x = Model(*mlp(2)), torch.randn(64, 32)
    exported = lowtide.plan(torch.export.export(model, (x,)), loss=mean_square, device="t4")
    assert exported.breakdown == lowtide.plan(model, [x], loss=mean_square, device="t4").breakdown


def test_torchscript_is_refused_with_the_line_to_write():
    x = torch.randn(4, 32)
    with pytest.raises(TypeError, match=r"write lowtide.plan\(model, args\)"):
        lowtide.plan(torch.jit.TracedModule(mlp(1)), [x], device="t4")


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"ranks": 2}, ValueError, "parallel must be 'ddp' or 'fsdp'"),
        ({"ranks": 0}, ValueError, "ranks must be"),
        ({"optimizer": "adam"}, TypeError, "optimizer must be"),
        ({"optimizer": optim.LBFGS}, TypeError, "state of LBFGS"),
        ({"device": 0}, ValueError, "knows no GPU"),
    ],
)
def test_bad_arguments_are_named(change, kind, message):
    with pytest.raises(kind, match=message):
        lowtide.plan(mlp(1), [torch.ones(2, 32)], **change)


def summed(model, batches):
    return sum(mean_square(model(x)) for x in batches)


def test_four_steps_in_one_graph_cost_what_one_does(budget, monkeypatch):
    monkeypatch.setenv("TORCH_CUBLAS_WORKSPACE_CACHE", "1")  # The same peaks under any PyTorch.
    with torch.device("meta"):
        model, batches = mlp(6, 256), [torch.empty(16384, 256) for _ in range(4)]
    one, four = (
        lowtide.plan(summed, [model, batches[:n]], budget=budget, device="t4") for n in (1, 4)
    )
    assert "4 training steps" in four.explain().replace("\n", " ")
    assert "training steps" not in one.explain()
    assert four.peak_bytes < 1.25 * one.peak_bytes + count_bytes(model.parameters())


def test_steps_in_sequence_give_eagers_gradients(budget):
    model, batches = mlp(2), list(torch.randn(3, 16, 32))
    twin = copy.deepcopy(model)
    (-3 * summed(model, batches)).backward()
    (-3 * compiled(summed, budget=budget)(twin, batches)).backward()
    assert_same_gradients(model, twin)


@pytest.mark.parametrize("attends", [False, True])
def test_a_replay_of_steps_in_sequence_draws_the_same_masks(attends, budget):
    def run(weight, batches):
        hidden = [F.dropout(x @ weight) for x in batches]
        if attends:
            hidden = [F.scaled_dot_product_attention(h, h, h, dropout_p=0.5) for h in hidden]
        return sum(map(mean_square, hidden)), hidden

    weight, batches = leaf(16, 16), list(torch.randn(3, 2, 2, 8, 16) / 4)
    function, gradients = compiled(run, budget=budget), []
    for is_replayed in (False, True):
        torch.manual_seed(0)
        loss, hidden = function(weight, batches)
        root = sum(map(mean_square, hidden)) if is_replayed else loss
        gradients.append(torch.autograd.grad(root, weight))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    "change",
    [
        lambda gradient: gradient.clamp(-0.01, 0.01),
        lambda gradient: gradient.div(0.01, rounding_mode="trunc") * 0.01,
        lambda gradient: (gradient * 100).int().float() / 100,
    ],
)
def test_a_backward_that_is_not_linear_is_not_advanced(change):
    class Clip(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return change(gradient)

    def clipped(model, batches):
        return sum(mean_square(Clip.apply(model(x))) for x in batches)

    model, batches = mlp(2), list(torch.randn(3, 16, 32))
    twin = copy.deepcopy(model)
    (100 * clipped(model, batches)).backward()
    (100 * compiled(clipped)(twin, batches)).backward()
    assert_same_gradients(model, twin)


def test_shared_layers_are_not_taken_for_steps():
    layer = mlp(1)
    plan = lowtide.plan(lambda x: mean_square(layer(layer(x))), [torch.ones(4, 32)], device="t4")
    assert "training steps" not in plan.explain()


def test_steps_with_their_updates_are_recognized():
    def loop(weight, batches):
        for x in batches:
            weight.sub_(x.T @ (x @ weight), alpha=0.1)

    plan = lowtide.plan(loop, [torch.ones(8, 8), list(torch.ones(3, 4, 8))], device="t4")
    assert "3 training steps" in plan.explain().replace("\n", " ")
