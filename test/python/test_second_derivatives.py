"""`create_graph=True` is planned inside compiled code, and gives eager's result from outside."""

import copy
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import grad
from torch.nn.functional import cross_entropy, leaky_relu, scaled_dot_product_attention
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import lowtide
from lowtide._torch import tracer
from support import assert_same, compiled, leaf

pytestmark = pytest.mark.filterwarnings("ignore::lowtide.UnplannedWarning")
graph_break = torch._dynamo.graph_break


def network(*middle):
    return nn.Sequential(nn.Linear(3, 8), *middle, nn.Tanh(), nn.Linear(8, 1))


def slope(output, x):
    return grad(output.sum(), x, create_graph=True)[0]


def list_reasons():
    return [plan.unplanned_reason for plan in lowtide.plans() if plan.unplanned_reason]


def compare(step, model=None, **options):
    """`step` takes a model, and a function that compiles. It returns its loss."""

    def run(model, compile):
        torch.manual_seed(1)
        loss = step(model, compile)
        if loss.requires_grad:
            loss.backward()
        found = {f"parameter {name}": p.grad for name, p in model.named_parameters()}
        return found | dict(model.named_buffers()) | {"loss": loss.detach(), "next": torch.rand(1)}

    model = model or network()
    twin = copy.deepcopy(model)
    assert_same(run(twin, lambda f: compiled(f, **options)), run(model, lambda f: f))


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, tangent):
        return 2 * ctx.saved_tensors[0] ** 2 * tangent  # On purpose, not the true derivative.


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.exp())
        return y

    @staticmethod
    def backward(ctx, tangent):
        return Cube.apply(ctx.saved_tensors[0]) * tangent


def with_hook(model, x):
    hidden = model[0](x)
    hidden.register_hook(lambda tangent: tangent * tangent)
    return model[1:](hidden)


def with_constant(model, x):
    with torch.no_grad():
        scale = model(x).exp()
    return model(x) * scale


BODIES = {
    "saved input": lambda model, x: Cube.apply(model(x)),
    "saved output": lambda model, x: Exp.apply(model(x)),
    "checkpoint": lambda model, x: checkpoint(model, x, use_reentrant=False).sin(),
    "both": lambda model, x: checkpoint(lambda y: model(Cube.apply(y)), x, use_reentrant=False),
    "hook": with_hook,
    "no_grad": with_constant,
}


# Inside compiled code.


@pytest.mark.parametrize("marked", ["outside", "input", "copy"])
def test_returned_forces_are_planned(marked):
    def step(model, compile):
        def forces(x):
            x = x.clone() if marked == "copy" else x
            energy = model(x if marked == "outside" else x.requires_grad_())
            return energy, -slope(energy, x)

        energy, force = compile(forces)(torch.randn(6, 3).requires_grad_(marked == "outside"))
        return energy.sum() + force.square().sum()

    compare(step)
    assert len(lowtide.plans()) == 1 and not list_reasons()


def test_a_penalty_and_a_third_derivative_are_planned():
    def step(model, compile):
        def loss(real, fake):
            x = torch.lerp(real, fake, torch.rand(6, 1)).requires_grad_()
            first = slope(model(x), x)
            return (first.norm(dim=1) - 1).square().mean() + slope(first[:, 0], x).square().sum()

        return compile(loss)(torch.randn(6, 3), torch.randn(6, 3))

    compare(step, network(nn.Dropout(0.3)), rng="eager")
    assert len(lowtide.plans()) == 1 and not list_reasons() and not tracer.breaks


@pytest.mark.runs_no_graph
@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("where", ["inside", "outside"])
def test_what_changes_a_derivative_is_respected(body, where):
    def step(model, compile):
        x = leaf(6, 3)
        if where == "inside":
            return compile(lambda x: slope(BODIES[body](model, x), x))(x).square().sum()
        return slope(compile(lambda x: BODIES[body](model, x))(x), x).square().sum()

    compare(step)


