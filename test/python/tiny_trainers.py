"""A tiny model for the tests of `lowtide.attach`, and what they compare."""

import pytest
import tokenizers
import torch
import transformers as hf

import lowtide
import support


def save_model(folder):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({chr(c): c for c in range(128)}, []))
    special = {"eos_token": chr(1), "pad_token": chr(0)}
    special["chat_template"] = "{% for message in messages %}{{ message.content }}{% endfor %}"
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=2048, num_hidden_layers=1, initializer_range=0.3, **sizes)
    hf.LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


def attach(trainer, budget="lean"):
    return lowtide.attach(trainer, budget=budget, **support.DEFAULTS)


def weights(trainer):
    return {f"parameter {n}": w.detach() for n, w in trainer.model.named_parameters()}


def assert_same_logs(got, want):
    for theirs, ours in zip(want.state.log_history[:-1], got.state.log_history, strict=False):
        timeless = {name: value for name, value in theirs.items() if "time" not in name}
        assert {name: ours[name] for name in timeless} == pytest.approx(timeless, 1e-3, 1e-4, True)


def make_plain(kind, folder, output):
    ids = torch.randint(2048, (32, 256), generator=torch.Generator().manual_seed(0))
    samples = [{"input_ids": row, "labels": row} for row in ids]
    arguments = hf.TrainingArguments(
        output, max_steps=4, save_steps=2, optim="sgd", learning_rate=0.05, report_to="none"
    )
    model = hf.AutoModelForCausalLM.from_pretrained(folder)
    return kind(model, arguments, train_dataset=samples, eval_dataset=samples[:4])
