"""Each operator, forward and backward, against eager."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import lowtide
from support import assert_agrees, compiled, leaf

ACTIVATIONS = [
    F.relu, F.gelu, F.silu, F.leaky_relu, F.hardtanh, F.relu6, F.hardswish, F.hardsigmoid,
    torch.sigmoid, torch.tanh, torch.erf, torch.exp, torch.abs, torch.neg,
    lambda x: F.gelu(x, approximate="tanh"),
]  # fmt: skip

# Each takes two tensors of 5 x 6 x 38.
FAMILIES = {
    "activations": lambda x, y: [f(3 * x) for f in ACTIVATIONS] + [F.glu(y), F.glu(y, 1)],
    "arithmetic": lambda x, y: [
        torch.add(x, y[0], alpha=2), 3 - x, torch.sub(x, y[:, :1], alpha=0.5), x / (y.abs() + 1),
        torch.addcmul(x, y, y, value=2), torch.addcdiv(x, x, y * y + 1), x**2, x**3,
        (x * x + 1) ** -0.5, (x * x + 1).log(), (x * x + 1).sqrt(), (y * y + 1).reciprocal(),
        torch.maximum(x, y), torch.minimum(x, y), x.clamp(-0.5, 0.25), x.clamp(min=y), x.sign(),
    ],
    "masks": lambda x, y: [
        torch.where((x > 0) & ~(y >= 0.5), x, y), x.masked_fill(y[0] < 0, -2), x.tril(1),
        x.triu(-1),
        (x <= y) | (x == 0), torch.logical_not(x), x.long() != 1, (3 * x).int().float(), x.bool(),
        x * torch.arange(3, 79, 2), torch.ones_like(x) + torch.full((38,), 2.5, dtype=x.dtype),
    ],
    "reductions": lambda x, y: [
        x.sum(), x.sum(0), x.sum((0, 2), keepdim=True), x.mean(1), y.mean(), x.amax(-1), x.amin(0),
        y.max(), x.var(1), y.var((1, 2), correction=0), x.norm(dim=-1), (x > 0).sum(1),
        x.softmax(-1), x.softmax(0), y.log_softmax(1), y.transpose(0, 2).log_softmax(-1),
    ],
    "movement": lambda x, y: [
        torch.cat([x, 2 * y[:, :2]], 1), torch.cat([x[..., 19:], -x[..., :19]], -1),
        torch.stack([x, y]), torch.cat([x, y] * 3), F.pad(x, (1, 2, 0, 3), value=1.5),
        x[1:4, -2] * 2,
        x[:, ::2] + 1, (x + y).permute(2, 0, 1).reshape(38, 30).tanh(),
        (x * y).view(10, 114).sum(0),
        (x + 1).unfold(2, 5, 3).exp(), torch.slice_scatter(x, y[:2], 0, 1, 3),
        torch.select_scatter(x, y[0], 0, -1),
    ],
    "library calls": lambda x, y: [
        x @ y.mT, x.cumsum(1), x.sin(), x.flip(0), x[:, [0, 2, 2]], F.elu(x), F.softplus(y),
        x.logsumexp(2), x.roll(2, 1), x.repeat(2, 1, 1), F.interpolate(x, scale_factor=2.0),
        x.div(2, rounding_mode="floor"), F.scaled_dot_product_attention(x[None], y[None], y[None]),
    ],
}  # fmt: skip
TOLERANCES = {torch.float32: 2e-5, torch.float64: 1e-11, torch.bfloat16: 4e-2, torch.float16: 5e-3}


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_family(family, dtype):
    x, y = leaf(5, 6, 38, dtype=dtype), leaf(5, 6, 38, dtype=dtype)
    got, want = assert_agrees(FAMILIES[family], x, y, tolerance=TOLERANCES[dtype])
    for name in got:
        assert got[name].stride() == want[name].stride(), name


@pytest.mark.parametrize("family", FAMILIES)
def test_family_with_symbolic_sizes(family):
    assert_agrees(FAMILIES[family], leaf(5, 6, 38), leaf(5, 6, 38), dynamic=True)


def test_infinities_and_nans():
    def function(x):
        functions = [torch.exp, torch.log, torch.tanh, torch.erf, torch.sigmoid, torch.sqrt, F.relu]
        rows = x.view(-1, 2)
        return [f(x) for f in functions] + [
            x.clamp(0, 1),
            rows.amax(1),
            rows.amin(1),
            rows.softmax(1),
        ]

    x = torch.tensor(
        [0, -0.0, 1e-20, -1e-20, 30, -30, 200, -200, 1e30, 1, math.inf, 1, -math.inf, 1]
    )
    x = torch.cat([x, torch.tensor([math.nan, 1, 1, math.nan, -math.inf, -math.inf])])
    assert_close(compiled(function)(x), function(x), equal_nan=True, atol=1e-30, rtol=1e-5)


@pytest.mark.parametrize("sizes", [(3, 70000), (70000, 3), (2100, 130), (1, 1), (2, 3, 40000)])
def test_long_reductions(sizes):
    def function(x):
        return x.sum(), (x * x).mean(0), x.amax(-1), x.softmax(0), x.softmax(-1)

    assert_agrees(function, leaf(*sizes), tolerance=2e-4)


def test_a_long_sum_keeps_its_precision():
    x = torch.full((2**24 + 43,), 0.1)
    assert_close(compiled(lambda x: x.sum())(x).double(), x.double().sum(), rtol=1e-5, atol=0)


MODULES = {
    "layer norm": lambda: nn.LayerNorm((9, 10)),
    "plain layer norm": lambda: nn.LayerNorm(10, elementwise_affine=False),
    "rms norm": lambda: nn.RMSNorm(10),
    "batch norm": lambda: nn.BatchNorm2d(8),
    "frozen batch norm": lambda: nn.BatchNorm2d(8).eval(),
    "untracked batch norm": lambda: nn.BatchNorm2d(8, affine=False, track_running_stats=False),
    "group norm": lambda: nn.Sequential(nn.GroupNorm(2, 8), nn.Conv2d(8, 6, 3), nn.GroupNorm(3, 6)),
    "instance norm": lambda: nn.InstanceNorm2d(8, affine=True, track_running_stats=True),
    "convolutions": lambda: nn.Sequential(
        nn.Conv2d(8, 12, (3, 2), (2, 1), (1, 2), (1, 2)), nn.Conv2d(12, 8, 1), nn.MaxPool2d(2, 1),
        nn.Conv2d(8, 8, 1, 2, bias=False), nn.Conv2d(8, 8, 3, padding=1, groups=4),
        nn.ConvTranspose2d(8, 1, 3, 2), nn.AvgPool2d(2), nn.Conv2d(1, 3, 2), nn.Flatten(),
    ),
    "depthwise convolutions": lambda: nn.Sequential(
        nn.Conv2d(8, 8, 5, padding=2, groups=8), nn.Conv2d(8, 8, (3, 2), 1, (2, 1), 2, groups=8),
        nn.Conv2d(8, 8, 7, 2, 3, groups=8), nn.Flatten(2), nn.Conv1d(8, 8, 4, padding=3, groups=8),
    ),
    "1-d convolutions": lambda: nn.Sequential(
        nn.Flatten(2), nn.Conv1d(8, 16, 1), nn.GLU(1), nn.Conv1d(8, 8, 5, 2, 2), nn.BatchNorm1d(8),
        nn.Conv1d(8, 8, 3, groups=8), nn.ConvTranspose1d(8, 4, 3, 2, output_padding=1),
    ),
    "3-d convolutions": lambda: nn.Sequential(
        nn.Unflatten(2, (3, 3)), nn.Conv3d(8, 8, 2, padding=(1, 0, 1)), nn.Tanh(),
        nn.Conv3d(8, 2, 1),
    ),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(10, 4)),
}  # fmt: skip


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", MODULES)
def test_module(name, dynamic):
    module = MODULES[name]()
    for parameter in module.parameters():
        nn.init.normal_(parameter, 0.1, 0.3)
    got, want = assert_agrees(module, leaf(4, 8, 9, 10), dynamic=dynamic)
    assert got["output 0"].stride() == want["output 0"].stride()


def test_weight_gradient_over_slices_of_the_batch():
    assert_agrees(nn.Conv2d(16, 4, 5, padding=2), leaf(5, 16, 72, 72))


@pytest.mark.parametrize("weighted", [False, True])
def test_cross_entropy(weighted):
    def function(x, target, weight):
        kinds = ("none", "mean", "sum")
        return [F.cross_entropy(x, target, weight, reduction=kind) for kind in kinds]

    target = torch.tensor([3, -100, 0, 36, 3])
    assert_agrees(function, leaf(5, 37), target, torch.rand(37) if weighted else None)


@pytest.mark.host_assertion
def test_a_target_out_of_range_is_an_error():
    with pytest.raises(RuntimeError, match="Target is out of bounds"):
        compiled(lambda x, t: F.cross_entropy(x, t))(leaf(2, 5), torch.tensor([1, 5]))


def test_embedding():
    embedding = nn.Embedding(11, 7, padding_idx=2)
    assert_agrees(embedding, torch.randint(11, (5, 4)).t())


@pytest.mark.host_assertion
def test_an_embedding_index_out_of_range_is_an_error():
    with pytest.raises(IndexError, match="out of range"):
        compiled(nn.Embedding(11, 7))(torch.full((5, 4), 11).t())


def test_other_element_types_pass_through():
    def function(x, pixels):
        spectrum = torch.view_as_real(torch.fft.rfft(x)).square().sum(-1)
        return spectrum, (pixels + 1).float() / 255, x.detach().view(torch.int32) + 1

    with torch.no_grad():
        assert_agrees(function, torch.randn(3, 8), torch.randint(256, (4,), dtype=torch.uint8))


@torch.library.custom_op("lowtide_test::scaled_pair", mutates_args=())
def scaled_pair(x: torch.Tensor, factor: float, label: str) -> list[torch.Tensor]:
    CALLS.append(label)
    return [x * factor, x.t().contiguous()]


CALLS = []
scaled_pair.register_fake(
    lambda x, factor, label: [torch.empty_like(x), x.new_empty(x.shape[::-1])]
)
scaled_pair.register_autograd(lambda _, grads: (grads[0] * 3 + grads[1].t(), None, None))


def test_a_custom_operator_is_planned_and_runs_once():
    label = 'quotes " and \\ and é\n'
    CALLS.clear()
    assert_agrees(lambda x: [y.sin() for y in scaled_pair(x, 3.0, label)], leaf(4, 5), budget="min")
    assert [label, label] == CALLS
    assert [plan.planned_share for plan in lowtide.plans()] == [1]


@torch.library.custom_op("lowtide_test::count_and_double", mutates_args=["count"])
def count_and_double(x: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
    count.add_(1)
    return 2 * x


@torch.library.custom_op("lowtide_test::halve", mutates_args=["x"])
def halve(x: torch.Tensor) -> None:
    x.div_(2)


count_and_double.register_fake(lambda x, count: torch.empty_like(x))


def test_custom_operators_that_change_their_arguments():
    def function(x, count):
        scale = count_and_double(x.detach(), count)
        before = scale + count
        halve(scale)
        return x * scale * before

    x, count = leaf(3, 4), torch.zeros(1)
    got = compiled(function, budget="min")(x, count)
    want = function(x, torch.zeros(1))
    assert_close(
        [got, *torch.autograd.grad(got.sum(), x)], [want, *torch.autograd.grad(want.sum(), x)]
    )
    assert count == 1


@torch.library.custom_op("lowtide_test::describe_storage", mutates_args=())
def describe_storage(x: torch.Tensor) -> torch.Tensor:
    return torch.tensor([x.storage_offset(), x.untyped_storage().nbytes()])


describe_storage.register_fake(lambda x: x.new_empty(2, dtype=torch.long))


def test_operators_find_storages_as_they_were_traced():
    def function(x):
        pooled = F.adaptive_avg_pool2d(x.permute(0, 3, 1, 2), 1).flatten(1)
        hidden = x.exp()
        diagonal = hidden.as_strided((3,), (5,), 2)
        return pooled * 2, diagonal * 2, describe_storage(hidden[1:].detach())

    assert_agrees(function, leaf(2, 3, 3, 4))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("sizes", [(2, 16, 32), (3, 37, 9), (1, 300, 259)])
def test_transposes_in_squares(sizes, dynamic):
    def function(x, y):
        turned = x.mT * y
        masks = (x > 0).mT.contiguous(), x.bfloat16().mT.contiguous(), x.double().mT.contiguous()
        return turned.contiguous(), (y.mT + x).mT.contiguous(), F.pad(x.mT, (1, 2)) * 2, *masks

    assert_agrees(function, leaf(*sizes), leaf(sizes[0], sizes[2], sizes[1]), dynamic=dynamic)


@pytest.mark.usefixtures("products")
def test_a_shared_weights_gradient_is_summed_in_its_products(budget):
    layer = nn.Sequential(nn.Linear(24, 24), nn.Tanh())
    assert_agrees(nn.Sequential(layer, layer, layer), leaf(70, 24), budget=budget)


def test_a_rotation_is_one_kernel_each_way(both_generators):
    def rotate(x, cos, sin):
        x = x.transpose(1, 2)
        return x * cos + torch.cat([-x[..., 8:], x[..., :8]], -1) * sin

    assert_agrees(rotate, leaf(2, 5, 3, 16), torch.randn(5, 16), torch.randn(5, 16))
    steps = lowtide.plans()[-1]._require_source().report.steps
    assert [step.name for step in steps].count("kernel") == 2


def test_a_stack_of_strided_matrices_is_relaid_for_its_product():
    def join(a, b):
        return torch.einsum("ikc,jkc->ijc", a.sin(), b.cos()).tanh()

    assert_agrees(join, leaf(9, 10, 6), leaf(11, 10, 6))
    text = lowtide.plans()[-1]._require_source().text
    assert text.count("<preferred") == text.count('"aten::bmm') == 3


@pytest.mark.parametrize("dynamic", [False, True])
def test_complex_numbers_are_moved_by_generated_code(dynamic, both_generators):
    def filter_low(x, weight):
        low = torch.fft.rfft2(x)[..., :3, :4] * weight
        both = torch.cat([low, F.pad(weight[1:], (0, 0, 1, 0))[None]])
        return torch.fft.irfft2(both, x.shape[-2:]), torch.view_as_real(torch.stack([low, low]))

    weight = torch.randn(3, 4, dtype=torch.complex64, requires_grad=True)
    assert_agrees(filter_low, leaf(2, 8, 10), weight, dynamic=dynamic)
    steps = {step.name for step in lowtide.plans()[-1]._require_source().report.steps}
    assert not steps & {"aten::cat", "aten::stack", "aten::slice_backward"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
def test_an_assignment_to_a_slice_copies_nothing_more(dtype):
    def assign(x, y):
        x = x * 2
        x[:, 2:5], x[:, 7] = y, y[:, 0]
        x[1:3, :3] = y[0]
        return x.sin()

    given = (torch.randn(6, n, dtype=dtype, requires_grad=True) for n in (9, 3))
    assert_agrees(assign, *given)
    steps = {step.name for step in lowtide.plans()[-1]._require_source().report.steps}
    assert dtype.is_complex or "aten::copy" not in steps


@pytest.mark.parametrize(
    "make",
    [lambda: nn.BatchNorm2d(4), lambda: nn.GroupNorm(2, 4), lambda: nn.LayerNorm([16, 16])],
    ids=["batch", "group", "layer"],
)
def test_a_norm_of_halves_keeps_its_statistics_in_fp32(make):
    x, tangent = ((torch.randn(8, 4, 16, 16) + mean).bfloat16() for mean in (20, 0.5))
    norm, exact = make(), make().double()
    compiled(norm)(x).backward(tangent)
    exact(x.double()).backward(tangent.double())
    torch.testing.assert_close(norm.weight.grad.double(), exact.weight.grad, atol=2e-2, rtol=1e-2)