def test_backward_and_an_optimizer_inside_call_hooks_and_accumulate():
    def step(model, compile):
        optimizer, calls = torch.optim.SGD(model.parameters(), 0.1), []
        model[0].weight.register_hook(lambda gradient: 3 * gradient)
        model[0].bias.register_post_accumulate_grad_hook(calls.append)

        def train(x):
            loss = slope(model(x), x).square().sum()
            loss.backward()
            optimizer.step()
            return loss.detach()

        train = compile(train)
        return train(leaf(6, 3)) + train(leaf(6, 3)) + len(calls)

    compare(step)


@pytest.mark.parametrize("change", ["hook", "dependent"])
def test_a_later_call_may_have_other_history(change):
    def step(model, compile):
        function = compile(lambda x, y: slope(model(x * y), x).square().sum())
        first, x, y = function(leaf(6, 3), leaf(6, 3)), leaf(6, 3), leaf(6, 3)
        if change == "hook":
            x.register_hook(lambda gradient: 3 * gradient)
        return first + function(x, x.sin() if change == "dependent" else y)

    compare(step)
    assert len(list_reasons()) == 1


def test_a_graph_break_may_lie_before_or_between_derivatives():
    def step(model, compile):
        def loss(x):
            hidden = model[0](x)
            first = slope(model[1:](hidden), hidden)
            graph_break()
            return slope(first.square(), hidden).sum() + slope(first, x).square().sum()

        return compile(loss)(leaf(6, 3))

    compare(step)


def test_a_recurrent_layer_that_is_differentiated_twice_runs_in_eager():
    def step(model, compile):
        return compile(lambda x: slope(model(x)[0], x).square().sum())(leaf(4, 2, 3))

    with pytest.warns(lowtide.UnplannedWarning):
        compare(step, nn.GRU(3, 4))


@pytest.mark.filterwarnings("ignore::UserWarning")  # PyTorch says where its tracing failed.
def test_a_derivative_that_has_none_itself_need_not_be_used():
    def step(model, compile):
        def function(x):
            hidden = model[0](x)[None, None]
            energy = scaled_dot_product_attention(hidden, hidden, hidden).square().sum()
            return energy, slope(energy, x)

        return compile(function)(leaf(6, 3))[0]

    compare(step)
    assert "cannot be traced" in list_reasons()[0]


def test_a_float_may_change():
    def step(model, compile):
        function = compile(lambda x, rate: slope(leaky_relu(model(x), rate).sin(), x).sum())
        return function(leaf(6, 3), 0.1) + function(leaf(6, 3), 0.2)

    compare(step)
    assert not list_reasons()


def test_predictions_train_step_and_verify():
    class Field(nn.Sequential):
        def forward(self, x):
            x = x.detach().requires_grad_()
            return slope(super().forward(x), x).square().sum()

    model, x = Field(*network()), torch.randn(4096, 3)
    on_cpu, on_gpu = (lowtide.plan(model, (x,), device=device) for device in ("cpu", "h100"))
    assert on_gpu.eager_peak_bytes - on_gpu.library_bytes >= on_cpu.eager_peak_bytes / 2 > x.nbytes
    assert lowtide.verify(model, (x,)).agrees
    twin = copy.deepcopy(model)
    lowtide.train_step(twin, torch.optim.SGD(twin.parameters(), 1e-3))(x)
    model(x).backward()
    torch.optim.SGD(model.parameters(), 1e-3).step()
    assert_close(twin.state_dict(), model.state_dict())
    assert not list_reasons()


# From outside.


def penalize(model, compile, body=None):
    x = leaf(6, 3)
    output = compile(body or model)(x)
    return output.sum() + slope(output, x).square().sum()


def test_it_is_unplanned_and_says_so_once():
    with pytest.warns(lowtide.UnplannedWarning, match="create_graph") as caught:
        compare(lambda *args: penalize(*args) + penalize(*args), network(nn.BatchNorm1d(8)))
    assert len(caught) == len(list_reasons()) == 1


