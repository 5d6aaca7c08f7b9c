import pytest
import torch
import torch.nn.functional as F

from support import assert_agrees, assert_same, compiled, leaf, mlp, run_step


def philox(seed, stream, counter):
    words, key = (
        [counter % 2**32, counter >> 32, stream % 2**32, stream >> 32],
        [seed % 2**32, seed >> 32],
    )
    for _ in range(10):
        first, second = 0xD2511F53 * words[0], 0xCD9E8D57 * words[2]
        words = [
            second >> 32 ^ words[1] ^ key[0],
            second % 2**32,
            first >> 32 ^ words[3] ^ key[1],
            first % 2**32,
        ]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return words


def test_the_reference_gives_the_published_answer():
    assert philox(0, 0, 0) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@pytest.mark.parametrize("width", [64, 37, 3])
def test_masks_are_philox_in_any_loop_order(width):
    def function(x):
        return F.dropout(x, 0.25), F.dropout(x, 0.5).softmax(0)

    first, second = compiled(function)(torch.ones(9, width))
    torch.manual_seed(0)
    seed = int(torch.empty((), dtype=torch.int64).random_())

    def mask(stream, p):
        numbers = [philox(seed, stream, i // 4)[i % 4] >> 8 for i in range(9 * width)]
        return torch.tensor(numbers).view(9, width) >= p * 2**24

    assert torch.equal(first != 0, mask(0, 0.25))
    torch.testing.assert_close(second, (2.0 * mask(1, 0.5)).softmax(0))


@pytest.mark.parametrize("width", [128, 40, 8])
def test_a_half_takes_sixteen_bits_in_any_loop_order(width):
    def function(x):
        dropped = F.dropout(x, 0.25)
        return dropped, dropped.float().sum(0), dropped[:, 1:].t().contiguous()

    dropped, sums, turned = compiled(function)(torch.ones(9, width, dtype=torch.bfloat16))
    torch.manual_seed(0)
    seed = int(torch.empty((), dtype=torch.int64).random_())
    numbers = [philox(seed, 0, i // 8)[i // 2 % 4] >> i % 2 * 16 & 0xFFFF for i in range(9 * width)]
    assert torch.equal(dropped != 0, torch.tensor(numbers).view(9, width) >= 0.25 * 2**16)
    assert torch.equal(sums, dropped.float().sum(0)) and torch.equal(turned, dropped[:, 1:].t())


@pytest.mark.parametrize("rng", ["counter", "eager"])
def test_backward_sees_the_mask_of_forward(budget, rng):
    x = torch.ones(300, 301, requires_grad=True)
    function = compiled(lambda x: F.dropout(x, 0.2), budget=budget, rng=rng)
    y = function(x)
    y.sum().backward()
    assert torch.equal(x.grad, y)
    assert y.mean().item() == pytest.approx(1, abs=0.01)
    assert not torch.equal(function(x), y)


def test_every_budget_draws_the_same_masks():
    x, results = leaf(256, 32), []
    for budget in ("1GiB", "min"):
        torch.compiler.reset()
        torch.manual_seed(0)
        results.append(run_step(compiled(mlp(dropout=0.3), budget=budget), [x], {}))
    assert_same(*results, tolerance=1e-6)


def test_eager_rng_draws_what_eager_draws(budget):
    def function(x):
        torch.rand(3)
        return F.dropout(x.t() + torch.randn_like(x.t()), 0.4) * torch.rand(x.shape[0])

    assert_agrees(function, leaf(30, 20), budget=budget, rng="eager")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layer", [torch.nn.Identity, torch.nn.Conv2d])
def test_a_mask_depends_on_the_seed_and_the_position_alone(dtype, layer):
    first, last = (layer(8, 8, 1, dtype=dtype) for _ in range(2))
    x, masks = torch.randn(2, 8, 6, 16, dtype=dtype), []

    def function(x):
        dropped = F.dropout(first(x).exp(), 0.25)
        return last(dropped).sum(), dropped.detach() == 0

    for dynamic, trains in [(False, True), (True, True), (False, False), (True, False)]:
        torch.compiler.reset()
        torch.manual_seed(1)
        with torch.set_grad_enabled(trains):
            masks.append(compiled(function, dynamic)(x)[1])
    assert masks[0].any() and all(torch.equal(mask, masks[0]) for mask in masks)
