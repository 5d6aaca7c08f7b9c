"""An attached trainer's updates, in backward and from the host, against the same trainer alone."""

import functools
import signal

import accelerate
import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import lowtide
import support
from bench.harness.sft_jobs import make_tokenizer
from bench.harness.trainers import make_trainer
from lowtide._run.updates import pinned, staging
from lowtide._trainers.updates import find_updates

pytestmark = pytest.mark.emulated
BOTH = {"offload": ("optimizer", "weights"), "host_budget": "1GiB"}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(64, 160), nn.Linear(160, 64)

    def forward(self, x, labels):
        return {"loss": (self.last(self.first(x).tanh()) - labels).square().sum(1).mean()}


def make(folder, kind=hf.Trainer, callbacks=(), **settings):
    """Five batches make an epoch."""
    torch.manual_seed(0)
    rows = [{"x": torch.randn(64), "labels": torch.randn(64)} for _ in range(20)]
    usual = {"max_steps": 4, "per_device_train_batch_size": 4, "learning_rate": 1e-2}
    usual |= {"adam_epsilon": 1e-3, "weight_decay": 0.1, "warmup_steps": 1, "logging_steps": 1}
    usual |= {"save_strategy": "no", "use_cpu": True, "report_to": "none", "disable_tqdm": True}
    args = hf.TrainingArguments(str(folder), **usual | settings)
    return kind(Net(), args, train_dataset=rows, eval_dataset=rows, callbacks=[*callbacks])


def attach(trainer, **options):
    return lowtide.attach(trainer, **support.DEFAULTS | options)


def list_logs(trainer):
    names = ("loss", "grad_norm", "learning_rate", "eval_loss")
    return [{n: entry[n] for n in names if n in entry} for entry in trainer.state.log_history]


def assert_same(got, want, tolerance=1e-4):
    close = {"rtol": 10 * tolerance, "atol": tolerance}
    assert_close(got.model.state_dict(), want.model.state_dict(), **close)
    assert_close(got.optimizer.state_dict()["state"], want.optimizer.state_dict()["state"], **close)
    assert_close(list_logs(got), list_logs(want), **close)


def train_both(folder, options, tolerance=1e-4, **settings):
    (want := make(folder / "want", **settings)).train()
    (got := attach(make(folder / "got", **settings), **options)).train()
    assert_same(got, want, tolerance)
    return got, want


def find_why_kept():
    return lowtide.plans()[-1].keeps_gradients


@pytest.mark.parametrize(
    ("options", "settings", "why_kept"),
    [
        ({}, {}, "clipped"),
        ({}, {"max_grad_norm": 0}, None),
        ({}, {"max_grad_norm": 0, "optim": "adafactor"}, None),
        ({}, {"max_grad_norm": 0, "gradient_accumulation_steps": 2}, "accumulated"),
        ({}, {"max_grad_norm": 0, "auto_find_batch_size": True}, "auto_find_batch_size"),
        ({"budget": "min"}, {}, None),
        (BOTH, {}, None),
        (BOTH, {"max_grad_norm": 0, "optim": "adamw_torch"}, None),
        (BOTH, {"gradient_accumulation_steps": 2, "lr_scheduler_type": "cosine"}, None),
        (BOTH, {"gradient_accumulation_steps": 3, "max_grad_norm": 0, "optim": "sgd"}, None),
        (BOTH, {"optim": "adagrad"}, None),
        (BOTH, {"optim": "adamw_8bit", "tolerance": 2e-2}, None),
        (BOTH, {"bf16": True, "tolerance": 5e-3}, None),
        (BOTH | {"host_budget": "250KiB"}, {}, "clipped"),
        (BOTH | {"offload": "weights"}, {}, None),
        (BOTH | {"offload": "optimizer"}, {"optim": "rmsprop", "learning_rate": 1e-4}, None),
    ],
)
def test_it_trains_the_same(options, settings, why_kept, tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "_SLICE_BYTES", 24 * 1024)
    got, _ = train_both(tmp_path, options, **settings)
    assert why_kept in find_why_kept() if why_kept else find_why_kept() is None
    weight, kinds = got.model.first.weight, options.get("offload", ())
    assert pinned.is_pinned(weight) == ("weights" in kinds)
    for value in filter(pinned.can_move, got.optimizer.state.get(weight, {}).values()):
        assert pinned.is_pinned(value) == ("optimizer" in kinds)


