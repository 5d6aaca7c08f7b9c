"""Sizes that depend on data, as CUDA's own operators find them."""

import pytest
import torch

import lowtide
from support import compiled, leaf

SELECTIONS = {
    "rows": lambda x, mask: (x[mask] @ x[:64]).tanh().mean(),
    "elements": lambda x, mask: x.masked_select(mask[:, None]).exp().sum(),
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_a_selection_is_planned(name, budget):
    planned = compiled(SELECTIONS[name], budget=budget)
    for count in 100, 0:
        planned(leaf(4096, 64), torch.arange(4096) < count).backward()
    assert [plan.unplanned_reason for plan in lowtide.plans()] == [None]
