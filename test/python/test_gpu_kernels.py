"""The GPU's kernels on odd sizes and strides, and what the emulator makes of planted faults."""

import math
import os
import random
import re

import pytest
import torch
import torch.nn.functional as F

import emulator
import lowtide
from loops import Loops
from support import assert_agrees, assert_same, compiled, leaf, run_step, traced

SIZES = [1, 2, 3, 4, 5, 8, 12, 16, 17, 31, 32, 33, 40, 64, 70, 96, 129, 256, 520, 1031, 4100, 20000]


def strided(rng, sizes, dtype):
    """Dense, or with its dimensions in another order, gaps, a shifted start or a broadcast."""
    order = list(range(len(sizes)))
    if rng.random() < 0.4:
        rng.shuffle(order)
    strides, reach = [0] * len(sizes), 1
    for dim in reversed(order):
        if rng.random() > 0.1:
            strides[dim] = reach * rng.choice([1] * 9 + [2])
            reach = strides[dim] * sizes[dim] + rng.choice([0] * 6 + [1, 2, 4])
    start = rng.choice([0, 0, 0, 1, 4])
    storage = torch.randn(start + reach).to(dtype)
    return storage.as_strided(sizes, strides, start).detach().requires_grad_()


def some_dims(rng, x):
    return rng.sample(range(x.dim()), rng.randint(1, x.dim()))


STEPS = [
    lambda rng, x, y: rng.choice([torch.tanh, torch.sigmoid, F.gelu, F.silu, torch.erf])(x),
    lambda rng, x, y: x * y.tanh() + y.narrow(rng.randrange(x.dim()), 0, 1),
    lambda rng, x, y: torch.where(y > 0, x, (y * y + 1).log()),
    lambda rng, x, y: x.softmax(dim := rng.randrange(x.dim())) * x.shape[dim] ** 0.5,
    lambda rng, x, y: x.log_softmax(-1) + math.log(x.shape[-1]),
    lambda rng, x, y: x - (x * y).mean(some_dims(rng, x), keepdim=True),
    lambda rng, x, y: x + y.detach().amax(some_dims(rng, x), keepdim=True),
    lambda rng, x, y: (
        x * (y > 0).sum(dims := some_dims(rng, x), True) / math.prod(x.shape[d] for d in dims)
    ),
    lambda rng, x, y: F.layer_norm(x + y, x.shape[-1:], eps=0.1),
    lambda rng, x, y: torch.cat(x.chunk(2, dim := rng.randrange(x.dim()))[::-1], dim),
    lambda rng, x, y: (x.double() * y).mean(rng.randrange(x.dim()), keepdim=True).float() + x,
]


@pytest.mark.parametrize("seed", range(int(os.environ.get("LOWTIDE_TEST_SEEDS", "40"))))
def test_random_fused_kernels(seed, target):
    rng = random.Random(seed)
    sizes = [math.inf]
    while not 16 <= math.prod(sizes) <= 150_000:
        sizes = rng.choices(SIZES, k=rng.choice([1, 2, 2, 2, 3, 3, 4]))
    dtype = rng.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16])
    x, y = (strided(rng, sizes, dtype) for _ in range(2))

    def function(x, y):
        rng, x, y = random.Random(seed), x.float(), y.float()
        for _ in range(rng.randint(1, 4)):
            x = rng.choice(STEPS)(rng, x, y)
        turned = x.permute(rng.sample(range(x.dim()), x.dim())).contiguous()
        return (turned * 2).to(dtype), x.mean(some_dims(rng, x)) + y.mean()

    if target == "emulated-cuda":
        emulator.driver().lowtideSetOrder(seed)
    tolerance = {torch.float32: 2e-4, torch.bfloat16: 1e-2, torch.float16: 2e-3}[dtype]
    assert_agrees(traced(function, x, y), x, y, tolerance=tolerance)


