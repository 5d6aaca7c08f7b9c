"""A way to fine-tune a model of the hub, as the flags of `lowtide fit` give it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn, optim

from lowtide._fit import hub, images, trl
from lowtide._fit.images import Images, Prepared
from lowtide._fit.packages import need
from lowtide._fit.question import Question, find_largest
from lowtide._options import Options
from lowtide._toolchain import targets

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
OPTIMIZERS: dict[str, Callable[[list[Tensor]], optim.Optimizer]] = {
    "adamw": functools.partial(optim.AdamW, fused=True),
    "adamw-8bit": lambda weights: need("bitsandbytes").optim.AdamW8bit(weights),
    "adafactor": optim.Adafactor,
    "sgd": functools.partial(optim.SGD, fused=True),
}


class Built(NamedTuple):
    """What does not change with the sizes of a job."""

    module: nn.Module  # PEFT's adapters are inside it, and its wrapper is gone.
    reference: nn.Module | None
    traces: dict[Any, Any]  # The place for the latest one.


@dataclass(frozen=True)
class Recipe:
    """Copies that differ only in how they train share the model and its trace."""

    model: hub.Model
    device: str | None = None
    batch: int = 1
    length: int = 1
    precision: str = "bf16"
    autocast: str | None = None
    lora: int = 0
    quantize: str | None = None
    optimizer: str = "adamw"
    ranks: int = 1
    parallel: str | None = None
    options: Options = field(default_factory=Options)
    offload: frozenset[str] = frozenset()
    max_grad_norm: float | None = None
    accumulate: int = 1
    train_step: bool = False
    task: str = "sft"
    images: Images | None = None
    is_trl: bool = False  # Otherwise the loss is the model's own, which only SFT can use.
    _built: dict[Any, Built] = field(default_factory=dict)
    _prepared: dict[Any, Any] = field(default_factory=dict)

    def as_trl(self) -> "Recipe":
        autocast = self.autocast or trl.choose_autocast(self._target)
        norm = self.max_grad_norm or trl.MAX_GRAD_NORM
        return replace(self, is_trl=True, autocast=autocast, max_grad_norm=norm)

    def with_host_budget(self, size: int) -> "Recipe":
        return replace(self, options=replace(self.options, host_budget=size))

    @property
    def module(self) -> nn.Module:
        return self._build().module

    @property
    def is_packed(self) -> bool:
        return bool(self.quantize or self.model.packing)

    @property
    def pictures(self) -> Prepared | None:
        if self.images and self.images not in self._prepared:
            given = self.module, self.model.source, self._target
            self._prepared[self.images] = images.prepare(self.images, *given)
        return self._prepared.get(self.images)

    @property
    def image_tokens(self) -> int:
        return len(self.pictures.tokens) if self.pictures else 0

    @property
    def completion(self) -> int:
        """The tokens at the end of each sample that TRL scores."""
        if self.task == "grpo":
            return trl.count_completion(self.length - self.image_tokens)
        return self.length - 1

    @property
    def head_bytes(self) -> int:
        return trl.count_head_bytes(self.module, self._rows * self.completion) if self.is_trl else 0

    def make_batch(self, rows: int, length: int) -> dict[str, Tensor]:
        """On the meta device, unless the model will read the values."""
        if self.pictures:
            batch = self.pictures.add_to(rows, length)
            batch["labels"] = batch["input_ids"].clone()
        else:
            with torch.device("meta"):
                batch = self.model.make_batch(rows, length, DTYPES[self.precision])
        return {name: x for name, x in batch.items() if name != "labels" or not self.is_trl}

    @functools.cached_property
    def question(self) -> Question:
        module, reference, traces = self._build()
        batch = self.make_batch(self._rows, self.length)
        call: Any = module, (), batch
        if self.is_trl:
            call = trl.step, (module, reference, self.completion), batch
        return Question(
            call,
            None if self.is_trl else self.model.loss,
            OPTIMIZERS[self.optimizer],
            self._autocast,
            self.options,
            self._target,
            self.ranks,
            self.parallel,
            self.offload,
            self.max_grad_norm is not None,
            self.accumulate,
            self.train_step or bool(self.offload),
            {0: self._rows} | ({1: self.length} if self.model.unit else {}),
            traces,
            is_exact=False,
            reads_floats=True,
            between_bytes=self.generation_bytes,
        )

    @functools.cached_property
    def generation_bytes(self) -> int:
        """GRPO generates the samples of all the calls of a step at once."""
        if self.task != "grpo":
            return 0
        prompt = max(self.length - self.completion, self.image_tokens + 1)
        prompts = self.make_batch(self.batch * self.accumulate, prompt)
        given = prompts, self.length, self._target, self._autocast
        return trl.count_generation_bytes(self.module, *given)

    def find_longest(self, most: int | None, report: Callable[[int], None]) -> int:
        """The longest sample that fits, to within 2%, or else 0. The least has two of text."""
        least = self.image_tokens + 1
        more = find_largest(
            lambda size: replace(self, length=least + size).question,
            max(self.length - least, 1),
            most and max(most - least, 1),
            lambda size: report(least + size),
        )
        return more and least + more

    @property
    def _rows(self) -> int:
        """A sample of DPO's is a chosen and a rejected text."""
        return 2 * self.batch if self.task == "dpo" else self.batch

    @property
    def _target(self) -> targets.Target:
        return targets.for_prediction(self.device)

    @property
    def _autocast(self) -> torch.dtype | None:
        return DTYPES[self.autocast] if self.autocast else None

    def _build(self) -> Built:
        key = self.lora, self.quantize, self.is_trl
        if key not in self._built:
            module, reference = self._make_module(), None
            if self.task == "dpo":  # With adapters, the reference is the model without them.
                reference = (
                    module if self.lora else self._make_module().requires_grad_(False).eval()
                )
            self._built[key] = Built(module, reference, {})
        return self._built[key]

    def _make_module(self) -> nn.Module:
        given = DTYPES[self.precision], self.lora, self.quantize, self.images is not None
        with torch.device("meta"):
            module: Any = self.model.build(*given)
        if self.is_trl:
            trl.prepare(module, self.task, self.is_packed, self.autocast or "")
        module = module.get_base_model() if self.lora else module
        if self.images:
            images.set_tower_apart(module)
        return module  # type: ignore[no-any-return]
