"""A way to fine-tune a model of the hub, as the flags of `lowtide fit` give it."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn, optim

from lowtide._errors import BudgetError
from lowtide._explain import diagnosis, names
from lowtide._explain.plan import Plan
from lowtide._fit import hub
from lowtide._fit.question import Question
from lowtide._ir.graph import Origin
from lowtide._options import Options
from lowtide._run.account.calls import FORWARD_SHARE
from lowtide._toolchain import targets

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
OPTIMIZERS: dict[str, Callable[[list[Tensor]], optim.Optimizer]] = {
    "adamw": functools.partial(optim.AdamW, fused=True),
    "adamw-8bit": lambda weights: hub.need("bitsandbytes").optim.AdamW8bit(weights),
    "adafactor": optim.Adafactor,
    "sgd": functools.partial(optim.SGD, fused=True),
}
_WORTH_A_SIZE = 0.02  # Of a step's time.


class Row(NamedTuple):
    """One way to run a job."""

    name: str
    total_bytes: int
    seconds: float
    fits: bool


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
    _built: dict[Any, tuple[nn.Module, dict[Any, Any]]] = field(default_factory=dict)

    def _build(self) -> tuple[nn.Module, dict[Any, Any]]:
        """The model, and the place for its latest trace."""
        key = self.lora, self.quantize
        if key not in self._built:
            with torch.device("meta"):
                self._built[key] = self.model.build(DTYPES[self.precision], *key), {}
        return self._built[key]

    @functools.cached_property
    def question(self) -> Question:
        module, traces = self._build()
        with torch.device("meta"):
            batch = self.model.make_batch(self.batch, self.length, DTYPES[self.precision])
        sizes = {0: self.batch} | ({1: self.length} if self.model.unit else {})
        return Question(
            (module, (), batch),
            self.model.loss,
            OPTIMIZERS[self.optimizer],
            DTYPES[self.autocast] if self.autocast else None,
            self.options,
            targets.for_prediction(self.device),
            self.ranks,
            self.parallel,
            self.offload,
            self.max_grad_norm is not None,
            self.accumulate,
            self.train_step or bool(self.offload),
            sizes,
            traces,
            is_exact=False,
        )

    def with_host_budget(self, size: int) -> "Recipe":
        return replace(self, options=replace(self.options, host_budget=size))

    @functools.cached_property
    def _checkpointed_peak(self) -> int:
        """Eager's with a checkpoint on each layer, or 0 if the model has no layers."""
        layers, graphs = hub.find_layers(self._build()[0]), self.question.graphs
        return graphs.predict_eager(functools.partial(_find_layer, layers)) if layers else 0

    def price_checkpoints(self, plan: Plan) -> float:
        """The share of time that `auto` adds to `plan` to stay below those, or 0 if it is small."""
        if not (peak := self._checkpointed_peak):
            return 0
        try:
            lower = self.question.answer(str(peak + plan.library_bytes))
        except BudgetError:
            lower = self.question.answer("min")
        slowdown = lower.seconds / plan.seconds - 1
        return slowdown if slowdown > _WORTH_A_SIZE else 0

    def compare(self, plan: Plan) -> list[Row]:
        """Eager PyTorch with and without checkpoints, and each of Lowtide's named budgets."""
        room = plan.capacity_bytes - plan.reserve_bytes
        eager = plan.eager_total_bytes
        rows = [Row("Eager", eager, plan.eager_seconds, eager <= room)]
        if peak := self._checkpointed_peak:
            total = diagnosis.count_eager_total(plan._require_source().report, plan._setting, peak)
            seconds = (1 + FORWARD_SHARE) * plan.eager_seconds
            rows.append(Row("Eager, a checkpoint on each layer", total, seconds, total <= room))
        for budget in dict.fromkeys((self.options.budget, "auto", "lean", "min")):
            found = self.question.answer(budget)
            rows.append(Row(f"Lowtide, {budget}", found.total_bytes, found.seconds, found.fits))
        return rows


def _find_layer(layers: set[str], origin: Origin) -> int | None:
    """A number for the innermost of `layers` that an operator is in.

    Behind a graph break, a path starts from whatever module the resumed function had.
    """
    parts = names.name_module(origin.module).split(".")[1:]
    for path in reversed(list(itertools.accumulate(parts, "{}.{}".format))):
        if any(
            layer == path or layer.endswith(f".{path}") for layer in layers if path[-1].isdigit()
        ):
            return hash(path)
    return None
