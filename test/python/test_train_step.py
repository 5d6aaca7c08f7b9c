"""`lowtide.train_step` against the loop that it stands for."""

import copy
import functools
import signal
import types
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import lowtide
import support
from lowtide._optimizers import updates
from lowtide._torch import autograd
from models import MODELS
from support import memory_use, mlp


def square(output):
    return output.float().square().mean()


def train_step(model, optimizer, **options):
    return lowtide.train_step(model, optimizer, **{"loss": square} | support.DEFAULTS | options)


def eager_step(model, optimizer, x):
    loss = square(model(x))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def twins(make, model=None):
    model = model or mlp(layers=2)
    twin = copy.deepcopy(model)
    return model, make(model.parameters()), twin, make(twin.parameters())


def assert_same_state(model, optimizer, twin, other, tolerance=1e-5):
    close = functools.partial(assert_close, rtol=100 * tolerance, atol=tolerance)
    close(dict(twin.state_dict()), dict(model.state_dict()))
    close(other.state_dict()["state"], optimizer.state_dict()["state"])
    assert other.state_dict()["param_groups"] == optimizer.state_dict()["param_groups"]
    assert all(weight.grad is None for weight in twin.parameters())


adam = functools.partial(optim.Adam, lr=1e-2, eps=1e-4)
adamw = functools.partial(optim.AdamW, lr=1e-2, eps=1e-4)
momentum = functools.partial(optim.SGD, lr=0.1, momentum=0.9)

