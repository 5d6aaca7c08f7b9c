"""`lowtide fit`, on configs that are made here."""

import json
import re
import sys

import pytest
import torch
import transformers as hf

from lowtide import _cli
from lowtide._emit.lowerings import has_lowering
from lowtide._fit import hub
from lowtide._fit.recipe import Recipe
from lowtide._trace import deepen, fake_trace

SIZES = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4}
DECODER = SIZES | {"num_key_value_heads": 2, "vocab_size": 8000}


@pytest.fixture
def fit(tmp_path, monkeypatch, capsys):
    """Returns the exit status, and what was printed as the answer or as the error."""

    def run(flags, config=None):
        config = config or hf.LlamaConfig(num_hidden_layers=1, **DECODER)
        config.save_pretrained(tmp_path)
        monkeypatch.setattr(sys, "argv", ["lowtide", "fit", str(tmp_path), *flags.split()])
        try:
            status = _cli.main()
        except SystemExit as stopped:
            status = stopped.code
        out, err = capsys.readouterr()
        return status, json.loads(out) if out.startswith("{") else out or err

    return run


def test_a_job_that_fits_gets_a_table_and_the_lines_to_paste(fit):
    status, text = fit("--device rtx-4090 --length 2048 --lora 8 --quantize nf4")
    assert status == 0 and "fits on rtx-4090 with a batch of 1 of 2,048 tokens" in text
    assert "a checkpoint on each layer" in text and "Lowtide, lean" in text
    assert 'lowtide.attach(trainer, budget="auto")' in text


def test_the_line_for_a_trainer_has_a_size_where_that_is_faster(fit):
    sizes = DECODER | {"hidden_size": 512, "intermediate_size": 2048, "vocab_size": 256}
    config = hf.LlamaConfig(num_hidden_layers=8, **sizes)
    status, text = fit("--device a100-40gb --length 2048 --batch 4", config)
    assert status == 0 and re.search(r'attach\(trainer, budget="[\d.]+ ?[MG]iB"\)', text)
    assert "longer than with this size" in text


def test_a_speech_model_that_drops_layers_at_random_gets_an_answer(fit):
    config = hf.Wav2Vec2Config(num_hidden_layers=1, num_conv_pos_embeddings=16, **SIZES)
    assert config.layerdrop and config.apply_spec_augment
    status, found = fit("--device t4 --length 16000 --json", config)
    assert status == 0 and found["total_bytes"] > 0


def test_each_proposed_change_makes_it_fit(fit):
    flags = "--device 150MiB --length 8192 --batch 4 --json"
    status, found = fit(flags)
    assert status == 1 and not found["fits"] and found["changes"]
    change = found["changes"][0]
    status, again = fit(f"{flags} {change['flags']}")
    assert status == 0 and again["total_bytes"] == change["total_bytes"]


def test_without_a_length_it_finds_the_longest(fit):
    config = hf.LlamaConfig(num_hidden_layers=1, max_position_embeddings=2**20, **DECODER)
    status, found = fit("--device 256MiB --json", config)
    assert status == 0 and 2048 < found["length"] < 2**20
    assert found["total_bytes"] > 0.9 * (found["capacity_bytes"] - found["reserve_bytes"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--device rtx-4091", "rtx-4090"),
        ("--device t4 --quantize nf4", "needs --lora"),
        ("--device t4 --optimizer adam8", "adamw-8bit"),
        ("--device t4 --batch 0", "at least 1"),
        ("--device t4 --ranks 2", "--parallel ddp"),
        ("--device cpu --offload weights", "give a GPU"),
        ("--device t4 --offload weights --length 8", "host_budget"),
    ],
)
def test_a_mistake_names_what_is_accepted(fit, flags, message):
    status, text = fit(flags)
    assert status == 2 and message in text and "Traceback" not in text


def test_a_folder_without_a_config(tmp_path):
    with pytest.raises(ValueError, match=r"a folder with a config\.json"):
        hub.read(str(tmp_path))


def trace(question, shortens):
    given = question.target, question.call, question.loss, question.autocast, question.sizes
    return fake_trace.trace(*given, has_lowering, shortens)


def describe(traced):
    """The graph with its storages numbered as they first appear."""
    [(captured, args)] = traced.calls
    graph, numbers = captured.graph, {}

    def name(tensor):
        return numbers.setdefault(tensor.storage, len(numbers)), tensor.sizes, tensor.strides

    nodes = [
        (node.op, node.origin, [name(t) for t in (*node.inputs, *node.outputs)])
        for node in graph.forward + graph.backward
    ]
    assert all(args[i].shape == t.sizes for i, t in graph.inputs.items() if i < len(args))
    gradients = sorted((name(graph.inputs[i]), name(g)) for i, g in graph.gradients.items())
    return nodes, gradients, list(map(name, graph.outputs))


@pytest.mark.parametrize(
    ("config", "lora"),
    [
        (hf.LlamaConfig(num_hidden_layers=6, **DECODER), 4),
        (hf.Gemma2Config(num_hidden_layers=13, head_dim=64, sliding_window=16, **DECODER), 0),
        (hf.T5Config(num_layers=7, num_decoder_layers=1, decoder_start_token_id=0), 0),
    ],
    ids=["adapters", "alternating", "first-differs"],
)
def test_a_few_layers_give_the_graph_of_all(config, lora):
    question = Recipe(hub.describe(config), "h100", length=64, lora=lora).question
    assert describe(trace(question, True)) == describe(trace(question, False))


def test_layers_that_only_seem_alike_are_all_traced():
    class Scaled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(6))

        def forward(self, x, collects):
            states = [x := layer(x) * (1 if collects else i) for i, layer in enumerate(self.layers)]
            return torch.stack(states if collects else [x]).sum()

    target = Recipe(hub.describe(hf.LlamaConfig(num_hidden_layers=1)), "t4").question.target
    for collects in (False, True):
        call = Scaled(), (torch.randn(2, 8), collects), {}
        with pytest.raises(deepen.IrregularError):
            fake_trace.trace(target, call, None, None, {}, has_lowering, shortens=True)
