"""A trainer whose weights alone are more than the dry GPU holds, from loading to resuming."""

import gc

import peft
import pytest
import safetensors
import torch
import transformers as hf
from torch import nn

import lowtide
from bench.harness import dry_gpu
from lowtide._run.updates import pinned, staging

MIB = 2**20
BOTH = {"offload": ("optimizer", "weights"), "host_budget": "8GiB"}


@pytest.fixture(autouse=True)
def small_device(target):
    if target != "dry-cuda":
        pytest.skip("changes the size of the device")
    gc.collect()
    torch.cuda.empty_cache()
    with torch.device("cpu"), dry_gpu.capacity(torch.cuda.memory_reserved() + 256 * MIB):
        yield


class Stack(nn.Sequential):
    """Its weights take 640 MiB, and half as much once autocast has cast them."""

    def __init__(self):
        super().__init__(*(nn.Linear(2048, 2048, False, "meta") for _ in range(40)))
        self.to_empty(device="cpu")

    def forward(self, x, labels):
        return {"loss": (super().forward(x) - labels).square().mean()}


def make(folder, **settings):
    rows = [{"x": torch.zeros(2048), "labels": torch.zeros(2048)}] * 8
    usual = {"max_steps": 2, "bf16": True, "report_to": "none", "save_strategy": "no"}
    args = hf.TrainingArguments(str(folder), dataloader_pin_memory=False, **usual | settings)
    return hf.Trainer(Stack(), args, train_dataset=rows, eval_dataset=rows)


def test_it_trains_evaluates_saves_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "_MOST_AHEAD", 0)
    monkeypatch.setattr(staging, "_SLICE_BYTES", 4 * MIB)
    trainer = lowtide.attach(make(tmp_path, save_strategy="steps", max_steps=1), **BOTH)
    trainer.evaluate()
    trainer.train()
    resumed = lowtide.attach(make(tmp_path), **BOTH)
    resumed.train(resume_from_checkpoint=True)
    assert resumed.state.global_step == 2
    assert pinned.is_pinned(resumed.optimizer.state[resumed.model[0].weight]["exp_avg"])


def test_without_offload_the_error_says_what_to_add(tmp_path):
    trainer = make(tmp_path)
    reference = trainer.accelerator.prepare_model(Stack(), evaluation_mode=True)
    for run in trainer.train, lambda: lowtide.attach(trainer), lambda: reference(0, 0):
        with pytest.raises(torch.OutOfMemoryError, match=r"640.0 MiB of weights.*offload="):
            run()


@pytest.mark.runs_no_graph
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.RMSprop, torch.optim.SGD])
def test_a_weight_larger_than_the_device_is_clipped_and_updated(kind, monkeypatch):
    monkeypatch.setattr(staging, "_MOST_AHEAD", 0)
    monkeypatch.setattr(staging, "_SLICE_BYTES", 4 * MIB)
    model = nn.Linear(2**14, 2**13, False, "meta").to_empty(device="cpu")
    optimizer = kind(model.parameters(), **({"momentum": 0.9} if kind is torch.optim.SGD else {}))
    step = lowtide.train_step(model, optimizer, max_grad_norm=1.0, **BOTH)
    stepper, before = step._training._stepper, model.weight._version
    for _ in range(2):
        stepper.begin()
        model.weight.grad = stepper.offload._host.pin_like(model.weight)
        stepper.clip()
        stepper.update_large()
    assert model.weight.grad is None and model.weight._version > before
    assert all(pinned.is_pinned(x) for x in optimizer.state[model.weight].values() if x.dim())


@pytest.mark.runs_no_graph
def test_trl_loads_experts_by_name_and_saves_them(tmp_path):
    from bench.harness import sft_jobs  # A machine with a GPU skips this, and need not have TRL.

    sizes = {"hidden_size": 512, "moe_intermediate_size": 512, "num_experts": 8, "vocab_size": 128}
    config = hf.Qwen3MoeConfig(num_hidden_layers=40, num_attention_heads=4, **sizes)
    sft_jobs.build_model(config).save_pretrained(tmp_path / "model")
    settings = {"peft_config": peft.LoraConfig(target_modules=["q_proj"])}
    most = {0: 200 * MIB, "cpu": 1024 * MIB}
    settings |= {
        "model_init_kwargs": {"dtype": "bfloat16", "max_memory": most, "use_kernels": False}
    }
    with dry_gpu.capacity(2048 * MIB):  # The library loads onto no smaller device.
        trainer = sft_jobs.make_trainer(str(tmp_path / "model"), str(tmp_path), 1, 128, **settings)
    assert any(weight.is_meta and weight.requires_grad for weight in trainer.model.parameters())
    model = lowtide.attach(trainer, **BOTH).model
    assert all(w.is_cuda and pinned.is_pinned(w) == pinned.can_move(w) for w in model.parameters())
    assert "eval_entropy" in trainer.evaluate()
    # Pinned memory is the one place where the dry GPU has values.
    pinned.view_on_cpu(model.get_base_model().model.layers[0].mlp.experts.gate_up_proj.data)[1] = 3
    model.unload().save_pretrained(tmp_path / "saved")
    with safetensors.safe_open(tmp_path / "saved/model.safetensors", "pt") as saved:
        assert (saved.get_tensor("model.layers.0.mlp.experts.1.up_proj.weight") == 3).all()