def test_one_kernel_serves_every_smaller_size():
    def function(x):
        return (x + 1).softmax(-1), x.sum(0), x.tanh().t().contiguous(), x.flatten() * 2

    planned = compiled(function, dynamic=True)
    for sizes in [(120, 250), (2, 3), (33, 129), (127, 4), (5, 256)]:
        x = leaf(*sizes)
        assert_same(run_step(planned, [x], {}), run_step(function, [x], {}))


@pytest.mark.parametrize("dynamic", [False, True])
def test_rows_that_share_their_scales_end_anywhere(dynamic):
    def function(x, scale, shift):
        return (x * scale + shift).to(x.dtype)

    planned = compiled(function, dynamic=dynamic)
    for samples, rows in (3, 67), (2, 34), (3, 2):
        x = torch.randn(samples, rows, 24).bfloat16()
        args = x, torch.randn(samples, 1, 24), torch.randn(24)
        assert torch.equal(planned(*args), function(*args))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.uint8, torch.float64])
@pytest.mark.parametrize("sizes", [(72, 136), (66, 130), (40, 12)])
def test_wide_chunks_are_turned_in_tiles_that_overhang(sizes, dtype):
    def function(x, y):
        return (x.mT + y).contiguous(), (y + 1).mT.contiguous()

    x, y = (torch.randint(100, (2, *each)).to(dtype) for each in (sizes, sizes[::-1]))
    assert all(map(torch.equal, compiled(function)(x, y), function(x, y)))


@pytest.mark.parametrize(
    "reduce",
    [
        lambda x: x.tanh().sum(0),
        lambda x: (x.detach() - 9).amax(0) + (x.detach() + 9).amin(0),
        lambda x: F.pad(x, (0, 0, 2, 1)).exp().mean(0),
        lambda x: (x * x).mean() + (x > 0).sum(),
    ],
    ids=["sum", "extremes", "padded", "whole"],
)
def test_reductions_are_split_at_any_size(reduce):
    planned = compiled(reduce, dynamic=True)
    for sizes in [(2039, 61), (2048, 64), (1025, 33), (3, 2)]:
        x = leaf(*sizes)
        assert_same(run_step(planned, [x], {}), run_step(reduce, [x], {}))
    assert len(lowtide.plans()) == 1
    assert_agrees(reduce, leaf(2039, 40), dynamic=False)


@pytest.mark.parametrize("dim", [0, 1])
def test_long_softmax_with_special_values(dim):
    """A row that is too long for registers gets its maximum and its sum in one pass."""
    x = torch.randn(8, 40000) * 10
    x[0] = torch.linspace(-300, 300, 40000)
    x[1, :-3] = -math.inf
    x[2] = -math.inf
    x[3, 777], x[4, 777], x[5, 30000] = math.inf, math.nan, 3e38
    x[6] -= 1e4
    x = x if dim == 1 else x.t().contiguous()

    def function(x):
        return x.log_softmax(dim), (x * 0.5).softmax(dim)

    for got, want in zip(compiled(function)(x), function(x.double()), strict=True):
        torch.testing.assert_close(got, want.float(), equal_nan=True, rtol=1e-5, atol=1e-5)


def test_special_values():
    def function(x):
        functions = [torch.exp, torch.log, torch.tanh, torch.erf, torch.sqrt, torch.Tensor.bfloat16]
        return [f(x) for f in functions] + [x.view(-1, 2).amax(1), x.view(2, -1).amin(0)]

    x = torch.tensor([0, -0.0, math.inf, -math.inf, math.nan, 1e-40, 1, -1, 88, -104, 1e30, 0.5])
    for got, want in zip(compiled(function)(x), function(x), strict=True):
        torch.testing.assert_close(got, want, equal_nan=True)


