"""The ways in which people use autograd, each of which must give eager's result."""

import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import lowtide
from support import assert_agrees, assert_same_gradients, compiled, leaf, mlp


def compare(model, script, **options):
    """Run `script` on a model and on a compiled copy of it."""
    twin = copy.deepcopy(model)
    results = []
    for module in (model, compiled(twin, **options)):
        torch.manual_seed(1)
        results.append(script(module))
    assert_same_gradients(model, twin)
    assert_close(results[1], results[0], rtol=1e-4, atol=1e-4)
    assert_close(list(twin.buffers()), list(model.buffers()))


def batch():
    return torch.randn(128, 32)


class Classifier(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.body, self.norm = mlp(2, dropout=dropout), nn.BatchNorm1d(32)
        self.head, self.extra = nn.Linear(32, 9), nn.Linear(32, 3)

    def forward(self, x):
        hidden = self.norm(self.body(x))
        logits = self.head(hidden)
        return F.cross_entropy(logits, (x[:, 0] > 0).long()), logits, self.extra(hidden)


def test_outputs_survive_later_calls(budget):
    compare(mlp(), lambda f: [f(batch()), f(batch())], budget=budget)


def test_gradients_accumulate(budget):
    def script(f):
        f(batch()).sum().backward()
        f(10 * batch()).square().sum().backward()

    compare(mlp(), script, budget=budget)


@pytest.mark.parametrize("order", [1, -1])
def test_two_forwards_before_their_backwards(budget, order):
    def script(f):
        for loss in [f(batch()).square().sum(), f(batch()).sum()][::order]:
            loss.backward()

    compare(mlp(), script, budget=budget)


def test_retain_graph(budget):
    def script(f):
        f(batch())[0].backward()
        loss = f(batch())[0]
        loss.backward(retain_graph=True)
        loss.backward()
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()

    compare(Classifier(), script, budget=budget)


def test_autograd_grad_of_some_inputs():
    def script(f):
        loss, weights = f(batch()).square().sum(), list(f.parameters())
        last = torch.autograd.grad(loss, weights[-1], retain_graph=True)
        return last, torch.autograd.grad(loss, weights[:2])

    compare(mlp(width=32, layers=12), script)


def test_backward_leaves_a_held_output_alone(budget):
    def script(f):
        loss, logits, _ = f(batch())
        loss.backward()
        return logits

    compare(Classifier(), script, budget=budget)


def test_an_output_changed_before_backward(budget):
    def script(f):
        loss, logits, _ = f(batch())
        logits.detach().zero_()
        loss.backward()

    compare(Classifier(), script, budget=budget)


def test_differentiating_other_outputs_than_the_loss(budget):
    def script(f):
        for used in ([1], [0], [0, 1], [2], [0, 1, 2]):
            outputs = f(batch())
            sum(outputs[index].square().mean() for index in used).backward()
        return torch.rand(3)

    compare(Classifier(dropout=0.3), script, budget=budget, rng="eager")


def test_a_replay_draws_the_same_counter_based_masks():
    x = torch.ones(500, requires_grad=True)
    _, y = compiled(lambda x: (x.sum(), F.dropout(x)))(x)
    y.sum().backward()
    assert torch.equal(x.grad, y)


def test_weights_that_only_unused_outputs_need_get_no_gradient():
    model = Classifier()
    compiled(model)(batch())[0].backward()
    assert model.extra.weight.grad is None
    assert model.head.weight.grad is not None


@pytest.mark.parametrize("rng", ["counter", "eager"])
@pytest.mark.parametrize("inside", [True, False])
def test_checkpoint_replays_the_same_masks(budget, rng, inside):
    def masked(x):
        return F.dropout(x).square()

    def around(function):
        return lambda x: checkpoint(function, x, use_reentrant=False)

    options = {"budget": budget, "rng": rng}
    function = (
        compiled(around(masked), **options) if inside else around(compiled(masked, **options))
    )
    x = torch.ones(40, 50, requires_grad=True)
    y = function(x)
    y.sum().backward()
    assert torch.equal(x.grad, 2 * y)


def test_saved_tensor_hooks():
    def script(f):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.clone(), lambda t: t):
            loss = f(batch())[0]
        loss.backward(retain_graph=True)
        loss.backward()

    compare(Classifier(), script)


def test_tied_embedding(budget):
    model = nn.Sequential(nn.Embedding(50, 32), mlp(1), nn.Linear(32, 50, bias=False))
    model[2].weight = model[0].weight
    assert_agrees(model, torch.randint(50, (4, 9)), budget=budget)


