"""`lowtide.attach` against the same trainer without it."""

import copy
import math
import os
import pickle

import accelerate
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf

import lowtide
import support
from bench.harness.trainers import list_losses, make_trainer
from tiny_trainers import assert_same_logs, attach, make_plain, save_model, weights


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize(("kind", "lora"), [("sft", False), ("dpo", True), ("grpo", False)])
def test_trl_trains_the_same(kind, lora, folder, tmp_path):
    def train(prepare):
        torch.manual_seed(0)
        adapters = peft.LoraConfig(target_modules="all-linear") if lora else None
        settings = {"bf16": False, "optim": "sgd", "learning_rate": 0.05, "peft_config": adapters}
        trainer = prepare(make_trainer(kind, folder, str(tmp_path), 6, 96, **settings))
        trainer.train()
        return trainer

    want, got = train(lambda trainer: trainer), train(attach)
    support.assert_same(weights(got), weights(want))
    # DPO's first rewards are zero but for rounding, so which is the larger means nothing.
    want.state.log_history[0].pop("rewards/accuracies", None)
    assert_same_logs(got, want)
    assert 1 <= len(lowtide.plans()) <= (1 if kind == "sft" else 2)
    plan = lowtide.plans()[0]
    assert "sort" in support.list_calls(support.simplify(plan)), "the head skips no rows"
    # TRL tiles its own head, so it is the fastest plan that holds the logits whole.
    whole = plan.frontier[0].peak_bytes - plan.library_bytes
    assert plan.peak_bytes - plan.library_bytes < whole / 4
    assert plan.peak_bytes < plan.eager_peak_bytes


def test_the_reference_scores_as_the_policy_does_in_bf16(folder, tmp_path):
    trainer = attach(make_trainer("dpo", folder, str(tmp_path), 1, 96))
    trainer.train()
    assert list_losses(trainer)[0] == pytest.approx(math.log(2), abs=1e-6)


class OwnLoss(hf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(input_ids=inputs["input_ids"])
        logits = outputs.logits[:, :-1]
        loss = F.cross_entropy(logits.flatten(0, 1), inputs["labels"][:, 1:].flatten())
        loss = loss + 1e-3 * logits.logsumexp(-1).square().mean()
        return (loss, outputs) if return_outputs else loss


@pytest.mark.parametrize("kind", [hf.Trainer, OwnLoss])
def test_no_logits_are_built_and_the_rest_works_as_before(kind, folder, tmp_path):
    want = make_plain(kind, folder, tmp_path / "eager")
    got = attach(attach(make_plain(kind, folder, tmp_path / "planned"), "auto"))
    want.train()
    got.train()
    support.assert_same(weights(got), weights(want))
    plans = lowtide.plans()
    assert len(plans) == 1 if kind is hf.Trainer else 2 <= len(plans) <= 4
    for plan in plans:
        assert plan.budget == "lean" and plan.planned_share == 1
        assert plan.peak_bytes < 8 * 256 * 2048 * 4 / 2

    assert got.evaluate()["eval_loss"] == pytest.approx(want.evaluate()["eval_loss"], 1e-5)
    prompt = torch.tensor([[5, 6, 7]])
    texts = [t.model.generate(prompt, max_new_tokens=4, do_sample=False) for t in (got, want)]
    assert torch.equal(*texts) and len(lowtide.plans()) == len(plans)
    assert "forward" not in vars(pickle.loads(pickle.dumps(copy.deepcopy(got.model))))

    resumed = attach(make_plain(kind, folder, tmp_path / "resumed"))
    resumed.train(resume_from_checkpoint=str(tmp_path / "planned" / "checkpoint-2"))
    support.assert_same(weights(resumed), weights(want))


def test_trl_with_a_loss_of_the_users_own(folder, tmp_path):
    def smoothed(outputs, labels, num_items_in_batch=None):
        logits = outputs.logits[:, :-1].flatten(0, 1)
        return F.cross_entropy(logits, labels[:, 1:].flatten(), label_smoothing=0.1)

    def train(prepare):
        settings = {"bf16": False, "optim": "sgd", "learning_rate": 0.05, "loss_type": "nll"}
        trainer = make_trainer("sft", folder, str(tmp_path), 3, 96, **settings)
        trainer.compute_loss_func = smoothed
        prepare(trainer).train()
        return trainer

    support.assert_same(weights(train(attach)), weights(train(lambda trainer: trainer)))
    assert lowtide.plans()[0].peak_bytes < lowtide.plans()[0].eager_peak_bytes / 2


def test_the_backends_name_keeps_its_budget_under_trl(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # The trainer leaves its settings there.
    settings = {"torch_compile_backend": "lowtide", "torch_compile_mode": "6MiB", "bf16": False}
    accelerate.state.AcceleratorState._reset_state(True)
    try:
        make_trainer("sft", folder, str(tmp_path), 2, 96, **settings).train()
    finally:
        accelerate.state.AcceleratorState._reset_state(True)
    plans = lowtide.plans()
    assert all(plan.planned_share == 1 and plan.peak_bytes <= 6 * 2**20 for plan in plans)
    assert plans[0].eager_peak_bytes > 6 * 2**20 and plans[0].frontier[0].peak_bytes > 10 * 2**20


def test_returned_logits_are_named_as_the_floor(folder):
    model = hf.AutoModelForCausalLM.from_pretrained(folder, use_cache=False).train()
    plan = lowtide.plan(model, [torch.zeros(8, 256, dtype=torch.int64)], budget="min", device="t4")
    assert "The outputs set this floor" in plan.explain()


def test_errors(folder, tmp_path):
    with pytest.raises(TypeError, match="not a Linear"):
        lowtide.attach(torch.nn.Linear(1, 1))
    trainer = make_plain(hf.Trainer, folder, tmp_path)
    with pytest.raises(ValueError, match="invalid budget"):
        lowtide.attach(trainer, budget="plenty")
    with pytest.raises(lowtide.BudgetError):
        attach(trainer, "4KiB").train()
    assert "forward" not in vars(trainer.model)


def test_outputs_are_the_same_with_and_without_gradients(budget):
    model, x = support.mlp(2, 256), torch.randn(64, 256)
    planned = support.compiled(
        torch.autocast("cpu", torch.bfloat16)(lambda x: model(x)), budget=budget
    )
    with torch.no_grad():
        without = planned(x)
    assert torch.equal(planned(x), without)
