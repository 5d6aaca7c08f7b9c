"""The examples of python/examples, on a small model that is made here."""

import math
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import transformers as hf

import lowtide

EXAMPLES = Path(__file__).parents[2] / "python" / "examples"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    letters = {chr(code): code for code in range(128)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    config = hf.GPT2Config(vocab_size=128, n_layer=2, n_embd=32, n_head=2)
    hf.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("name", ["hf_trainer", "lightning_module", "lora", "mixed_precision"])
def test_example(name, folder, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", [name, f"--model={folder}", "--steps=6"])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    [plan] = lowtide.plans()
    assert plan.peak_bytes < plan.eager_peak_bytes
    losses = re.findall(r"\bloss\W+(\d\.\d+)", capsys.readouterr().out)
    assert losses and all(abs(float(loss) - math.log(128)) < 0.3 for loss in losses)


def test_accelerate_takes_the_name_if_it_is_imported_later():
    code = (
        "import lowtide, accelerate.utils as u; print(u.TorchDynamoPlugin('lowtide').to_kwargs())"
    )
    assert "'backend': 'lowtide'" in subprocess.check_output(
        [sys.executable, "-c", code], text=True
    )