OPTIMIZERS = {
    "sgd": functools.partial(optim.SGD, lr=0.1),
    "nesterov": functools.partial(momentum, nesterov=True, weight_decay=0.1),
    "dampened": functools.partial(momentum, dampening=0.5, maximize=True),
    "adam": functools.partial(adam, weight_decay=0.1),
    "amsgrad": functools.partial(adamw, amsgrad=True, betas=(0.5, 0.6), maximize=True),
    "fused adamw": functools.partial(adamw, fused=True),
    "rmsprop": functools.partial(optim.RMSprop, eps=1e-3),
    "adagrad": functools.partial(optim.Adagrad, eps=1e-3, initial_accumulator_value=0.1),
    "adafactor": optim.Adafactor,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer(name):
    model, optimizer, twin, other = twins(OPTIMIZERS[name])
    step = train_step(twin, other)
    for x in torch.randn(4, 8, 32):
        assert_close(step(x), eager_step(model, optimizer, x))
    assert_same_state(model, optimizer, twin, other)
    assert lowtide.plans()[0].keeps_gradients is None


@pytest.mark.parametrize("make", [momentum, adamw])
@pytest.mark.parametrize("kind", ["bfloat16", "channels last", "transposed"])
def test_weights_of_other_types_and_layouts(kind, make):
    model, x = nn.Sequential(nn.Conv2d(8, 8, 3), nn.Linear(6, 40)), torch.randn(2, 8, 8, 8)
    if kind == "bfloat16":
        model, x = model.bfloat16(), x.bfloat16()
    elif kind == "channels last":
        model = model.to(memory_format=torch.channels_last)
    else:
        model[1].weight = nn.Parameter(torch.randn(6, 40).t() / 4)
    model, optimizer, twin, other = twins(make, model)
    before, step = model[1].weight.clone(), train_step(twin, other)
    for _ in range(3):
        step(x), eager_step(model, optimizer, x)
    moved = (model[1].weight - before).float().norm()
    assert (twin[1].weight - model[1].weight).float().norm() < 0.1 * moved
    if kind != "bfloat16":
        assert_same_state(model, optimizer, twin, other, 1e-4)


def test_groups_and_a_scheduler_need_one_plan():
    def make(weights):
        weights = list(weights)
        return adamw(
            [{"params": weights[:3], "lr": 0.1, "weight_decay": 0}, {"params": weights[3:]}]
        )

    model, optimizer, twin, other = twins(make)
    schedulers = [optim.lr_scheduler.OneCycleLR(o, 0.02, total_steps=9) for o in (optimizer, other)]
    step = train_step(twin, other)
    for x in torch.randn(6, 8, 32):
        assert_close(step(x), eager_step(model, optimizer, x))
        with warnings.catch_warnings(action="error"):
            for scheduler in schedulers:
                scheduler.step()
    assert_same_state(model, optimizer, twin, other, 1e-4)
    assert [plan.keeps_gradients for plan in lowtide.plans()] == [None]


@pytest.mark.parametrize("make", [momentum, adamw])
def test_state_passes_to_eager_and_back(make):
    model, optimizer, twin, other = twins(make)
    step, spare = train_step(twin, other), make(twin.parameters())
    for x, y in torch.randn(2, 2, 8, 32):
        eager_step(model, optimizer, x), eager_step(model, optimizer, y)
        step(x)
        spare.load_state_dict(copy.deepcopy(other.state_dict()))
        eager_step(twin, spare, y)
        other.load_state_dict(copy.deepcopy(spare.state_dict()))
    assert_same_state(model, optimizer, twin, other)


def test_accumulation_and_clipping():
    model, optimizer, twin, other = twins(momentum)
    step = train_step(twin, other, accumulate=3, max_grad_norm=0.01)
    for batch in torch.randn(2, 3, 8, 32):
        for x in batch:
            assert_close(step(x), square(model(x)))
        square(model(batch)).backward()
        assert_close(step.grad_norm, nn.utils.clip_grad_norm_(model.parameters(), 0.01))
        optimizer.step(), optimizer.zero_grad()
    assert step.grad_norm > 0.01
    assert_same_state(model, optimizer, twin, other)
    assert "clipped" in lowtide.plans()[0].keeps_gradients


def test_autocast_with_a_scaler_skips_an_overflow():
    device = torch.get_default_device().type
    model, optimizer, twin, other = twins(momentum)
    scaler = torch.amp.GradScaler(device, init_scale=2.0**40, backoff_factor=2.0**-30)
    step, x = train_step(twin, other, autocast=torch.float16, scaler=scaler), torch.randn(8, 32)
    step(x)
    assert_same_state(model, optimizer, twin, other, 0)
    step(x), eager_step(model, optimizer, x)
    assert_same_state(model, optimizer, twin, other, 1e-3)


def test_the_callers_autocast_sees_each_update():
    model, optimizer, twin, other = twins(momentum)
    step, x = train_step(twin, other), torch.randn(8, 32)
    with torch.autocast(torch.get_default_device().type, torch.bfloat16):
        losses = [step(x) for _ in range(4)]
    assert_close(losses, [eager_step(model, optimizer, x) for _ in range(4)], rtol=0.05, atol=0)


def test_tied_frozen_and_unused_weights(budget):
    model, inputs = MODELS["bert"]()
    model.unused = nn.Parameter(torch.ones(3))
    model.bert.embeddings.position_embeddings.requires_grad_(False)
    model, optimizer, twin, other = twins(momentum, model.eval())
    step = train_step(twin, other, loss=None, budget=budget)
    for _ in range(3):
        loss = model(**inputs).loss
        loss.backward(), optimizer.step(), optimizer.zero_grad()
        assert_close(step(**inputs), loss.detach())
    assert_same_state(model, optimizer, twin, other)


@pytest.mark.parametrize("between", ["break", "reentrant checkpoint"])
def test_a_weight_that_several_graphs_use(between):
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = mlp(layers=1)

        @torch.compiler.disable
        def middle(self, x):
            return x * 2 if between == "break" else checkpoint(self.block, x, use_reentrant=True)

        def forward(self, x):
            return self.block(self.middle(self.block(x)))

    model, optimizer, twin, other = twins(adamw, Twice())
    step = train_step(twin, other, budget="min")
    for x in torch.randn(3, 8, 32):
        assert_close(step(x), eager_step(model, optimizer, x))
    assert_same_state(model, optimizer, twin, other)


class Reread(nn.Module):
    """`read` uses the last weight early in forward, and gives it no gradient from there."""

    def __init__(self, read):
        super().__init__()
        self.first, self.middle, self.last = (nn.Linear(200, 200) for _ in range(3))
        self.read, self.alias = read, self.last.weight.data

    def forward(self, x):
        return self.last(self.middle(self.read(self, self.first(x).tanh())).tanh())


def before_a_break(model, x):
    x = x @ model.last.weight.detach()
    torch._dynamo.graph_break()
    return x


def in_a_slice(model, x):
    x = x.clone()
    x[:200] *= model.alias
    return x


in_eager = torch.compiler.disable
READS = {
    "an alias": lambda model, x: x @ model.alias,
    "an earlier graph": before_a_break,
    "eager": in_eager(lambda model, x: x @ model.last.weight.data.t()),
    "eager, in place": in_eager(in_a_slice),
    "an eager checkpoint": in_eager(
        lambda model, x: checkpoint(lambda x: x @ model.last.weight.data, x, use_reentrant=False)
    ),
}


@pytest.mark.parametrize("read", READS)
def test_a_weight_that_backward_reads_without_giving_it_a_gradient(read, monkeypatch):
    model, optimizer, twin, other = twins(momentum, Reread(READS[read]))
    twin.alias = twin.last.weight.data
    step, early = train_step(twin, other, loss=lambda y: 30 * square(y)), []

    def look(optimizer, group, weight):
        if weight is twin.first.weight and weight.grad is not None:
            early.append(autograd.is_in_backward())
        apply(optimizer, group, weight)

    apply = updates.apply
    monkeypatch.setattr(updates, "apply", look)
    for x in torch.randn(2, 256, 200):
        step(x), (30 * square(model(x))).backward(), optimizer.step(), optimizer.zero_grad()
    assert_same_state(model, optimizer, twin, other)
    assert ("checkpoint" if "checkpoint" in read else "alias") in lowtide.plans()[
        -1
    ].keeps_gradients
    assert early == ["checkpoint" not in read] * 2


def test_a_view_that_carries_a_gradient_holds_no_update_back():
    read = in_eager(lambda model, x: F.linear(x, model.last.weight))
    model, optimizer, twin, other = twins(momentum, Reread(read))
    step = train_step(twin, other)
    for x in torch.randn(2, 256, 200):
        assert_close(step(x), eager_step(model, optimizer, x))
    assert_same_state(model, optimizer, twin, other)
    assert {plan.keeps_gradients for plan in lowtide.plans()} == {None}


@pytest.mark.parametrize("how", ["pre hook", "post hook", "wrapper", "under a scheduler", "class"])
def test_whatever_surrounds_the_step_sees_every_gradient(how, monkeypatch):
    _, _, twin, other = twins(adamw)
    seen = []

    def look(*_):
        seen.append([weight.grad is None for weight in twin.parameters()])

    def wrap(inner):
        return functools.wraps(inner)(lambda *args: (look(), inner(*args))[1])

    if how == "pre hook":
        other.register_step_pre_hook(look)
    elif how == "post hook":
        other.register_step_post_hook(look)
    elif how == "class":
        monkeypatch.setattr(optim.AdamW, "step", wrap(optim.AdamW.step))
    elif how == "wrapper":
        optim.lr_scheduler.StepLR(other, 1)
        other.step = wrap(other.step)
    else:
        other.step = types.MethodType(wrap(optim.AdamW.step), other)
        optim.lr_scheduler.StepLR(other, 1)
    train_step(twin, other)(torch.randn(8, 32))
    assert seen == [[False] * 12]
    assert "the optimizer" in lowtide.plans()[0].keeps_gradients


@pytest.mark.parametrize("enclosing", [False, True])
@pytest.mark.parametrize(
    "wrap",
    [lambda f: f, pytest.param(in_eager, marks=pytest.mark.runs_no_graph)],
    ids=["compiled", "eager"],
)
def test_a_full_precision_region_keeps_its_precision(wrap, enclosing):
    device, weight = torch.get_default_device().type, nn.Parameter(torch.zeros(4, 1))

    def loss(x):
        with torch.autocast(device, enabled=False):
            return (x @ weight).sum() * 1024

    step = train_step(
        wrap(loss), optim.SGD([weight], 1), loss=None, autocast=None if enclosing else torch.float16
    )
    with torch.autocast(device, torch.float16, enabled=enclosing):
        step(torch.full((1, 4), 100.0))
    assert torch.equal(weight, torch.full((4, 1), -102400.0))


@pytest.mark.usefixtures("library_products")
def test_each_gradient_dies_as_it_is_applied(monkeypatch):
    monkeypatch.delenv("LOWTIDE_CHECK")
    model, x = mlp(layers=8, width=256), torch.randn(4, 256)
    step = train_step(model, adamw(model.parameters()))
    step(x)
    peak, left = memory_use(lambda: step(x))
    plan, largest = lowtide.plans()[0], max(weight.nbytes for weight in model.parameters())
    assert peak <= plan.peak_bytes - plan.library_bytes + 4096 < 2 * largest
    assert left == 0


def test_many_steps_in_one_process_are_all_compiled():
    for width in range(1, 11):
        model = nn.Linear(width, 2)
        train_step(model, momentum(model.parameters()))(torch.randn(3, width))
    assert len(lowtide.plans()) == 10


@pytest.mark.parametrize(
    ("options", "batch", "kind", "message"),
    [
        ({"budget": 1}, (8, 32), lowtide.BudgetError, "cannot be met"),
        ({"budget": "plenty"}, (8, 32), ValueError, "invalid budget"),
        ({"accumulate": 0}, (8, 32), ValueError, "accumulate must be"),
        ({"max_grad_norm": -1}, (8, 32), ValueError, "max_grad_norm must be"),
        ({"autocast": "half"}, (8, 32), ValueError, "autocast must be"),
        ({"clip": 1}, (8, 32), ValueError, "no option 'clip'"),
        ({"loss": "mse"}, (8, 32), TypeError, "loss must be a function"),
        ({"loss": F.relu}, (8, 32), ValueError, r"one element, not shape \[8, 32\]"),
        ({"loss": lambda y: y.detach().sum()}, (8, 32), ValueError, "depends on no weight"),
        pytest.param({}, (8, 31), RuntimeError, "31", marks=pytest.mark.runs_no_graph),
    ],
)
def test_an_error_changes_nothing(options, batch, kind, message):
    model, optimizer, twin, other = twins(adamw)
    x = torch.randn(8, 32)
    eager_step(model, optimizer, x), eager_step(twin, other, x)
    with pytest.raises(kind, match=message):
        train_step(twin, other, **options)(torch.randn(batch))
    assert_same_state(model, optimizer, twin, other, 0)


@pytest.mark.parametrize("place", ["weight", "finished gradient", "input", "node"])
def test_a_hook_sees_the_weights_as_forward_did(place):
    seen, model, x = [], mlp(layers=2), torch.randn(8, 32, requires_grad=True)
    last = model[1][4].weight
    before = last.detach().clone()

    def look(*_):
        seen.append(torch.equal(last, before) and last.grad is not None)

    y = 2 * x
    {
        "weight": model[0][1].weight.register_hook,
        "finished gradient": model[0][1].weight.register_post_accumulate_grad_hook,
        "input": y.register_hook,
        "node": y.grad_fn.register_prehook,
    }[place](look)
    train_step(model, momentum(model.parameters()), max_grad_norm=1, budget="min")(y)
    assert seen == [True] and not torch.equal(last, before)


@pytest.mark.parametrize("budget", ["min", "1200KiB"])
def test_clipping_runs_the_models_code_once(budget):
    class Carrying(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last, self.memory, self.calls = mlp(6, 64), mlp(6, 64), 0, 0

        @in_eager
        def carry(self, x):
            x, self.calls = x + self.memory, self.calls + 1
            self.memory = x.detach()
            return x

        def forward(self, x):
            return self.last(self.carry(self.first(x)))

    model, optimizer, twin, other = twins(momentum, Carrying())
    step = train_step(twin, other, max_grad_norm=0.01, budget=budget)
    for x in torch.randn(3, 8, 64):
        square(model(x)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step(), optimizer.zero_grad(), step(x)
    assert_same_state(model, optimizer, twin, other)
    assert twin.calls == 3 and lowtide.plans()[-1].keeps_gradients is None


def test_ctrl_c_waits_for_the_end_of_the_step():
    def interrupt(*args):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)
        updates.apply(*args)

    model, optimizer, twin, other = twins(momentum)
    x, handler = torch.randn(8, 32), signal.signal(signal.SIGINT, signal.default_int_handler)
    monkeypatch = pytest.MonkeyPatch()
    monkeypatch.setattr(updates, "apply", interrupt)
    with pytest.raises(KeyboardInterrupt):
        train_step(twin, other)(x)
    assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler
    eager_step(model, optimizer, x)
    assert_same_state(model, optimizer, twin, other)


def test_an_error_in_backward_starts_the_accumulation_anew():
    model, optimizer, twin, other = twins(momentum)
    step, (x, y) = train_step(twin, other, accumulate=2), torch.randn(2, 8, 32)
    step(x)
    with twin[0][1].weight.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        step(x)
    step(y), step(y), eager_step(model, optimizer, y)
    assert_same_state(model, optimizer, twin, other)


def test_a_copy_trains_its_own_model_or_is_refused():
    model, optimizer, twin, other = twins(momentum)
    step, x = train_step(model, optimizer), torch.randn(8, 32)
    copied, its_optimizer, its_step = copy.deepcopy((model, optimizer, step))
    its_step(x)
    assert_same_state(twin, other, model, optimizer, 0)
    eager_step(twin, other, x)
    assert_same_state(twin, other, copied, its_optimizer)
    with pytest.raises(TypeError, match="would run the original's weights"):
        copy.deepcopy(train_step(lambda x: model(x), optimizer))(x)
