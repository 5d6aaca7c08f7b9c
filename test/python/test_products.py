"""Products and fused attention agree with eager, whichever library runs them."""

import functools
import random

import pytest
import torch
import torch.nn.functional as F

import lowtide
from lowtide._toolchain import extension
from support import assert_agrees, assert_same, compiled, leaf, memory_use, run_step

pytestmark = pytest.mark.usefixtures("products")


def draw_matrices(choose, *sizes):
    """Small whole numbers, so that every order of summing gives the same result."""
    is_turned, spare, repeats = choose([False, True]), choose([0, 3]), choose([0, 0, 1])
    *stack, rows, columns = sizes
    rows, columns = (columns, rows) if is_turned else (rows, columns)
    values = torch.randint(-3, 4, (*stack, rows, columns + spare), device="cpu").float()
    values = values[:1].expand_as(values) if stack and repeats else values
    return values[..., :columns].mT if is_turned else values[..., :columns]


@pytest.mark.parametrize("seed", range(60))
def test_a_product_of_any_layout(seed):
    choose = random.Random(seed).choice
    stack = choose([(), (), (1,), (5,)])
    rows, depth, columns = (choose([0, 1, 70, 70, 301, 301, 1100, 1100]) for _ in range(3))
    left, right = (draw_matrices(choose, *stack, *s) for s in ((rows, depth), (depth, columns)))
    adds, wanted = choose([False, True]), left @ right
    result = torch.full_like(wanted, 1 if adds else torch.nan)
    runtime = extension.runtime()
    varying = choose(["NONE", "NONE", *(["STACK"] if stack else ["ROWS", "DEPTH"])])
    runtime.multiply(left, right, result, adds, getattr(runtime.Axis, varying))
    assert torch.equal(result, wanted + adds)


@pytest.mark.parametrize("dynamic", [False, True])
def test_products_with_a_bias(dynamic):
    def function(x, weight, bias, stack):
        return F.linear(x, weight, bias), torch.baddbmm(bias, stack, weight.T.expand(3, -1, -1))

    given = leaf(333, 140), leaf(150, 140), leaf(150), leaf(3, 90, 140)
    assert_agrees(function, *given, dynamic=dynamic)
    assert_agrees(function, leaf(201, 140), *given[1:], dynamic=dynamic)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_first_call_gives_the_bits_of_later_ones(dtype):
    function = compiled(lambda x, w: F.scaled_dot_product_attention(x @ w, x, x))
    given = leaf(2, 2, 300, 500, dtype=dtype), leaf(500, 500, dtype=dtype) / 500
    assert torch.equal(function(*given), function(*given))


def test_a_slice_is_not_copied_whole_for_its_product(target):
    x, weight = torch.randn(20_000, 300), torch.randn(256, 16)
    product = compiled(lambda x, weight: x[:, :256] @ weight)
    product(x, weight)
    if target == "host":
        assert memory_use(lambda: product(x, weight))[0] <= lowtide.plans()[-1].peak_bytes


@pytest.mark.parametrize(
    ("stack", "rows", "depth", "columns", "is_turned"),
    [((), 4096, 2100, 128, True), ((1,), 700, 4096, 700, True), ((), 500, 20_000, 512, False)],
)
def test_a_deep_product_on_many_threads_keeps_to_its_plan(
    target, stack, rows, depth, columns, is_turned
):
    left = torch.randint(-3, 4, (*stack, depth, rows)).float().mT
    left = left if is_turned else left.contiguous()
    right = torch.randint(-3, 4, (*stack, depth, columns)).float()
    wanted, threads = left @ right, torch.get_num_threads()
    torch.set_num_threads(24)
    try:
        product = compiled(lambda left, right: left @ right)
        assert torch.equal(product(left, right), wanted)
        if target == "host":
            assert memory_use(lambda: product(left, right))[0] <= lowtide.plans()[-1].peak_bytes
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("budget", ["auto", "lean", "min"])
def test_a_step_keeps_to_its_plan(target, budget):
    first, second = torch.nn.Linear(256, 1024), torch.nn.Linear(1024, 256)
    x = torch.randn(2048, 256)
    loss = compiled(lambda x: second(first(x).tanh()).square().mean(), budget=budget)
    loss(x).backward()
    first.zero_grad()
    second.zero_grad()
    if target == "host":
        assert memory_use(lambda: loss(x).backward())[0] <= lowtide.plans()[-1].peak_bytes


def draw_attention(seed):
    choose = random.Random(seed).choice
    queries, keys = choose([1, 7, 96, 200, 330, 700]), choose([2, 17, 256, 270, 600, 1100])
    width, group = choose([3, 16, 72]), choose([1, 2])
    query = leaf(2, queries, 2 * group, width).transpose(1, 2)
    key, value = (torch.randn(2, 2, keys, width, requires_grad=seed % 4 != n) for n in (2, 3))
    mask = None
    if seed % 3 == 1:
        sizes = choose([(2, 1, 1, keys), (queries, keys), (1, 2 * group, queries, keys)])
        mask = torch.randn(sizes).masked_fill(torch.rand(sizes) < 0.4, -torch.inf)
        mask[..., : keys // 2] = -torch.inf
    options = {"is_causal": seed % 3 == 2, "scale": choose([None, 3.0]), "enable_gqa": group > 1}
    attend = functools.partial(F.scaled_dot_product_attention, **options)
    return lambda *args: attend(*args), query, key, value, mask


@pytest.mark.parametrize("seed", range(12))
def test_attention_of_any_shape(seed):
    assert_agrees(*draw_attention(seed))


@pytest.mark.parametrize("seed", range(12, 24))
def test_attention_in_bf16_is_as_near_to_fp32_as_eagers(seed):
    attend, *given = draw_attention(seed)
    given = [None if x is None else x.bfloat16() for x in given]

    def widened(*args):
        return attend(*(None if x is None else x.float() for x in args)).bfloat16()

    exact, eager, got = (run_step(f, given, {}) for f in (widened, attend, compiled(attend)))
    assert_same(got, exact, 0.05)
    for name in (name for name, value in exact.items() if value is not None):
        errors = [torch.dist(each[name].float(), exact[name].float()) for each in (got, eager)]
        assert errors[0] <= 1.5 * errors[1] + 2e-3 * max(exact[name].float().norm(), 1), name


def test_attention_passes_a_nan_on():
    query, other = torch.randn(2, 1, 1, 40, 8)
    query[0, 0, 3, 0] = torch.nan
    output = compiled(lambda q, x: F.scaled_dot_product_attention(q, x, x))(query, other)
    assert output.isnan().any(-1).flatten().nonzero().tolist() == [[3]]


def test_fully_masked_attention_rows_are_zero():
    mask = torch.ones(7, 7, dtype=torch.bool).tril(-1)
    assert_agrees(lambda x: F.scaled_dot_product_attention(x, x, x, mask), leaf(2, 7, 8))
