"""Recurrent layers, scans and unrolled recurrences are recomputed in stretches of time."""

import copy

import pytest
import torch
from torch import nn
from torch._higher_order_ops import scan
from torch.autograd import grad
from torch.nn.utils import parametrizations, rnn

import lowtide
from lowtide._torch import tracer
from support import assert_agrees, assert_same, compiled, leaf, memory_use, run_step

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def assert_planned_whole():
    assert not tracer.breaks
    assert {plan.unplanned_reason for plan in lowtide.plans()} == {None}


def measure(step, model):
    step()
    model.zero_grad()
    return memory_use(step)[0]


class Layers(nn.Module):
    def __init__(self, layers, pick=lambda output, state: (output, state)):
        super().__init__()
        self.layers, self.pick = layers, pick

    def forward(self, x, *state):
        self.layers.flatten_parameters()
        return self.pick(*self.layers(x, state[0] if len(state) == 1 else state or None))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (nn.LSTM, {"num_layers": 2, "batch_first": True}),
        (nn.LSTM, {"num_layers": 2, "proj_size": 4, "bias": False, "bidirectional": True}),
        (nn.LSTM, {"num_layers": 3, "dropout": 0.3, "batch_first": True}),
        (nn.GRU, {"num_layers": 2, "bidirectional": True, "dropout": 0.3}),
        (nn.RNN, {"nonlinearity": "relu", "bias": False}),
    ],
)
def test_layers_agree_with_given_states(kind, settings):
    layers = kind(5, 8, **settings)
    count = layers.num_layers * (1 + layers.bidirectional)
    widths = (layers.proj_size or 8, 8) if kind is nn.LSTM else (8,)
    x = leaf(3, 37, 5) if layers.batch_first else leaf(37, 3, 5)
    assert_agrees(Layers(layers), x, *(leaf(count, 3, n) for n in widths), rng="eager")
    assert_planned_whole()


def test_only_the_last_state_and_some_weights_train():
    model = Layers(nn.LSTM(5, 8, 2), lambda output, state: state[0][-1])
    model.layers.weight_hh_l0.requires_grad_(False)
    assert_agrees(model, torch.randn(40, 5))
    assert_planned_whole()


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("norm", [parametrizations.weight_norm, nn.utils.weight_norm])
def test_weights_that_are_computed(norm):
    def make():
        torch.manual_seed(0)
        return Layers(norm(nn.GRU(5, 8), "weight_hh_l0"))

    model, twin, x = make(), make(), leaf(20, 3, 5)
    planned = compiled(twin)
    for _ in range(2):
        assert_same(run_step(planned, [x], {}), run_step(model, [x], {}))
        for weight in (*model.parameters(), *twin.parameters()):
            weight.detach().mul_(0.5)
    assert_planned_whole()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    model, x = nn.RNN(5, 8, 2), torch.randn(40, 3, 5)
    with mode():
        torch.testing.assert_close(compiled(model)(x), model(x))
    assert_planned_whole()


def test_symbolic_sizes_share_a_graph_and_keep_a_budget(recwarn):
    model = Layers(nn.LSTM(16, 16, 2), lambda output, _: output.square().sum())
    twin = copy.deepcopy(model)
    planned = compiled(twin, dynamic=True, budget="2MiB")
    for index, sizes in enumerate([(200, 12), (7, 9), (48, 20)]):
        x = torch.randn(*sizes, 16)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_same(run_step(planned, [x], {}), run_step(model, [x], {}))
            assert memory_use(lambda x=x: planned(x).backward())[0] <= 2**21
        model.zero_grad(), twin.zero_grad()
    assert not tracer.breaks and not [
        str(w.message) for w in recwarn if "Lowtide" in str(w.message)
    ]


def test_a_long_sequence_is_cut_in_time_and_in_samples():
    model = Layers(nn.LSTM(32, 32, 2), lambda output, _: output.square().sum())
    x = torch.randn(200, 64, 32)
    assert_agrees(model, x, budget="min")
    plan, planned = lowtide.plans()[-1], compiled(model, budget="min")
    eager = measure(lambda: model(x).backward(), model)
    assert measure(lambda: planned(x).backward(), model) <= plan.peak_bytes < eager / 20
    assert plan.eager_peak_bytes == pytest.approx(eager, rel=0.2)


def test_packed_sequences_stay_in_eager():
    layers = nn.LSTM(5, 8)

    def step(x):
        packed = rnn.pack_padded_sequence(x.sin(), [9, 4, 2])
        return layers(packed)[0].data.cos()

    assert_agrees(step, leaf(9, 3, 5))


def test_autocast_on_a_cpu_stays_in_eager():
    layers = nn.GRU(5, 8)
    with torch.autocast("cpu"):
        assert_agrees(lambda x: layers(x.sin())[0].cos(), leaf(9, 3, 5), tolerance=0.02)
    assert "autocast" in tracer.breaks[0].reason


@pytest.mark.runs_no_graph
def test_other_backends_see_no_change():
    graphs, layers = [], nn.LSTM(5, 8)
    lowtide.plan(layers, (torch.randn(9, 3, 5),))
    torch.compile(layers, backend=lambda graph, _: graphs.append(graph) or graph)(leaf(9, 3, 5))
    assert graphs == []


def test_a_prediction_for_an_absent_gpu():
    model = Layers(nn.LSTM(64, 64, 2, bidirectional=True), lambda output, _: output.float().sum())
    found = lowtide.plan(model, (torch.randn(2000, 16, 64),), device="h100", autocast=torch.float16)
    assert found.peak_bytes < found.eager_peak_bytes / 3


class Scanned(nn.Module):
    def __init__(self, reverse):
        super().__init__()
        self.grow, self.shrink, self.reverse = nn.Linear(16, 256), nn.Linear(256, 16), reverse

    def forward(self, state, sequence):
        def step(state, x):
            state = self.shrink(self.grow(state + x).tanh()).sin()
            return state, state.sum(-1)

        state, outputs = scan(step, state, sequence, reverse=self.reverse)
        return state.sum() + outputs.cumsum(0).square().mean()


def test_a_reversed_scan_agrees():
    assert_agrees(Scanned(reverse=True), leaf(2, 16), leaf(19, 2, 16))


def test_a_scan_is_recomputed_in_stretches():
    model, args = Scanned(reverse=False), (leaf(32, 16), leaf(83, 32, 16))
    planned = compiled(twin := copy.deepcopy(model), budget="min")
    assert_same(run_step(planned, args, {}), run_step(model, args, {}))
    peak = measure(lambda: grad(planned(*args), [*args, *twin.parameters()]), twin)
    plan = lowtide.plans()[-1]
    assert peak <= plan.peak_bytes < plan.eager_peak_bytes / 2


def test_an_unrolled_cell_is_recomputed_in_stretches():
    cell, sequence = nn.LSTMCell(8, 16), torch.randn(25, 512, 8)

    def loss(sequence):
        state = None
        for x in sequence:
            state = cell(x, state)
        return state[0].square().sum()

    planned = compiled(loss, budget="lean")
    eager = measure(lambda: loss(sequence).backward(), cell)
    assert measure(lambda: planned(sequence).backward(), cell) < eager / 2
