"""Attention masks are dropped exactly when they say nothing more than `is_causal`."""

import pytest
import torch
import torch.nn.functional as F

import lowtide
from lowtide._rewrite import mask_regions
from lowtide._rewrite.masks import Masks
from lowtide._toolchain.targets import Target
from support import assert_same, capture_graph, compiled, leaf, run_step


def two_layers(x, visible):
    for _ in range(2):
        x = F.scaled_dot_product_attention(x, x, x.flip(-1), visible & (visible | True))
    return x


def masks(length):
    causal = torch.ones(2, 1, length, length, dtype=torch.bool).tril()
    padded, leaky = causal.clone(), causal.clone()
    padded[1, 0, -1, 0], leaky[1, 0, -2, -1] = False, True
    return [causal, padded, torch.ones_like(causal), leaky, causal]


@pytest.mark.parametrize("dynamic", [False, True])
def test_each_call_gets_the_plan_for_its_mask(dynamic, tmp_path):
    function, x = compiled(two_layers, dynamic=dynamic), leaf(2, 3, 21, 8)
    for mask in masks(21):
        assert_same(run_step(function, [x, mask], {}), run_step(two_layers, [x, mask], {}))
    builds_mask = []
    for plan in lowtide.plans():
        plan.save_mlir(tmp_path / "graph.mlir")
        builds_mask.append("arith.select" in (tmp_path / "graph.mlir").read_text())
    assert builds_mask == [False, True, False, True]


def test_a_mask_that_is_the_same_for_every_query():
    function, x = compiled(two_layers), leaf(2, 3, 9, 8)
    for visible in (9, 1):
        mask = (torch.arange(9) < visible).view(1, 1, 1, 9)
        assert_same(run_step(function, [x, mask], {}), run_step(two_layers, [x, mask], {}))


def test_a_mask_that_takes_its_type_from_an_activation(tmp_path):
    def function(x):
        x = x.tanh()
        return F.scaled_dot_product_attention(x, x, x, x.new_full((21, 21), -torch.inf).triu(1))

    x = leaf(2, 3, 21, 8)
    assert_same(run_step(compiled(function), [x], {}), run_step(function, [x], {}))
    lowtide.plans()[0].save_mlir(tmp_path / "graph.mlir")
    assert "21x21" not in (tmp_path / "graph.mlir").read_text()


RULES = {
    "causal": (lambda q, k: k <= q, (True, False, True)),
    "one document": (lambda q, k: (k <= q) & (q // 99 == k // 99), (True, False, True)),
    "a wide window": (lambda q, k: (q >= k) & (k > q - 99), (True, False, True)),
    "all": (lambda q, k: (k <= q) | (k > q), (False, True, False)),
    "documents": (lambda q, k: (k <= q) & (q // 8 == k // 8), (False, False, True)),
    "a window": (lambda q, k: (k <= q) & (k > q - 8), (False, False, True)),
    "a hole": (lambda q, k: (k <= q) & (k + 5 != q), None),
    "one key ahead": (lambda q, k: k <= q + 1, None),
    "a difference": (lambda q, k: q - k >= 0, None),
}


@pytest.mark.parametrize("name", RULES)
def test_a_long_mask_is_settled_by_its_regions_or_left_to_the_probe(name, monkeypatch):
    rule, flags = RULES[name]

    def attend(x):
        at = torch.arange(x.shape[2])
        return F.scaled_dot_product_attention(x, x, x, rule(at[:, None], at[None, :]))

    monkeypatch.setattr(mask_regions, "LEAST_PAIRS", 0)
    probe = Masks(capture_graph(attend, leaf(1, 1, 32, 4)), Target()).fixed_probe
    assert mask_regions.settle(probe, []) == flags
