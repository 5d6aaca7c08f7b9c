"""TRL's `SFTTrainer` with its defaults and `lowtide.attach`, at any size, on the dry GPU."""

import contextlib
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import datasets
import peft
import tokenizers
import torch
import transformers as hf
import trl

import lowtide
from bench.harness import dry_gpu
from lowtide._run.programs.compiled import Compiled
from lowtide._run.updates.offload import predict_delay
from lowtide._trainers.updates import find_updates

STEPS = 3


class Outcome(NamedTuple):
    """Of a dry run. The time is a prediction."""

    peak_bytes: int  # The most that was reserved on the device, from loading to the last step.
    allocated_bytes: int  # The same without what the allocator only caches.
    host_bytes: int
    seconds: float  # Of a step, with the copies of its update.
    plans: list[lowtide.Plan]  # One for each call in the last step.


def make_tokenizer() -> Any:
    """A token for each ASCII character."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({chr(c): c for c in range(128)}, []))
    special = {"eos_token": chr(1), "pad_token": chr(0)}
    return hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)


def build_model(
    config: Any, lora: peft.LoraConfig | None = None, dtype: torch.dtype = torch.bfloat16
) -> Any:
    """On the CPU, in pages that are never touched, and so take no memory."""
    with torch.device("meta"):
        base = hf.AutoModelForCausalLM.from_config(config, dtype=dtype)
        model = peft.get_peft_model(base, lora) if lora else base
    model.to_empty(device="cpu")
    base.tie_weights()
    return model


def make_trainer(model: Any, folder: str, batch: int, tokens: int, **settings: Any) -> Any:
    """Every token has a label. `settings` are those of its config, or `peft_config`."""
    rows = datasets.Dataset.from_dict({"input_ids": [[2] * tokens] * batch})
    usual: dict[str, Any] = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    usual |= {"max_steps": STEPS, "per_device_train_batch_size": batch, "max_length": tokens}
    given = {"peft_config": settings.pop("peft_config", None), "processing_class": make_tokenizer()}
    args = trl.SFTConfig(folder, **usual | settings)
    return trl.SFTTrainer(model, args, train_dataset=rows, eval_dataset=rows, **given)


def train(
    config: Any,
    batch: int,
    tokens: int,
    capacity: int,
    lora: peft.LoraConfig | None = None,
    settings: dict[str, Any] | None = None,
    **options: Any,
) -> Outcome:
    """Three steps in bf16 on a device of `capacity` bytes. `options` are those of `attach`.

    Raises `torch.OutOfMemoryError` if they do not fit.
    """
    model, plans = build_model(config, lora), list[lowtide.Plan]()
    with tempfile.TemporaryDirectory() as folder, dry_gpu.capacity(capacity):
        torch.cuda.reset_peak_memory_stats()
        trainer = make_trainer(model, folder, batch, tokens, **settings or {})
        with _listing_last_step(trainer, plans):
            lowtide.attach(trainer, **options).train()
    updates = find_updates(trainer)
    assert updates is not None
    division, longest = updates.division, max(plans, key=lambda plan: plan.seconds)
    delay = predict_delay(longest, division.moved, division.gradients)
    own = sum(plan.host_bytes - division.total for plan in plans)
    is_clipped = trainer.args.max_grad_norm > 0 and not division.gradients
    passes = 2 if is_clipped and not longest.keeps_gradients else 1
    seconds = passes * sum(plan.seconds for plan in plans) + delay
    peaks = torch.cuda.max_memory_reserved(), torch.cuda.max_memory_allocated()
    return Outcome(*peaks, division.total + own, seconds, plans)


@contextlib.contextmanager
def _listing_last_step(trainer: Any, plans: list[lowtide.Plan]) -> Iterator[None]:
    """`lowtide.plans()` also has those that were replaced, and does not count calls."""
    load = Compiled.load

    def load_and_list(self: Compiled, limit: int | None = None) -> Any:
        program = load(self, limit)
        if self.family.listed and self.loaded and trainer.state.global_step == STEPS - 1:
            plans.append(self.loaded)
        return program

    with mock.patch.object(Compiled, "load", load_and_list):
        yield
