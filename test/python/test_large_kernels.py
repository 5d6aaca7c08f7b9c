"""Host kernels of many points take wider vectors, and must give what the small ones give."""

import pytest
import torch
import torch.nn.functional as F

from support import assert_agrees, compiled, leaf


@pytest.mark.parametrize("width", [64, 100, 1001, 70_001])
def test_a_row_has_the_same_bits_among_many_as_among_few(width):
    x = torch.randn(2**18 // width + 3, width)
    function = compiled(lambda x: (x.log_softmax(-1), x.amax(-1)), dynamic=False)
    whole = function(x)
    torch.testing.assert_close(whole, (x.log_softmax(-1), x.amax(-1)))
    if width < 2**16:  # A longer row is shared out among threads, unless there are many.
        torch.testing.assert_close([each[:3] for each in whole], function(x[:3]), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("width", [96, 1000, 1024])
def test_backward_draws_the_mask_of_forward(dtype, width):
    def drop(x):
        y = F.dropout(x, 0.25)
        return y, y.float().sum(-1)

    x = torch.ones(2**18 // width + 1, width, dtype=dtype, requires_grad=True)
    y, sums = compiled(drop, budget="min")(x)
    sums.sum().backward()
    assert torch.equal(x.grad, y)
    assert (y == 0).float().mean().item() == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize(
    ("function", "sizes"),
    [
        (lambda x: x.tanh().permute(0, 2, 3, 1).contiguous(), (3, 3, 199, 151)),
        (lambda x: torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * x, (2051, 130)),
        (lambda x: F.interpolate(x.tanh(), scale_factor=2), (2, 5, 81, 83)),
    ],
)
def test_short_rows(function, sizes):
    assert_agrees(function, leaf(*sizes))


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.int64])
@pytest.mark.parametrize(("ways", "dynamic"), [(2, False), (3, True), (4, False)])
def test_interleaved_elements_keep_their_places(ways, dynamic, dtype):
    def turn(x):
        parts = [x[:, way::ways] for way in range(ways)]
        return torch.stack([*parts[1:], parts[0]], -1), parts[-1].clone()

    x = torch.randint(2 if dtype is torch.bool else 200, (1031, 131 * ways)).to(dtype)
    torch._dynamo.mark_static(x, 1)
    torch.testing.assert_close(compiled(turn, dynamic=dynamic)(x), turn(x), rtol=0, atol=0)


@pytest.mark.parametrize("width", [2, 3, 4])
def test_a_short_row_has_the_same_sum_among_many_as_among_few(width):
    x = torch.randn(2**17 + 3, width)
    function = compiled(lambda x: (x.sum(-1), x.softmax(-1)), dynamic=False)
    whole = function(x)
    torch.testing.assert_close(whole, (x.sum(-1), x.softmax(-1)))
    torch.testing.assert_close([each[:999] for each in whole], function(x[:999]), rtol=0, atol=0)


def test_a_transpose_of_halves():
    x, y = torch.randn(2, 301, 517, dtype=torch.bfloat16)
    assert torch.equal(compiled(lambda x, y: (x + y).t().contiguous())(x, y), (x + y).t())


def test_every_kind_of_number_rounds_to_bf16_as_in_eager():
    lows = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    x = (torch.arange(2**16)[:, None] * 2**16 + lows).int().view(torch.float32).flatten()
    rounded = compiled(lambda x: x.bfloat16())(x)
    torch.testing.assert_close(rounded, x.bfloat16(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_arithmetic_keeps_each_nan_through_rounding(dtype):
    halves = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    full = torch.tensor([-1, 2**31 - 1]).int().view(torch.float32).repeat(2**15)
    other = full if dtype is torch.float32 else halves.flip(0)

    def mix(x, y):
        return (x * y).bfloat16(), (y - x / 3).bfloat16(), (-x + y).bfloat16()

    got = compiled(mix)(halves, other)
    torch.testing.assert_close(got, mix(halves, other), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("sizes", "dims", "dynamic"),
    [((4099, 70), (1,), False), ((131, 37, 3, 20), (2, 3), False), ((67, 61, 96), (2,), True)],
)
def test_rows_in_a_group_keep_their_own_totals(sizes, dims, dynamic, dtype):
    def normalize(x):
        top = x.amax(dims, keepdim=True)
        powers = (x - top).float().exp()
        total = powers.sum(dims, keepdim=True)
        return (powers / total).to(dtype), top, total

    x = torch.randn(sizes, dtype=dtype)
    torch.testing.assert_close(compiled(normalize, dynamic=dynamic)(x), normalize(x))
