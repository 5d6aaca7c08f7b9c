"""What PyTorch's allocator sees. Nothing here is timed."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import lowtide
from support import compiled, leaf, memory_use, mlp

# Checking mode puts guards around each segment.
GUARDS = 32 * 1024


@pytest.fixture(autouse=True)
def workspaces_exist(target):
    """On a GPU, the first products of forward and of backward take cuBLAS's lasting workspaces."""
    if target == "cuda":
        mlp(1)(torch.randn(8, 32)).sum().backward()


def planned_for_allocator():
    plan = lowtide.plans()[-1]
    return plan.peak_bytes - plan.library_bytes


def peak_of_step(model, function, x, keep_gradients=False):
    def step():
        function(x).backward()
        if not keep_gradients:
            model.zero_grad()

    step()
    return memory_use(step)[0]


def peak_of_loss(model, x, keep_gradients=False, **options):
    def loss(x):
        return model(x).square().mean()

    torch.compiler.reset()
    return peak_of_step(model, compiled(loss, **options) if options else loss, x, keep_gradients)


@pytest.mark.usefixtures("library_products")
def test_the_peak_is_the_predicted_one_and_below_eager(budget):
    model, x = mlp(8, 64), torch.randn(2048, 64)
    peak = peak_of_loss(model, x, budget=budget)
    assert peak == pytest.approx(planned_for_allocator(), abs=GUARDS)
    assert peak < (1 if budget == "auto" else 0.4) * peak_of_loss(model, x)


def test_the_first_step_and_one_under_a_dispatch_mode_take_no_more():
    model = nn.Sequential(*(nn.Sequential(nn.Conv2d(8, 8, 3), nn.Tanh()) for _ in range(6)))
    x = torch.randn(16, 8, 64, 64)
    function = compiled(lambda x: model(x).sum())
    first = memory_use(lambda: function(x).backward())[0]

    def counted():
        loss = function(x)
        with FlopCounterMode(display=False):
            loss.backward()

    assert max(first, memory_use(counted)[0]) <= planned_for_allocator() + 2**18


def test_a_tangent_in_another_layout_is_within_the_budget():
    x = torch.randn(512, 512, requires_grad=True)
    function = compiled(lambda x: x.sum(0).expand(2048, 512) + 1)
    peak = peak_of_step(
        nn.Identity(), lambda x: (function(x).t().contiguous().view(-1)[::2]).sum(), x
    )
    assert peak <= lowtide.plans()[0].peak_bytes + GUARDS


@pytest.mark.usefixtures("library_products")
def test_a_sweep_of_budgets():
    model, x = mlp(8, 64), torch.randn(2048, 64)
    with pytest.raises(lowtide.BudgetError) as raised:
        peak_of_loss(model, x, budget=1000)
    smallest = raised.value.smallest_bytes
    assert str(smallest) in str(raised.value)
    with pytest.raises(lowtide.BudgetError):
        peak_of_loss(model, x, budget=smallest - 1)
    budgets = [int(smallest * factor) for factor in (1, 1.3, 2, 3, 5)]
    for budget in budgets:
        assert peak_of_loss(model, x, budget=budget) <= planned_for_allocator() + GUARDS
        assert lowtide.plans()[-1].peak_bytes <= budget
    peaks = [plan.peak_bytes for plan in lowtide.plans()]
    assert peaks == sorted(peaks)
    assert peaks[0] < peaks[-1] / 3


@pytest.mark.parametrize("accumulating", [False, True])
def test_when_gradients_outweigh_activations(accumulating, budget):
    model, x = mlp(8, 256), torch.randn(64, 256)
    eager = peak_of_loss(model, x, accumulating)
    assert peak_of_loss(model, x, accumulating, budget=budget) <= 1.03 * eager


def test_a_model_that_checkpoints_itself_gets_no_larger(budget):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            for block in self:
                x = checkpoint(block, x, use_reentrant=False)
            return x

    model, x = Checkpointed(*mlp(8, 64)), torch.randn(2048, 64)
    assert peak_of_loss(model, x, budget=budget) <= 1.03 * peak_of_loss(model, x)


@pytest.mark.usefixtures("library_products")
def test_returned_logits_exist_once(budget):
    head, x, labels = nn.Linear(8, 4096), torch.randn(512, 8), torch.randint(4096, (512,))

    def both(x):
        logits = head(x)
        return F.cross_entropy(logits, labels), logits

    function = compiled(both, budget=budget)
    assert peak_of_step(head, lambda x: function(x)[0], x) < 1.1 * 512 * 4096 * 4


