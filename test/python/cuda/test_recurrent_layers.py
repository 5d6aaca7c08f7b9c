"""The dry GPU's cuDNN has no recurrent layers, so these use PyTorch's own fused cells."""

import pytest
import torch
from torch import nn

import lowtide
from support import compiled


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_long_sequence_keeps_its_plan(kind):
    with torch.backends.cudnn.flags(enabled=False):
        layers, x = kind(64, 64, 2), torch.randn(300, 128, 64)
        planned = compiled(lambda x: layers(x)[0].square().sum())
        planned(x).backward()
        layers.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        planned(x).backward()
    peak = torch.cuda.max_memory_allocated() - before
    [plan] = lowtide.plans()
    assert 0 < peak <= plan.peak_bytes - plan.library_bytes < plan.eager_peak_bytes / 2
