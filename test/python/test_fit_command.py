"""`lowtide fit`, on configs that are made here."""

import json
import re
import sys

import pytest
import torch
import transformers as hf

from lowtide import _cli
from lowtide._emit.lowerings import has_lowering
from lowtide._fit import comparison, hub
from lowtide._fit.recipe import Recipe
from lowtide._torch import single_call
from lowtide._torch.copies import calls
from lowtide._torch.weights import list_pieces
from lowtide._trace import fake_trace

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
    assert "TRL with its defaults" in text and "TRL and lowtide.attach" in text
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


def test_each_proposed_change_makes_it_fit(fit, monkeypatch):
    monkeypatch.setattr(comparison, "compare_under_trl", lambda *_: [])  # It doubles the time.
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


def quantized(**settings):
    return hf.LlamaConfig(num_hidden_layers=1, quantization_config=settings, **DECODER)


@pytest.mark.parametrize(
    ("settings", "bits", "note"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, 4.5, "4 bits with bitsandbytes"),
        ({"load_in_4bit": True, "bnb_4bit_use_double_quant": True}, 4.2, "4 bits"),
        ({"load_in_4bit": True, "llm_int8_skip_modules": ["model.layers.0"]}, 16, "4 bits"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, 8.05, "outside the plan"),
        ({"quant_method": "gptq", "bits": 3, "group_size": 32}, 3.6, "3 bits with gptq"),
        ({"quant_method": "awq"}, 4.15, "4 bits with awq"),
        ({"quant_method": "mxfp4"}, 16, "counted unpacked"),
    ],
)
def test_a_quantized_checkpoint_has_the_weights_that_training_holds(settings, bits, note):
    described = hub.describe(quantized(**settings))
    with torch.device("meta"):
        mlp = described.build(torch.bfloat16, 0, None).model.layers[0].mlp
    held = sum(piece.nbytes for weight in mlp.parameters() for piece in list_pieces(weight))
    assert 8 * held / (3 * 256 * 1024) == pytest.approx(bits, abs=0.06)
    assert note in described.packing_note


def test_a_quantized_checkpoint_is_answered_or_refused_with_the_cause(fit):
    flags = "--device 8GiB --length 64 --json"
    status, found = fit(f"{flags} --lora 4", quantized(quant_method="gptq", bits=4))
    assert status == 0 and "gptq" in found["notes"][0]
    assert "borrows the rates of the a100-40gb" in found["notes"][1]
    assert "give --lora" in fit(flags, quantized(load_in_4bit=True))[1]
    assert "already" in fit(f"{flags} --lora 4 --quantize nf4", quantized(load_in_4bit=True))[1]
    assert "quantized with 'hqq'" in fit(flags, quantized(quant_method="hqq"))[1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--device rtx-4091", "rtx-4090"),
        ("--device t4 --quantize nf4", "needs --lora"),
        ("--device t4 --optimizer adam8", "adamw-8bit"),
        ("--device t4 --batch 0", "at least 1"),
        ("--device t4 --images 2x896", "vision-language model"),
        ("--device t4 --images 0x8x8", "such as 2x896x896"),
        ("--device t4 --task ppo", "grpo"),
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


def trace(question):
    given = question.target, question.call, question.loss, question.autocast, question.sizes
    return fake_trace.trace(*given, has_lowering)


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
def test_copied_layers_give_the_graph_of_a_whole_trace(config, lora, monkeypatch):
    question = Recipe(hub.describe(config), "h100", length=64, lora=lora).question
    held, hold = [], single_call.hold
    monkeypatch.setattr(single_call, "hold", lambda *given: held.append(given) or hold(*given))
    copied = trace(question)
    weights = {id(weight) for weight in copied.weights}
    assert held and weights <= set(map(id, copied.calls[0][1]))
    monkeypatch.setattr(calls, "_may_copy", lambda *_: False)
    assert describe(copied) == describe(trace(question))