class Reader(hf.TrainerCallback):
    """It keeps the gradients themselves, which later steps must leave alone."""

    def __init__(self):
        self.seen = []

    def on_pre_optimizer_step(self, *_, model, **__):
        self.seen += [(weight.detach().clone(), weight.grad) for weight in model.parameters()]

    on_optimizer_step = on_pre_optimizer_step


@pytest.mark.parametrize(("options", "most"), [({}, 0), (BOTH, 0), (BOTH, 1)])
def test_a_callback_reads_what_it_would_have(options, most, tmp_path):
    want, got = Reader(), Reader()
    make(tmp_path, callbacks=[want], max_grad_norm=most).train()
    trainer = attach(make(tmp_path, max_grad_norm=most), **options)
    trainer.add_callback(got)
    trainer.train()
    assert_close(got.seen, want.seen, rtol=1e-3, atol=1e-4)
    assert find_why_kept() is None if options else "Reader.on_pre_optimizer_step" in find_why_kept()


class Halving(hf.Trainer):
    def training_step(self, model, *args):
        loss = super().training_step(model, *args)
        model.first.weight.grad /= 2
        return loss


class Twice(hf.Trainer):
    def compute_loss(self, model, inputs, **_):
        self.accelerator.backward(model(-inputs["x"], inputs["labels"])["loss"])
        return model(**inputs)["loss"]


@pytest.mark.filterwarnings("ignore::lowtide.UnplannedWarning")
@pytest.mark.parametrize("kind", [Halving, Twice])
@pytest.mark.parametrize("options", [{"budget": "min"}, BOTH])
def test_a_subclass_may_do_more_with_the_gradients(kind, options, tmp_path):
    train_both(tmp_path, options, kind=kind)


def test_a_wrapper_of_the_step_finds_the_gradients(tmp_path):
    trainer, seen = attach(make(tmp_path, max_grad_norm=0, max_steps=1)), []
    inner = trainer.training_step

    @functools.wraps(inner)
    def training_step(model, *args):
        loss = inner(model, *args)
        seen.append(model.first.weight.grad)
        return loss

    trainer.training_step = training_step
    trainer.train()
    assert seen[0] is not None and "training_step of its own" in find_why_kept()


def test_it_evaluates_saves_and_resumes(tmp_path):
    settings = {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 2}
    _, want = train_both(tmp_path, BOTH, **settings, eval_steps=2)
    saved = [load_file(tmp_path / n / "checkpoint-4/model.safetensors") for n in ("got", "want")]
    assert_close(*saved, rtol=1e-3, atol=1e-4)
    for source, prepare in ("want", lambda each: attach(each, **BOTH)), ("got", lambda each: each):
        resumed = prepare(make(tmp_path / "resumed", **settings, eval_steps=2))
        resumed.train(str(tmp_path / source / "checkpoint-2"))
        assert_same(resumed, want)


def test_a_second_attach_replaces_the_first(tmp_path):
    got, want = train_both(tmp_path, BOTH, max_grad_norm=0)
    attach(got)
    weight = got.model.first.weight
    assert not any(map(pinned.is_pinned, (weight, *got.optimizer.state[weight].values())))
    got.train(), want.train()
    assert_same(got, want)
    assert not any(map(pinned.is_pinned, got.optimizer.state[weight].values()))
    assert find_updates(got).division.total == 0


