"""A layer that repeats is traced once, and gives the graph that tracing all of them would."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import lowtide
from lowtide._torch import aot, repeats, stamps
from support import assert_agrees, assert_same_gradients, compiled, leaf, run_opt

WIDTH, DEPTH = 8, 4


class Block(nn.Module):
    """`ending` gets the block, its input and its result."""

    def __init__(self, ending=None, scale=2):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)
        self.ending, self.scale, self.rate = ending, scale, 0.0
        self.register_buffer("total", torch.zeros(WIDTH))

    def forward(self, x):
        y = F.dropout(self.linear(self.norm(x)).tanh(), self.rate) * self.scale
        y = x + y.sin() * y.cos()
        return self.ending(self, x, y) if self.ending else y


class Stack(nn.Module):
    def __init__(self, ending=None, call=lambda block, x: block(x), finish=torch.sin):
        super().__init__()
        self.blocks = nn.ModuleList(Block(ending) for _ in range(DEPTH))
        self.call, self.finish = call, finish

    def forward(self, x):
        for block in self.blocks:
            x = self.call(block, x)
        return self.finish(x)


@pytest.fixture
def copied(monkeypatch):
    """Has an entry for each layer that is copied into a graph, and not traced."""
    places, replace = set(), stamps._Place.replace
    monkeypatch.setattr(stamps._Place, "replace", lambda *a: places.add(a[0]) or replace(*a))
    return places


def in_halves(block, x):
    with torch.autocast("cpu"):
        return block(x)


@pytest.mark.parametrize(
    ("call", "dynamic"),
    [
        (lambda block, x: block(x), True),
        (in_halves, False),
        (lambda block, x: checkpoint(block, x, use_reentrant=False), False),
    ],
    ids=["symbolic", "autocast", "checkpoint"],
)
def test_the_graph_file_is_that_of_a_whole_trace(call, dynamic, copied, monkeypatch):
    def write():
        torch.compiler.reset()
        compiled(model, dynamic)(leaf(3, 5, WIDTH))
        return lowtide.plans()[-1]._source.text

    model = Stack(call=call)
    for block in model.blocks:
        block.rate = 0.25
    stamped = write()
    unrolled = run_opt(lowtide.plans()[-1], "--mlir-print-debuginfo")
    assert len(copied) == DEPTH and "blocks.2.linear" in unrolled
    monkeypatch.setattr(repeats, "LEAST_REPEATS", DEPTH + 1)
    assert write() == stamped and len(copied) == DEPTH


def test_each_copy_has_its_own_weights_and_masks(copied):
    model = Stack()
    for block in model.blocks:
        block.rate = 0.5
    assert_agrees(model, leaf(6, WIDTH), rng="eager")
    assert len(copied) == DEPTH


@pytest.mark.parametrize(
    "change",
    [
        lambda block: setattr(block, "scale", 3),
        lambda block: block.linear.requires_grad_(False),
        lambda block: block.linear.register_forward_hook(lambda module, args, y: y + 1),
    ],
    ids=["constant", "frozen", "hook"],
)
def test_a_layer_that_differs_is_traced_by_itself(change, copied):
    change((model := Stack()).blocks[1])
    assert_agrees(model, leaf(6, WIDTH))
    assert len(copied) == DEPTH - 1


def test_a_later_change_to_one_layer_is_noticed():
    twin, x = copy.deepcopy(model := Stack()), leaf(6, WIDTH)
    (function := compiled(twin))(x)
    model.blocks[2].scale = twin.blocks[2].scale = 5
    for each in model, function:
        each(x).sum().backward()
    assert_same_gradients(model, twin)


def count_in_buffer(block, x, y):
    block.total.add_(y.detach().sum(0))
    return y


def turn_off_gradients(block, x, y):
    torch.set_grad_enabled(False)
    return y


def scale_alias(block, x):
    with torch.no_grad():
        y, part = block(x := x.clone())
        part.mul_(2)  # It changes `x` too.
    return x + y


def restore_gradients(block, x):
    y = block(x)
    scale = y.tanh()
    torch.set_grad_enabled(True)
    return y * scale


@pytest.mark.parametrize(
    "given",
    [
        {"ending": count_in_buffer},
        {"ending": lambda block, x, y: (y, x[:2]), "call": scale_alias},
    ],
    ids=["mutation", "alias"],
)
def test_a_layer_that_does_more_than_make_tensors_is_not_copied(given, copied):
    assert_agrees(Stack(**given), leaf(6, WIDTH))
    assert not copied


def test_a_setting_that_a_layer_leaves_behind_holds():
    assert_agrees(Stack(turn_off_gradients, restore_gradients), leaf(6, WIDTH))


def test_a_layer_with_another_tangent_is_traced_by_itself(copied):
    assert_agrees(Stack(finish=torch.sum), leaf(6, WIDTH))
    assert len(copied) == DEPTH - 1


def test_a_result_that_is_not_differentiated_gives_no_gradient():
    def call(block, x):
        y, score = block(x)
        return y + score.argmax()

    model = Stack(lambda block, x, y: (y, y * block.router), call)
    for block in model.blocks:
        block.router = nn.Parameter(torch.randn(WIDTH))
    got, _ = assert_agrees(model, leaf(6, WIDTH))
    assert sum(gradient is None for gradient in got.values()) == DEPTH


@pytest.fixture
def shown(monkeypatch):
    """The number of inputs of each graph that AOTAutograd is given."""
    counts, original = [], aot.aot.aot_module_simplified

    def trace(module, inputs, *args, **kwargs):
        counts.append(len(inputs))
        return original(module, inputs, *args, **kwargs)

    monkeypatch.setattr(aot.aot, "aot_module_simplified", trace)
    return counts


def test_only_one_input_of_a_layer_is_traced_with_the_whole_graph(shown):
    assert_agrees(Stack(), leaf(6, WIDTH))
    assert shown[-1] == DEPTH


def test_inputs_among_the_withheld_weights_are_changed(shown):
    class Counting(Stack):
        def forward(self, x, other):
            y = super().forward(x)
            self.blocks[0].total.add_(y.detach().sum(0))
            return y * other.mul_(2)

    def run(model):
        x, other = torch.ones(6, WIDTH, requires_grad=True), torch.ones(WIDTH, requires_grad=True)
        model(x, changed := other * 3).sum().backward()
        return x.grad, other.grad, changed.detach(), model.blocks[0].total

    twin = copy.deepcopy(model := Counting())
    torch.testing.assert_close(run(compiled(twin)), run(model), rtol=1e-3, atol=1e-5)
    assert_same_gradients(model, twin)
    assert shown[-1] == DEPTH + 2


def test_withheld_weights_are_trained_behind_a_frozen_start(shown):
    model = Stack(finish=lambda y: y.sin().sum())
    for block in model.blocks:
        block.norm.requires_grad_(False)
    twin, x = copy.deepcopy(model), torch.randn(6, WIDTH)
    model(x.clone().requires_grad_()).backward()
    compiled(lambda x: twin(x.clone().requires_grad_()))(x).backward()
    assert_same_gradients(model, twin)
    assert shown[-1] < 2 * DEPTH + 2


@pytest.mark.filterwarnings("ignore:.*create_graph=True")
def test_withheld_weights_have_second_derivatives(shown):
    twin, x = copy.deepcopy(model := Stack()), leaf(6, WIDTH)
    for each in model, compiled(twin):
        (slope,) = torch.autograd.grad(each(x).sum(), x, create_graph=True)
        slope.square().sum().backward()
    assert_same_gradients(model, twin)
    assert shown[-1] == DEPTH


def test_a_weight_that_is_read_elsewhere_too_is_not_withheld(shown):
    class Penalized(Stack):
        def forward(self, x):
            return super().forward(x) + self.blocks[2].linear.bias.square()

    assert_agrees(Penalized(), leaf(6, WIDTH))
    assert shown[-1] == DEPTH + 1


NOTES = []


@torch.library.custom_op("test_repeats::note", mutates_args=())
def note(x: torch.Tensor) -> None:
    NOTES.append(x.shape)


note.register_fake(lambda x: None)
note.register_effect(torch._library.effects.EffectType.ORDERED)


def test_effects_and_checks_beside_copied_layers_stay(copied):
    def finish(y):
        note(y.detach())
        torch.linalg.cholesky(y[:2, :2].detach() * 0 - 1)
        return y.sin()

    with pytest.raises(RuntimeError, match="positive-definite"):
        compiled(Stack(finish=finish))(leaf(6, WIDTH))
    assert len(copied) == DEPTH and NOTES.pop() == (6, WIDTH)