@pytest.mark.parametrize("width", [64, 37])
def test_masks_do_not_depend_on_the_family_of_kernel(width):
    results = []
    for after in (
        torch.clone,
        lambda y: y.t().contiguous().t(),
        lambda y: y * (y.amax(1, True) / 2),
    ):
        torch.compiler.reset()
        torch.manual_seed(0)
        results.append(compiled(lambda x, f=after: f(F.dropout(x, 0.5)))(torch.ones(40, width)))
    assert results[0].mean().item() == pytest.approx(1, abs=0.1)
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


@pytest.mark.real_gpu
def test_more_elements_than_32_bits_count():
    x = torch.zeros(2**16 + 1, 2**15, dtype=torch.bfloat16)
    x[-1, -1] = 1
    doubled, rows, columns = compiled(lambda x: (x * 2, x.sum(1), x.sum(0)))(x)
    assert (doubled[-1, -1], rows[-1], columns[-1], rows.sum(), columns.sum()) == (2, 1, 1, 1, 1)


@pytest.mark.emulated
def test_no_order_of_threads_changes_a_bit():
    function, x = compiled(lambda x: (x.sum(0), x.log_softmax(1), x.sum())), leaf(300, 700)
    results = []
    for order in range(3):
        emulator.driver().lowtideSetOrder(order)
        results.append(run_step(function, [x], {}))
    for other in results[1:]:
        assert_same(other, results[0], tolerance=0)


SHARING = {
    "rows": (lambda x: x.sum(1), (20, 1000)),
    "columns": (lambda x: x.sum(0), (128, 500)),
    "transpose": (lambda x: x.t().contiguous(), (100, 100)),
}


@pytest.mark.emulated
@pytest.mark.parametrize("order", [0, 1])
@pytest.mark.parametrize("barrier", [0, -1])
@pytest.mark.parametrize("family", SHARING)
def test_a_missing_barrier_is_caught(family, barrier, order, monkeypatch, tmp_path):
    def remove_barrier(program):
        start, end = [m.span() for m in re.finditer(rb"call void @llvm.nvvm.bar.*", program)][
            barrier
        ]
        return program[:start] + b" " * (end - start) + program[end:]

    function, sizes = SHARING[family]
    monkeypatch.setenv("LOWTIDE_CACHE_DIR", str(tmp_path))
    emulator.plant(monkeypatch, remove_barrier)
    emulator.driver().lowtideSetOrder(order)
    with pytest.raises(RuntimeError, match=r"a race .* shared memory"):
        compiled(function)(torch.randn(sizes))


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("stride", "fault"), [(b"1004", "out of bounds"), (b" 998", "misaligned"), (b" 996", "a race")]
)
def test_a_wrong_index_is_caught(stride, fault, monkeypatch, tmp_path):
    monkeypatch.setenv("LOWTIDE_CACHE_DIR", str(tmp_path))
    emulator.plant(
        monkeypatch, lambda p: re.sub(rb"(= mul .*), 1000\n", rb"\1, " + stride + b"\n", p)
    )
    with pytest.raises(RuntimeError, match=fault):
        compiled(lambda x: x.softmax(1))(torch.randn(6, 1000))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_streamed_head_sums_its_weight_gradient_in_fp32(dtype, monkeypatch, tmp_path):
    """A sum that is rounded to a half after each tile would lose more than eager does."""
    loops = Loops(monkeypatch, tmp_path)
    loops.above(32768)
    x, weight, labels = torch.randn(1024, 8), torch.randn(512, 8), torch.randint(512, (1024,))

    def head(x, weight):
        return F.cross_entropy(F.linear(x, weight).float(), labels, reduction="sum")

    def gradient(function, wide):
        operands = [tensor.to(dtype).to(wide).requires_grad_() for tensor in (x, weight)]
        return torch.autograd.grad(function(*operands), operands[1])[0].float()

    exact, eager = gradient(head, torch.float32), gradient(head, dtype)
    assert (gradient(compiled(head), dtype) - exact).norm() < 1.2 * (eager - exact).norm()
    assert loops.count >= 1