def test_gradients_share_no_memory():
    a, b, c = leaf(4, 5), leaf(4, 5), leaf(4, 5)
    function = compiled(lambda a, b, c: (a + b).sin() + c)
    tangent = torch.ones(4, 5)
    for _ in range(2):
        function(a, b, c).backward(tangent)
    assert_close(
        [a.grad, b.grad, c.grad], [2 * (a + b).cos(), 2 * (a + b).cos(), 2 * torch.ones(4, 5)]
    )


def test_a_weight_changed_before_backward_is_an_error(budget):
    model = mlp()
    loss = compiled(model, budget=budget)(batch()).sum()
    with torch.no_grad():
        model[2][1].weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_input_that_eager_does_not_save_may_change_before_backward(budget):
    codebook, x = torch.randn(64, 64), leaf(64, 64)
    expected = torch.autograd.grad((x @ codebook).exp().log().sum(), x)
    loss = compiled(lambda x: (x @ codebook.clone()).exp().log().sum(), budget=budget)(x)
    codebook.zero_()
    assert_close(torch.autograd.grad(loss, x), expected, rtol=1e-4, atol=1e-4)


def test_a_hook_may_update_each_weight_as_its_gradient_arrives(budget):
    def update(weight):
        weight.detach().sub_(weight.grad)

    def script(f):
        for weight in f.parameters():
            weight.register_post_accumulate_grad_hook(update)
        f(torch.randn(256, 128)).square().mean().backward()

    compare(mlp(width=128), script, budget=budget)


def test_create_graph_is_refused_by_name():
    x = leaf(3)
    with pytest.raises(RuntimeError, match="create_graph=True"):
        torch.autograd.grad(compiled(lambda x: x.tanh().sum())(x), x, create_graph=True)


def test_aliased_and_plain_outputs():
    def function(x, y):
        hidden = x * y
        return hidden, hidden[1:].t(), x[0], x, hidden.detach(), (x + 1).view(-1), x.shape[0] * 2

    got, _ = assert_agrees(function, leaf(4, 5), leaf(4, 5), dynamic=True)
    assert got["output 1"].data_ptr() == got["output 0"][1:].data_ptr()


def test_changed_inputs(budget):
    def function(state, other, hidden, x):
        y = x * state.clone()
        before = other.clone()
        other.copy_(state)
        state[1:].add_(before[1:])
        hidden.mul_(x)
        return y.sin()

    results = []
    for f in (function, compiled(function, budget=budget)):
        torch.manual_seed(0)
        state, other, x, source = torch.randn(6), torch.randn(6), leaf(6), leaf(6)
        hidden = source + 1
        (f(state, other, hidden, x) + hidden).sum().backward()
        results.append([state, other, hidden, x.grad, source.grad])
    assert_close(results[1], results[0])


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randn(1, 32).expand(6, 32),
        lambda: torch.randn(32, 6).t(),
        lambda: torch.randn(9, 70)[2:, 3:67:2],
        lambda: torch.randn(0, 32),
    ],
    ids=["expanded", "transposed", "sliced", "empty"],
)
def test_unusual_inputs(budget, make):
    assert_agrees(mlp(1), make().requires_grad_(), budget=budget)


def test_channels_last_across_a_graph_break(budget):
    class Broken(nn.Sequential):
        def forward(self, x):
            x = self[0](x).relu()
            torch._dynamo.graph_break()
            return self[1](x)

    model = Broken(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 4, 3)).to(memory_format=torch.channels_last)
    x = torch.randn(2, 3, 9, 9).to(memory_format=torch.channels_last)
    got, want = assert_agrees(model, x, budget=budget)
    assert [t.stride() for t in got.values() if t is not None] == [
        t.stride() for t in want.values() if t is not None
    ]
    assert len(lowtide.plans()) == 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    def script(f):
        with mode():
            return f(batch())

    compare(Classifier(), script)
    assert lowtide.plans()[0].arena_bytes > 0


def test_threads_share_a_compiled_model():
    model, inputs = mlp(), [leaf(64, 32) for _ in range(4)]
    function = compiled(model)
    function(inputs[0])
    found = {}

    def work(x):
        for _ in range(5):
            found[x] = torch.autograd.grad(function(x).sum(), x)

    threads = [threading.Thread(target=work, args=(x,)) for x in inputs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for x in inputs:
        assert_close(found[x], torch.autograd.grad(model(x).sum(), x))
