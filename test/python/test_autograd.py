"""The ways in which people use autograd, each of which must give eager's result."""

import copy
import functools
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


def distill(wrap, change, frozen=True, in_parts=False):
    """The student's gradient, when `change` is given the teacher between forward and backward."""
    torch.manual_seed(0)
    student, teacher = nn.Linear(16, 2001), nn.Linear(16, 2001).requires_grad_(not frozen)

    def losses(x):
        with torch.no_grad():
            target = (4 * teacher(x)).softmax(-1)
        each = F.cross_entropy(student(x), target, reduction="none")
        # The plan expects a backward from the scalar, so one from `each` is a replay.
        return (each, x.sum() * student.bias[0]) if in_parts else (each,)

    each = wrap(losses)(torch.randn(1009, 16))[0]
    change(teacher)
    each.mean().backward()
    return student.weight.grad


CHANGES = {
    "averaged": lambda teacher: teacher.weight.data.mul_(0.5),
    "one element": lambda teacher: teacher.weight.data[1000, 3].add_(1),
    "last of the bias": lambda teacher: teacher.bias.data[-1].add_(1),
    "two rows swapped": lambda teacher: teacher.weight.data[:2].copy_(teacher.weight[[1, 0]]),
}


@pytest.mark.host_assertion
@pytest.mark.parametrize("in_parts", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_weight_changed_unseen_is_refused_by_name(change, in_parts):
    wrap = functools.partial(compiled, budget="min")
    with pytest.raises(RuntimeError, match="changed between forward and backward, and Lowtide"):
        distill(wrap, CHANGES[change], frozen=change != "averaged", in_parts=in_parts)


@pytest.mark.parametrize("in_parts", [False, True])
def test_a_teacher_whose_data_is_replaced_gives_eagers_gradient(in_parts):
    def replace(teacher):
        for weight in teacher.parameters():
            weight.data = weight.data * 0.5

    got = distill(functools.partial(compiled, budget="min"), replace, in_parts=in_parts)
    assert_close(got, distill(lambda f: f, replace, in_parts=in_parts), rtol=1e-4, atol=1e-6)


@pytest.mark.host_assertion
@pytest.mark.parametrize("rows", [8, 8192])
def test_a_saved_output_changed_unseen_is_refused_by_name(rows):
    def head(x, w):
        logits = x @ w
        return logits.log_softmax(-1)[:, 0].sum(), logits

    loss, logits = compiled(head)(torch.randn(rows, 512), leaf(512, 1024))
    logits.data[0, 200] = 30
    with pytest.raises(RuntimeError, match="An output changed between forward and backward"):
        loss.backward()


def test_a_hook_that_rounds_what_is_saved_is_not_taken_for_a_change():
    def rounding(function):
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda t: (t.half() if t.shape == (2001, 16) else t, t.dtype), lambda p: p[0].to(p[1])
        )

        def run(x):
            with hooks:
                return compiled(function, budget="min")(x)

        return run

    got, want = (distill(wrap, lambda _: None) for wrap in (rounding, lambda f: f))
    assert_close(got, want, rtol=0, atol=0.01 * want.abs().max().item())


def test_a_full_precision_region_keeps_its_precision_in_backward():
    device = torch.get_default_device().type

    def loss(x, w):
        with torch.autocast(device, enabled=False):
            return (x @ w).sum() * 1024

    w = leaf(4, 1)
    with torch.autocast(device, torch.float16):
        value = compiled(loss)(torch.full((1, 4), 100.0), w)
    assert torch.equal(torch.autograd.grad(value, w)[0], torch.full((4, 1), 102400.0))


@pytest.mark.parametrize("how", ["is_grads_batched", "vmap", "nested vmap", "replayed"])
def test_batched_gradients(how):
    def script(f):
        x = batch().requires_grad_()
        output = f(x)[1 if how == "replayed" else 0]
        wanted, tangents = [x, f.head.weight], torch.randn(3, *output.shape)
        if "vmap" not in how:
            return torch.autograd.grad(output, wanted, tangents, is_grads_batched=True)
        pull = torch.vmap(lambda v: torch.autograd.grad(output, wanted, v))
        return pull(tangents) if how == "vmap" else torch.vmap(pull)(torch.randn(2, 3))

    compare(Classifier(), script, budget="min")


def test_a_hook_may_update_each_weight_as_its_gradient_arrives(budget):
    def update(weight):
        weight.detach().sub_(weight.grad)

    def script(f):
        for weight in f.parameters():
            weight.register_post_accumulate_grad_hook(update)
        f(torch.randn(256, 128)).square().mean().backward()

    compare(mlp(width=128), script, budget=budget)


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


@pytest.mark.parametrize("used", [0, 1])
def test_a_hook_gets_back_all_that_it_was_given_and_each_weight_once(used):
    model, held, given = Classifier(), {}, []

    def pack(tensor):
        given.append(tensor.data_ptr())
        held[len(given)] = tensor.detach().clone()
        return len(given)

    with torch.autograd.graph.saved_tensors_hooks(pack, held.pop):
        outputs = compiled(model)(batch())
    outputs[used].sum().backward()
    assert given and not held
    assert all(given.count(weight.data_ptr()) <= 1 for weight in model.parameters())


@pytest.mark.parametrize("how", ["returned", "stored", "converted"])
def test_a_leaf_that_is_made_inside_gets_its_gradient(how):
    body, x, kept = nn.Linear(8, 8), torch.randn(4, 8), {}

    def perturbed():
        hidden = body(x)
        delta = torch.zeros_like(hidden).requires_grad_()
        if how == "stored":
            kept["delta"] = delta
        leaving = {"returned": delta, "converted": delta.float()}.get(how)
        return (hidden + delta).square().sum(), leaving

    loss, delta = compiled(perturbed)()
    loss.backward()
    assert_close(kept.get("delta", delta).grad, 2 * body(x).detach())
