"""Runs every Python example of the manual, with the names that the examples take as given."""

import re
from pathlib import Path

import pytest
import torch

import lowtide
from models import MODELS

ROOT = Path(__file__).parents[2]
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{index}")
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_example(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, batch = MODELS["bert"]()
    optimizer = torch.optim.AdamW(model.parameters())
    names = {"torch": torch, "lowtide": lowtide, "model": model, "optimizer": optimizer}
    names |= {"batch": batch, "batches": [batch, batch]}
    names["scheduler"] = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    exec(code, names)
    plans = [*lowtide.plans(), *filter(None, [names.get("plan")])]
    assert plans and all(plan.peak_bytes > 0 for plan in plans)