@pytest.mark.filterwarnings("ignore:Using backward")
def test_backward_leaves_gradients_with_a_history_and_calls_hooks_once():
    def step(model, compile):
        model[0].weight.register_hook(lambda gradient: 3 * gradient)
        x = leaf(6, 3)
        pair = compile(lambda x, y: (model(x * y)[1:].t(), y.cos()))(x, y := x.sin())
        (pair[0].square().sum() + pair[1].sum() + y.sum()).backward(create_graph=True)
        loss = x.grad.square().sum() + model[0].weight.grad.square().sum()
        model.zero_grad()
        return loss

    compare(step)


def test_pieces_between_graph_breaks_hold_no_input_for_it():
    seen = []

    @torch.compiler.disable
    def look(hidden):
        seen.append(weakref.ref(hidden.untyped_storage()))

    def body(model, x):
        hidden = model[0](x)
        look(hidden)
        hidden = hidden.tanh() + 1
        graph_break()
        hidden = hidden.t().sigmoid()
        graph_break()
        return model[2](hidden.t() * 2 + 1)

    def step(model, compile):
        x = leaf(6, 3)
        output = compile(body)(model, x)
        assert seen.pop()() is None
        return slope(output, x).square().sum()

    compare(step)


def test_an_input_that_is_gone_matters_only_if_a_gradient_depends_on_it():
    x, weight = leaf(6, 3), leaf(3)
    output = compiled(lambda y: 2 * y + weight.sin())(x.cos())
    assert_close(slope(slope(output, x), x), -2 * x.cos())
    output = compiled(lambda y: y.exp().sum())(x.cos())
    with pytest.raises(RuntimeError, match=r"shape \[6, 3\] has been freed"):
        slope(output, x)


def test_a_changed_weight_is_an_error():
    model, x = network(), leaf(6, 3)
    output = compiled(model)(x)
    model[0].bias.detach().add_(1)
    with pytest.raises(RuntimeError, match="freed or changed"):
        slope(output, x)


def test_the_library_draws_as_in_forward():
    def step(model, compile):
        return penalize(model, compile, lambda x: model(x + torch.randn_like(x)))

    compare(step, network(nn.Dropout(0.3)), rng="eager")


@pytest.mark.parametrize("dynamic", [False, True])
def test_generated_dropout_has_the_masks_of_forward(dynamic):
    layer = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.3), nn.Tanh(), nn.Dropout(0.5))

    def function(x):
        y = checkpoint(layer, x + torch.rand_like(x), use_reentrant=False)
        return y if dynamic else scaled_dot_product_attention(y, y, y, dropout_p=0.2)

    x = leaf(5, 3, 8)
    output = compiled(function, dynamic=dynamic)(x)
    replayed = slope(output, x)
    assert replayed.grad_fn is not None
    assert_close(replayed, grad(output.sum(), x)[0], rtol=1e-4, atol=1e-4)


def test_dropout_ahead_of_ignored_labels():
    model, x = nn.Sequential(nn.Dropout(0.3), nn.Linear(16, 4096)), leaf(512, 16)
    labels = torch.randint(4096, (512,)).index_fill(0, torch.arange(400), -100)
    loss = compiled(lambda x, labels: cross_entropy(model(x), labels))(x, labels)
    assert_close(slope(loss, x), grad(loss, x)[0])


def test_an_input_with_only_a_second_derivative_is_an_error():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, scale):
            ctx.save_for_backward(scale)
            return x * scale

        @staticmethod
        def backward(ctx, tangent):
            return tangent * ctx.saved_tensors[0], None

    x, scale = leaf(3), leaf(3)
    with pytest.raises(RuntimeError, match="second derivative and no first"):
        slope(compiled(lambda x: Scale.apply(x.sin(), scale))(x), x)


def test_dropout_between_recurrent_layers_has_the_masks_of_forward():
    x = leaf(5, 2, 3)
    output, _ = compiled(nn.GRU(3, 4, 2, dropout=0.3, bidirectional=True))(x)
    assert_close(slope(output, x), grad(output.sum(), x)[0])


def test_autocast_is_that_of_forward():
    model, x = network(), leaf(6, 3)
    with torch.autocast("cpu"):
        got, want = compiled(model)(x), model(x)
    assert_close(slope(got, x), slope(want, x), rtol=0, atol=0)
