"""Choices about symbolic sizes, which may assume no value for a symbol."""

import itertools

import torch

import lowtide
from lowtide._ir.graph import Tensor
from lowtide._ir.sizes import Symbol, as_traced, at_bounds, cover
from support import compiled, memory_use

ROWS, COLUMNS = Symbol(0, traced=5), Symbol(1, traced=300)


def test_each_graph_has_its_own_traced_sizes():
    assert [as_traced(2 * rows + 2) for rows in (ROWS, Symbol(0, traced=9))] == [12, 20]


def test_a_cover_is_no_smaller_at_any_size():
    sizes = [ROWS * COLUMNS - ROWS, 100 * ROWS + 3, 4096]
    for values in itertools.product((1, 64, 1000), repeat=2):
        assert at_bounds(cover(sizes), values) >= max(at_bounds(size, values) for size in sizes)
    assert cover([2 * ROWS, 3 * ROWS]) == 3 * ROWS


def test_the_order_of_dimensions_is_found_from_symbolic_strides():
    for order in itertools.permutations(range(3)):
        assert Tensor.dense(torch.float32, (ROWS, 1000, COLUMNS), order).usual_order == [*order]


def test_a_branch_that_is_the_larger_only_at_large_sizes_is_counted():
    def linear(x):
        return x.repeat(1, 200).sin().sum()

    def quadratic(x):
        return (x @ x.T).sin().sum()

    x = torch.rand(1024, 1)
    torch._dynamo.mark_dynamic(x, 0)
    step = compiled(lambda x: torch.cond(x.sum() < 0, linear, quadratic, (x,)))
    step(x)
    [plan] = lowtide.plans()
    assert 2**23 <= memory_use(lambda: step(x))[0] <= plan.peak_bytes - plan.library_bytes + 64