@pytest.mark.parametrize("budget", ["auto", "1GiB"])
@pytest.mark.usefixtures("library_products")
def test_a_saved_output_is_copied_only_while_its_storage_is_held(budget):
    head, x, labels = nn.Linear(64, 4096), torch.randn(512, 64), torch.randint(4096, (512,))

    def both(x):
        logits = head(x)
        return F.cross_entropy(logits, labels), logits

    def look_at_storage(x):
        loss, logits = function(x)
        logits.untyped_storage()  # From now on the storage has a Python object.
        return loss

    function = compiled(both, budget=budget)
    assert peak_of_step(head, look_at_storage, x) <= planned_for_allocator() + GUARDS
    assert lowtide.plans()[-1].saved_bytes >= 512 * 4096 * 4

    loss, logits = function(x)
    storage, want = logits.untyped_storage(), logits.detach().clone()
    del logits
    loss.backward()
    assert torch.equal(torch.empty(0).set_(storage).view_as(want), want)


@pytest.mark.parametrize("heads_outermost", [False, True])
def test_the_output_of_attention_is_saved_once(budget, heads_outermost):
    def attend(x):
        for layer in layers:
            x = x.view(4, 4, 256, 32) if heads_outermost else x.view(4, 256, 4, 32).transpose(1, 2)
            x = F.scaled_dot_product_attention(x, x, x)
            x = layer(x.transpose(1, 2).contiguous().flatten(2))
        return x.sum()

    layers, x = nn.ModuleList(nn.Linear(128, 128) for _ in range(8)), leaf(4, 256, 128)
    function, losses = compiled(attend, budget=budget), []
    function(x).backward()
    # Each layer saves its input, too.
    assert memory_use(lambda: losses.append(function(x)))[1] < 2.2 * len(layers) * x.nbytes


def test_dropped_outputs_and_aborted_backwards_leave_nothing(budget):
    def abort(_):
        raise KeyError

    model, x = mlp(4, 256), torch.randn(64, 256)
    function = compiled(model, budget=budget)
    model[-1][-1].weight.register_hook(abort)

    def steps(count):
        for _ in range(count):
            function(x)
            with pytest.raises(KeyError):
                function(x).sum().backward()
            model.zero_grad()

    steps(1)
    assert memory_use(lambda: steps(20)) == (memory_use(lambda: steps(1))[0], 0)


def test_nothing_outlives_the_model(budget):
    gc.disable()
    try:
        model, x = mlp(2), torch.randn(8, 32)
        function = compiled(model, budget=budget)
        for rows in (8, 5):
            y = function(x[:rows])
            y.sum().backward()
        references = [weakref.ref(t.untyped_storage()) for t in (x, y, *model.parameters())]
        del model, function, x, y
        assert [reference() for reference in references] == [None] * len(references)
    finally:
        gc.enable()


def test_an_input_that_backward_does_not_read_is_not_saved():
    x = torch.randn(1000, requires_grad=True)
    hidden = x * 2
    storage = weakref.ref(hidden.untyped_storage())
    y = compiled(lambda hidden: (hidden + 1).sum())(hidden)
    del hidden
    assert storage() is None
    y.backward()
    assert torch.equal(x.grad, torch.full((1000,), 2.0))


def test_a_large_buffer_is_updated_without_a_copy_even_while_compiling(budget):
    state = torch.zeros(2**22)
    function = compiled(lambda state, x: state.mul_(0.5).add_(x).sum(), budget=budget)
    assert memory_use(lambda: function(state, torch.ones(1)))[0] < state.nbytes / 16
    assert torch.equal(state, torch.ones_like(state))


def test_a_smaller_shape_takes_less_than_its_bound():
    model = mlp(4, 64)
    function = compiled(lambda x: model(x).sum(), dynamic=True)
    large, small = (peak_of_step(model, function, torch.randn(n, 64)) for n in (4096, 400))
    assert len(lowtide.plans()) == 1
    assert small < large / 5


def test_a_few_large_samples_take_no_more_than_in_eager():
    model = nn.Sequential(*(nn.Conv3d(16, 16, 3, padding=1) for _ in range(3)))
    x = torch.randn(2, 16, 24, 24, 24)
    assert peak_of_loss(model, x, budget="auto") <= peak_of_loss(model, x)