@pytest.fixture
def interruptible():
    """A shell starts a background job with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("interruptible")
def test_a_step_that_is_cut_short(tmp_path, monkeypatch):
    def after_backward(action):
        monkeypatch.setattr(torch.autograd, "backward", lambda *a, **k: action(backward(*a, **k)))

    settings, backward = {"max_grad_norm": 0, "warmup_steps": 0}, torch.autograd.backward
    (want := make(tmp_path, max_steps=1, **settings)).train()
    got = attach(make(tmp_path, **settings), **BOTH)
    after_backward(lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt) as caught:
        got.train()
    assert not hasattr(caught.value, "__notes__")
    assert_close(got.model.state_dict(), want.model.state_dict(), rtol=1e-3, atol=1e-4)
    after_backward(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError, match="already updated 2 weights"):
        got.train()
    assert not {"_clip_grad_norm", "create_optimizer"} & vars(got).keys()
    assert "backward" not in vars(got.accelerator)


@pytest.mark.runs_no_graph
def test_errors_come_before_anything_moves(tmp_path, monkeypatch):
    trainer = make(tmp_path)
    with pytest.raises(lowtide.BudgetError, match=r"host_budget.*takes 81920 bytes"):
        attach(trainer, offload="weights")
    with pytest.raises(ValueError, match="runs on the CPU"):
        lowtide.attach(trainer, **BOTH)
    with monkeypatch.context() as patches:
        patches.setattr(torch.distributed, "is_initialized", lambda: True)
        with pytest.raises(ValueError, match="one process and one GPU"):
            attach(trainer, **BOTH)
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
    with pytest.raises(ValueError, match="bf16, not fp16"):
        attach(trainer, **BOTH)
    assert not any(map(pinned.is_pinned, trainer.model.parameters()))


def test_a_scaler_sees_every_gradient_first(tmp_path):
    def train(prepare):
        trainer = make(tmp_path, max_grad_norm=0)
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
        prepare(trainer).train()
        return trainer

    assert_same(train(attach), train(lambda trainer: trainer))
    assert "scaler" in find_why_kept()


@pytest.mark.runs_no_graph
def test_a_model_that_device_map_has_spread_is_gathered(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=128, num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    model, ids = hf.LlamaForCausalLM(config), torch.randint(128, (2, 8))
    want = model(ids).logits
    accelerate.cpu_offload(model, torch.device("cpu"))
    model.tie_weights()
    model.hf_device_map = {"": "disk"}
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["up_proj"]))
    trainer = hf.Trainer(adapted, hf.TrainingArguments(str(tmp_path), use_cpu=True))
    with pytest.raises(ValueError, match="on the disk"):
        attach(trainer, **BOTH)
    model.hf_device_map = {"": "cpu"}
    attach(trainer, **BOTH)
    assert_close(adapted(ids).logits, want)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert pinned.is_pinned(model.lm_head.weight)
    first = model.model.layers[0].mlp.up_proj.lora_A["default"].weight
    assert first.requires_grad and 0.1 < first.abs().max() <= 64**-0.5


@pytest.mark.runs_no_graph
def test_a_reference_and_teachers_go_to_the_host_too(tmp_path):
    trainer = make(tmp_path)
    trainer.ref_model, trainer.teacher_models = Net(), {"only": Net()}
    attach(trainer, **BOTH)
    assert pinned.is_pinned(trainer.ref_model.last.weight)
    assert pinned.is_pinned(trainer.teacher_models["only"].last.weight)
    assert find_updates(trainer).division.weights == 3 * 81920


def test_trl_with_adapters(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=128, num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    hf.LlamaForCausalLM(config).save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)

    def train(prepare):
        adapters = peft.LoraConfig(r=64, target_modules=["up_proj"])
        settings = {"bf16": False, "learning_rate": 1e-2, "adam_epsilon": 1e-3}
        settings |= {"peft_config": adapters, "per_device_train_batch_size": 2}
        settings |= {"pad_to_multiple_of": 32}
        trainer = prepare(make_trainer("sft", str(tmp_path), str(tmp_path), 2, 24, **settings))
        trainer.train()
        return trainer

    got = train(lambda trainer: attach(trainer, **BOTH))
    assert_same(got, train(lambda trainer: trainer))
    assert find_why_kept() is None
    assert pinned.is_pinned(got.model.lm_head.weight)
