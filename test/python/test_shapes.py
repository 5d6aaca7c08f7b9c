"""Sizes that change from step to step."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import lowtide
from lowtide._toolchain import compiler, extension, targets
from support import assert_agrees, compiled, leaf, memory_use, mlp


def test_changing_shapes_need_few_plans():
    model = mlp(2)
    function = compiled(model)
    for length in torch.randperm(50).add(2).tolist():
        x = leaf(3, length, 32)
        assert_close(*(torch.autograd.grad(f(x).sin().sum(), x) for f in (function, model)))
    assert len(lowtide.plans()) <= 4


def test_a_checkpoint_gets_its_program_again_after_a_smaller_one_is_compiled():
    model = mlp(2)
    function = compiled(lambda x: model(x).sin(), dynamic=True)
    function(leaf(250, 3, 32))
    x = leaf(5, 3, 32)
    y = checkpoint(function, x, use_reentrant=False)
    function(leaf(5, 6, 32))
    assert_close(*(torch.autograd.grad(each.sum(), x) for each in (y, model(x).sin())))


@pytest.mark.usefixtures("library_products")
def test_batches_of_one_token_count_share_their_plans():
    def loss(x):
        return model(x).mean(1).square().mean()

    model = mlp(1)
    compiled(loss, dynamic=False, budget="min")(leaf(32, 64, 32))
    budget = lowtide.plans()[0].peak_bytes + 2**20
    torch.compiler.reset()
    function = compiled(loss, dynamic=True, budget=budget)
    for length in (64, 9, 250, 31, 400, 5, 100, 17, 170, 45, 12, 333):
        x = leaf(2048 // length, length, 32)
        assert_close(*(torch.autograd.grad(f(x), x) for f in (function, loss)))
        peak, _ = memory_use(lambda x=x: torch.autograd.grad(function(x), x))
        assert peak <= budget - lowtide.plans()[-1].library_bytes
    assert len(lowtide.plans()) <= 1 + 5


def test_a_program_refuses_sizes_above_the_bound_of_their_product():
    graph = """
    tide.graph version 2 bounds [8, 8]
        attributes {products = [#tide.size<s0 * s1>], product_bounds = array<i64: 16>} {
      %x = tide.input 0 <[s0, s1]> : tensor<?x?xf32>
      tide.end_forward %x : tensor<?x?xf32>
    }"""
    runtime = extension.runtime()
    program = runtime.Program(compiler.run(graph, ["-o", "-"]), "")

    def call(*sizes):
        options = runtime.CallOptions(sizes, torch.device("cpu"), None, True, None)
        return program.forward([torch.ones(sizes)], options, runtime.Differentiation())[0]

    assert call(8, 2).sum() == call(2, 8).sum() == 16
    with pytest.raises(RuntimeError, match=r"s0 \* s1 is 18, above 16"):
        call(6, 3)


def test_a_declared_bound_gives_one_plan():
    function = compiled(lambda x: x.softmax(0))
    for rows in (20, 300, 7):
        x = torch.randn(rows, 5)
        torch._dynamo.mark_dynamic(x, 0, min=2, max=300)
        assert_close(function(x), x.softmax(0))
    assert len(lowtide.plans()) == 1


def test_rising_lengths_take_three_compiles():
    function = compiled(lambda x: x.softmax(0))
    for rows in range(63, 253, 9):
        function(leaf(rows, 5)).sum().backward()
    assert len(lowtide.plans()) == 3


@pytest.mark.parametrize("budget", ["auto", "lean", "min", "9MiB"])
def test_fifty_lengths_with_evaluation_are_bounded_by_the_largest(budget):
    model = mlp(3, 32)
    function = compiled(lambda x: model(x).square().mean(), budget=budget)

    def steps(lengths):
        for length in lengths:
            function(torch.ones(8, length, 32)).backward()
            model.zero_grad()
            with torch.no_grad():
                function(torch.ones(8, length, 32))

    lengths = (torch.randperm(50) * 4 + 58).tolist()
    steps([256, 255])
    assert memory_use(lambda: steps(lengths))[0] <= memory_use(lambda: steps([256]))[0]
    assert len(lowtide.plans()) == 4


def test_a_bound_that_does_not_fit_the_device_gives_way_to_a_snug_one(monkeypatch):
    model = mlp(4, 64)
    function = compiled(lambda x: model(x).sum(), dynamic=True)
    function(torch.randn(1200, 64))
    roomy = lowtide.plans()[0]
    monkeypatch.setattr(targets.Target, "available_bytes", lambda *_: roomy.peak_bytes - 2**20)
    torch.compiler.reset()
    function(torch.randn(1200, 64))
    assert lowtide.plans()[1].fits and lowtide.plans()[1].seconds < 0.75 * roomy.seconds


def test_the_last_compile_that_pytorch_allows_says_so():
    function = compiled(lambda x: x.exp(), dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=3):
        function(torch.ones(2)), function(torch.ones(3))
        with pytest.warns(lowtide.UnplannedWarning, match="dynamic=False"):
            function(torch.ones(4))


def test_a_graph_with_no_edges():
    def attend(nodes, query, edges):
        source, target = edges
        scores = ((nodes.index_select(0, source) + nodes.index_select(0, target)) * query).sum(-1)
        places, zeros = target[:, None].expand_as(scores), nodes.new_zeros(300, 4)
        top = zeros.scatter_reduce(0, places, scores.detach(), "amax", include_self=False)
        weights = (scores - top.index_select(0, target)).exp()
        weights = weights / zeros.scatter_add(0, places, weights).index_select(0, target)
        messages = nodes.index_select(0, source) * weights[..., None]
        return nodes.scatter_add(0, target[:, None, None].expand_as(messages), messages)

    assert_agrees(attend, leaf(300, 4, 8), leaf(1, 4, 8), torch.zeros(2, 0, dtype=torch.long))


def test_a_head_without_rows_is_planned():
    def loss(x, labels):
        return torch.nn.functional.cross_entropy(x[1:], labels[1:], reduction="sum") + x.sum()

    assert_agrees(loss, leaf(1, 8), torch.zeros(1, dtype=torch.int64))
