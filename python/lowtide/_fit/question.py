"""The checked arguments of `lowtide.plan`, which can be asked again at other sizes."""

import functools
import gc
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn, optim

from lowtide import _torch
from lowtide._emit.lowerings import has_lowering
from lowtide._errors import BudgetError
from lowtide._explain.plan import Plan
from lowtide._explain.report import Setting
from lowtide._fit import job
from lowtide._fit.graphs import Graphs
from lowtide._optimizers import updates
from lowtide._options import Options
from lowtide._run.account.account import count_reserve
from lowtide._run.terms import Caller, Terms
from lowtide._run.updates import pinned
from lowtide._run.updates.early import EarlyGradients, Settings
from lowtide._run.updates.offload import Division, divide, predict_delay
from lowtide._toolchain.targets import Target
from lowtide._trace import fake_copy, fake_trace

_MOST_SIZE = 2**24
_NAMES = {fake_copy.BATCH: "first dimension to take for the batch"}
_NAMES |= {fake_copy.LENGTH: "second dimension to take for the length"}


@dataclass(frozen=True)
class Question:
    """A job: a call of a model, and how and where it is to be trained."""

    call: Any
    loss: Callable[[Any], Tensor] | None
    optimizer: job.Optimizer
    autocast: torch.dtype | None
    options: Options
    target: Target
    ranks: int = 1
    parallel: str | None = None
    offload: frozenset[str] = frozenset()
    clips: bool = False
    accumulate: int = 1
    train_step: bool = False
    sizes: dict[int, int] = field(default_factory=dict)  # Another batch or length.
    traces: dict[Any, fake_trace.Traced] = field(default_factory=dict)  # The latest, by its sizes.
    is_exact: bool = True  # Otherwise a budget's figures are read off the frontier.
    reads_floats: bool = False  # Whether the model may branch on the floats of its arguments.
    between_bytes: int = 0  # What is held between two steps, besides the weights and their state.

    def answer(self, budget: str | None = None) -> Plan:
        graphs, budget = self.graphs, budget or self.options.budget
        caller = self._make_caller(budget)
        found = graphs.choose(budget, caller.terms)
        is_short = isinstance(found, BudgetError) or (budget == "auto" and not found.fits)
        if is_short and caller.can_give_way:
            caller.give_way()
            found = graphs.choose(budget, caller.terms)
        if isinstance(found, BudgetError):
            raise found
        seconds = found.seconds + predict_delay(found, self._job[1].moved)
        is_twice = caller.terms.may_repeat_backward and caller.terms.consumed
        return replace(found, seconds=2 * seconds if is_twice else seconds)

    def may_fit(self) -> bool:
        """Whether the weights and their state do, which takes no trace to tell."""
        setting = self._job[0]
        held = (setting.weight_bytes or 0) + setting.optimizer_bytes + setting.reserve_bytes
        return held < (setting.capacity_bytes or 0)

    @functools.cached_property
    def graphs(self) -> Graphs:
        setting, division, _ = self._job
        options = replace(self.options, host_budget=self.options.host_budget - division.total)
        return Graphs(self._traced, options, self.target, self._terms, setting, self.is_exact)

    @functools.cached_property
    def _traced(self) -> fake_trace.Traced:
        key = tuple(sorted(self.sizes.items()))
        if key not in self.traces:
            if self.traces:
                self.traces.clear()
                gc.collect()  # A trace is full of cycles.
            given = self.target, self.call, self.loss, self.autocast, self.sizes
            self.traces[key] = fake_trace.trace(*given, has_lowering, self.reads_floats)
        return self.traces[key]

    @functools.cached_property
    def _terms(self) -> Terms:
        movable = {_torch.identify_memory(w) for w in self._traced.weights if pinned.can_move(w)}
        terms = self._job[1].state_terms(lambda tensor: _torch.identify_memory(tensor) in movable)
        return replace(terms, ranks=self.ranks if self.parallel == "fsdp" else 1)

    def _make_caller(self, budget: str) -> Caller:
        """Where a gradient is added to an earlier one or sent to other ranks, it goes at once."""
        _, division, optimizer = self._job
        caller = Caller(self._terms)
        if self.train_step and optimizer and self.parallel != "fsdp":
            options = replace(self.options, budget=budget)
            settings = Settings(optimizer, options, self.accumulate, 1.0 if self.clips else None)
            caller = early = EarlyGradients(settings, self._terms, division.gradients > 0)
            early.begin(bool(self.target.gpu), self.parallel == "ddp", self._traced.fakes)
        if self.parallel != "fsdp" and self.accumulate == 1:
            return caller
        every = dict.fromkeys(map(id, self._traced.weights), 0)
        reason = None if self.parallel == "fsdp" else caller.terms.why_kept
        return Caller(replace(caller.terms, consumed=every, why_kept=reason))

    @functools.cached_property
    def _job(self) -> tuple[Setting, Division, optim.Optimizer | None]:
        modules = fake_copy.find_modules((*self.call, self.loss))
        loose = [leaf for leaf in _torch.tree_leaves(self.call) if isinstance(leaf, nn.Parameter)]
        every = list(
            {id(w): w for w in (*loose, *(w for m in modules for w in m.parameters()))}.values()
        )
        trained = [weight for weight in every if weight.requires_grad]
        optimizer = self.optimizer
        if optimizer is not None and not isinstance(optimizer, optim.Optimizer):
            optimizer = optimizer(trained)
        if optimizer is None and self.train_step and trained:
            optimizer = optim.SGD(trained)
        keeps = self.clips or self.accumulate > 1
        division = divide(self.offload, self.options.host_budget, every, optimizer, keeps)
        obstacle = updates.find_obstacle(optimizer) if optimizer and self.train_step else None
        if obstacle and self.offload:
            raise ValueError(f"offload needs each weight to be updated alone, but {obstacle}")
        setting = job.describe(
            modules, every, optimizer, self.ranks, self.parallel, bool(self.target.gpu)
        )
        setting = replace(setting, between_bytes=self.between_bytes)
        in_eager = replace(setting, idle_bytes=division.weights)
        if self.accumulate > 1 and self.parallel != "fsdp":
            in_eager = replace(in_eager, accumulated_bytes=sum(w.nbytes for w in trained))
        if self.train_step and not obstacle:
            # Where the gradients are kept, the largest update comes on top of them all.
            largest = max(trained, key=Tensor.numel, default=None)
            update = 0
            if optimizer and largest is not None and keeps and not division.gradients:
                update = updates.count_temporaries(optimizer, largest, bool(self.target.gpu))
                update += sum(weight.nbytes for weight in trained) if update else 0
            state = setting.optimizer_bytes - division.state + division.staging
            setting = replace(setting, optimizer_bytes=state, update_bytes=update)
        if self.accumulate > 1 and self.parallel != "fsdp" and not division.gradients:
            gradients = sum(weight.nbytes for weight in trained)
            update = max(setting.update_bytes - gradients, 0)
            setting = replace(setting, accumulated_bytes=gradients, update_bytes=update)
        setting = replace(
            setting,
            weight_bytes=(setting.weight_bytes or 0) - division.weights,
            capacity_bytes=self.target.available_bytes(0),
            reserve_bytes=count_reserve(self.target),
            host_bytes=division.total,
            in_eager=in_eager if self.train_step else None,
        )
        return setting, division, optimizer

    def find_largest(self, dim: int) -> int:
        size = self.sizes.get(dim) or fake_copy.find_size(self.call, dim)
        if not size:
            raise ValueError(f"no argument has a {_NAMES[dim]}")
        return find_largest(lambda size: replace(self, sizes=self.sizes | {dim: size}), size)


def find_largest(
    ask: Callable[[int], Question],
    size: int,
    most: int | None = None,
    report: Callable[[int], None] = lambda _: None,
) -> int:
    """Memory is nearly linear in a size, so a line through two sizes guesses the next."""
    fitting, failing, tried = 0, (most or _MOST_SIZE) + 1, []
    while failing - fitting > max(fitting // 50, 1) and (question := ask(size)).may_fit():
        report(size)
        limit = question.options.budget_bytes
        found = question.answer("lean" if question.options.budget == "lean" else "min")
        spare = found._spare if limit is None else min(found._spare, limit - found.peak_bytes)
        fitting, failing = (size, failing) if spare >= 0 else (fitting, size)
        tried.append((size, spare))
        other, its_spare = tried[-2] if len(tried) > 1 else (0, spare + found.peak_bytes)
        each = (its_spare - spare) / (size - other)
        guess = math.floor(size + spare / each) if each > 0 else 0
        if each <= 0 or len(tried) % 4 == 0:  # The line misleads, so halve what is left.
            guess = min((fitting + failing) // 2, 4 * size)
        step = max(fitting // 50, 1)
        size = min(max(guess, fitting + step), failing - step)
        size = most if most and guess >= most and failing > most else size
    return fitting
