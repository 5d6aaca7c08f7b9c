"""`lowtide.plan` takes whatever trains under Lowtide, or says why it has no answer."""

from functools import partial

import bitsandbytes as bnb
import pytest
import torch
from torch import nn, optim

import lowtide
from support import mlp


def mean_square(output):
    return output.square().mean()


@pytest.fixture
def ask():
    """Its weights outweigh its activations."""
    with torch.device("meta"):
        model, x = mlp(6, 1024), torch.empty(2, 64, 1024)
    settings = {"loss": mean_square, "device": "t4", "optimizer": partial(optim.AdamW, fused=True)}
    return partial(lowtide.plan, model, [x], **settings), sum(w.nbytes for w in model.parameters())


def test_each_way_to_train_holds_what_it_should(ask):
    ask, weights = ask

    def held(**arguments):
        return ask(**arguments).total_bytes / weights

    assert held() == pytest.approx(4, abs=0.3)
    assert held(accumulate=4) == pytest.approx(4, abs=0.3)
    assert held(train_step=True) == pytest.approx(3, abs=0.3)
    assert held(train_step=True, max_grad_norm=1.0) == pytest.approx(4, abs=0.3)
    assert held(train_step=True, max_grad_norm=1.0, budget="min") == pytest.approx(3, abs=0.3)
    assert held(optimizer=bnb.optim.AdamW8bit) == pytest.approx(2.5, abs=0.3)
    assert held(optimizer=partial(optim.AdamW, foreach=True)) == pytest.approx(5, abs=0.3)


def test_offload_moves_the_figures_to_the_host(ask):
    ask, weights = ask
    plan = ask(offload=("optimizer", "weights"), host_budget="8GiB", budget="min")
    assert plan.host_bytes / weights == pytest.approx(3, abs=0.1)
    assert plan.total_bytes < 2 * weights < plan.eager_total_bytes / 2
    with pytest.raises(lowtide.BudgetError, match="host_budget"):
        ask(offload="optimizer")


def test_a_size_borrows_the_rates_of_the_nearest_a100(ask):
    ask, _ = ask
    assert ask(device="100GiB").seconds == ask(device="a100-80gb").seconds
    assert "the rates of the a100-40gb" in " ".join(ask(device="16GiB").explain().split())


def test_fsdp_holds_a_share_of_everything_in_the_optimizers_step():
    with torch.device("meta"):
        model, x = mlp(16, 1024), torch.empty(2, 1024)
    weights, optimizer = (
        sum(w.nbytes for w in model.parameters()),
        partial(optim.AdamW, foreach=True),
    )
    plan = lowtide.plan(model, [x], optimizer=optimizer, device="t4", ranks=2, parallel="fsdp")
    for total in plan.total_bytes, plan.eager_total_bytes:
        assert (total - plan.library_bytes) / weights == pytest.approx(5 / 2, abs=0.02)


def test_sizes_that_follow_from_the_batchs_integers_are_known():
    layer, counts = nn.Linear(64, 64), torch.tensor([1000, 24])

    def model(x, counts):
        counts[0] += 1024
        ends = torch.tensor([counts[0], counts.sum()], device=x.device)
        return layer(x[: ends.tolist()[1]]).repeat(1, 8)

    plan = lowtide.plan(model, [torch.empty(4096, 64), counts], device="t4")
    assert "f32[2048, 512]" in plan.explain() and counts.tolist() == [1000, 24]

    def overwrites(x, counts):
        counts[1:].copy_(layer(x).argmax())
        return x[: counts.tolist()[1]]

    assert lowtide.plan(overwrites, [torch.empty(8, 64), counts], device="t4").fits is None


def test_the_largest_length():
    with torch.device("meta"):
        model = mlp(2, 64)

    def ask(length):
        x = torch.empty(2, length, 64, device="meta")
        return lowtide.plan(model, [x], loss=mean_square, device="64MiB", budget="min")

    longest = ask(128).largest_length()
    assert ask(longest).fits and not ask(int(1.03 * longest)).fits


def test_the_graphs_around_a_break_add_up():
    first, second, x = mlp(4, 64), mlp(4, 64), torch.randn(4096, 64)

    def broken(x):
        x = first(x)
        torch._dynamo.graph_break()
        return second(x)

    plans = [
        lowtide.plan(model, [x], loss=mean_square, device="t4")
        for model in (broken, nn.Sequential(first, second))
    ]
    assert plans[0].eager_total_bytes == pytest.approx(plans[1].eager_total_bytes, rel=0.05)
    assert plans[0].total_bytes < plans[0].eager_total_bytes


def test_no_figure_reads_as_an_answer_where_there_is_none():
    layer = nn.Linear(4, 4)

    def model(x):
        return layer(x) if x.sum() > 0 else x

    plan = lowtide.plan(model, [torch.ones(2, 4)], device="t4")
    assert plan.fits is None and plan.total_bytes is None and plan.peak_bytes is None
    assert "depends on a tensor's values" in plan.unplanned_reason
    assert "test_fit_jobs.py" in plan.explain()


@pytest.mark.skipif(torch.cuda.is_available(), reason="a driver answers for itself")
def test_a_model_may_ask_about_a_card_that_is_absent():
    layer, real = nn.Linear(64, 64), torch.cuda.get_device_capability

    def model(x):
        card = torch.cuda.get_device_properties(x.device)
        assert card.major == torch.cuda.get_device_capability()[0] and card.multi_processor_count
        assert torch.cuda.get_device_name(0) and not torch.cuda.is_current_stream_capturing()
        with torch.cuda.device(torch.cuda.current_device()):
            torch.cuda.current_stream().wait_stream(torch.cuda.default_stream())
            torch.cuda.synchronize()
        return layer(x).repeat(1, card.major)

    for device, major in ("t4", 7), ("h100", 9):
        plan = lowtide.plan(model, [torch.empty(4096, 64)], device=device)
        assert f"f32[4096, {64 * major}]" in plan.explain()
    assert torch.cuda.get_device_capability is real
