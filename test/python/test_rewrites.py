"""What becomes of a captured graph before it is planned."""

import pytest
import torch
import torch.nn.functional as F

from lowtide._ir.graph import Node, Tensor
from lowtide._ir.sizes import Symbol
from lowtide._ops import operators, trials
from lowtide._ops.loops import find_loops
from lowtide._rewrite import decompose, tangents
from lowtide._rewrite.masks import Masks
from lowtide._toolchain.targets import Target
from support import assert_agrees, capture_graph, compiled, leaf, list_calls, simplify

pytestmark = pytest.mark.usefixtures("on_host")


@pytest.fixture
def on_host():
    with torch.device("cpu"):
        yield


def names(nodes):
    return [node.op.overloadpacket.__name__ for node in nodes]


def test_backward_loses_the_work_of_an_output_without_a_tangent():
    graph = capture_graph(lambda a, b: (a.exp().sum(), b.sin()), leaf(4), leaf(4))
    assert tangents.guess(graph) == {0} and "cos" in names(graph.backward)
    specialized = tangents.specialize(graph, {0})
    assert "cos" not in names(specialized.backward) and list(specialized.gradients) == [0]


@pytest.mark.parametrize(
    "function",
    [
        F.gelu,
        F.logsigmoid,
        F.hardswish,
        F.glu,
        lambda x: x.softmax(-1),
        lambda x: F.layer_norm(x, x.shape[-1:]),
        lambda x: F.avg_pool2d(x, 2),
        lambda x: F.conv2d(x, x),
        lambda x: F.pad(x, (1, 1, 1, 1), "reflect"),
        F.softplus,
    ],
)
def test_a_formula_is_linear_in_the_gradients_that_it_is_said_to_take(function):
    graph = capture_graph(function, leaf(2, 4, 6, 6))
    [node] = (node for node in graph.backward if "backward" in node.op.name())
    [taken] = operators.list_linear(node)
    values = {tensor: 0.5 + torch.rand(tensor.sizes) for tensor in node.inputs}

    def run(scale):
        scaled = {t: value * scale if t in taken else value for t, value in values.items()}
        args = [scaled[arg] if isinstance(arg, Tensor) else arg for arg in node.args]
        return [result for result in trials.call(node.op, args) if result is not None]

    torch.testing.assert_close(run(-4), [-4 * result for result in run(1)])


def test_a_formula_with_two_gradients_is_linear_only_in_both_together():
    first, second, other, result = (Tensor.dense(torch.float32, (2, 4)) for _ in range(4))
    op = torch.ops.aten._thnn_fused_lstm_cell_backward_impl.default
    node = Node(op, (first, second, other, other, other, False), [result])
    assert operators.list_linear(node) == [[first, second]]


def test_an_operator_gives_way_to_its_parts():
    graph = capture_graph(lambda x: x.logsumexp(-1), leaf(4, 8))
    assert names(graph.forward) == ["logsumexp"]
    found = names(decompose.expand(graph).forward)
    assert "logsumexp" not in found and {"amax", "exp", "log"} <= set(found)


@pytest.mark.parametrize("counts", [True, False])
def test_one_pick_from_each_row_becomes_a_kernel(counts):
    def pick(x, rows, columns):
        return x[torch.arange(4) if counts else rows, columns]

    assert_agrees(pick, leaf(4, 8), torch.tensor([3, 3, 0, -1]), torch.tensor([7, -8, 2, -1]))
    assert ({"index", "index_put"} <= set(list_calls(simplify()))) != counts


@pytest.mark.host_assertion
@pytest.mark.parametrize("index", [8, -9])
def test_a_pick_that_is_out_of_range_is_refused(index):
    with pytest.raises(RuntimeError, match="out of bounds"):
        compiled(lambda x, at: x[torch.arange(2), at])(leaf(2, 8), torch.tensor([0, index]))


@pytest.mark.parametrize(
    "pick",
    [
        lambda x, at: x[at],
        lambda x, at: x[:, at.t()],
        lambda x, at: x.transpose(1, 2)[at[0], :3].transpose(0, 1),
        lambda x, at: x.index_put((at,), x[at].tanh(), accumulate=True),
    ],
)
def test_whole_slices_are_selected_on_the_host(pick):
    args = leaf(5, 6, 4), torch.tensor([[0, -1, 4], [-5, 2, 2]])
    graph = decompose.expand(capture_graph(pick, *args))
    assert {"index", "index_put"}.isdisjoint(names(graph.forward + graph.backward))
    assert_agrees(pick, *args)


@pytest.mark.host_assertion
@pytest.mark.parametrize("index", [5, -6])
def test_a_slice_that_is_out_of_range_is_refused(index):
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        compiled(lambda x, at: x[at])(leaf(5, 6), torch.tensor([0, index]))


@pytest.mark.parametrize(
    ("flags", "is_dropped", "is_causal"),
    [
        ((True, False, True), True, True),
        ((False, True, False), True, False),
        ((False, False, True), False, True),
        ((False, False, False), False, False),
    ],
)
def test_a_mask_is_dropped_as_its_flags_say(flags, is_dropped, is_causal):
    def attend(q, padding):
        mask = torch.ones(8, 8, dtype=torch.bool).tril() & padding
        return F.scaled_dot_product_attention(q, q, q, mask).sum()

    graph = capture_graph(attend, leaf(1, 2, 8, 4), torch.ones(8, dtype=torch.bool))
    masks = Masks(graph, Target())
    assert (len(masks.fixed_probe.outputs), len(masks.varying_probe.outputs)) == (0, 3)
    dropped = masks.drop(graph, flags)
    calls = [n for n in dropped.forward + dropped.backward if "attention" in n.op.name()]
    found = [(call.argument("attn_mask") is None, call.argument("is_causal")) for call in calls]
    assert found == [(is_dropped, is_causal)] * 2


def test_an_absent_gradient_is_not_added():
    def both(x):
        return (y := x.exp()).sin().sum(), y

    compiled(both)(leaf(4, 8))[0].backward()
    assert "arith.addf" not in simplify().partition("tide.end_forward")[2]


def test_an_activation_is_cast_once_for_all_its_products():
    weights = [leaf(8, 8) for _ in range(3)]

    @torch.autocast("cpu", torch.bfloat16)
    def project(x):
        x = x.exp()
        return [F.linear(x, weight) for weight in weights]

    compiled(project)(torch.ones(4, 8))
    forward = simplify().partition("tide.end_forward")[0]
    assert forward.count("arith.truncf") == 1 + len(weights)


def test_a_pointwise_call_never_claims_to_sum_over_a_size_that_a_guard_holds_at_one():
    operand = Tensor.dense(torch.float32, (4, Symbol(0, 1)))
    node = Node(torch.ops.aten.sin.default, (operand,), [Tensor.dense(torch.float32, (4, 1))])
    assert find_loops(node) == [{operand: 0, node.outputs[0]: 0}]
