"""Plans the graphs of one traced step, and adds them up as a real step would hold them."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from lowtide import _native, _torch
from lowtide._emit.eager import EagerStep, predict_eager
from lowtide._emit.importer import find_generated
from lowtide._errors import BudgetError
from lowtide._explain.plan import Plan, Point, describe_plan
from lowtide._explain.report import Setting
from lowtide._explain.source import Source, attempt
from lowtide._ir.graph import Origin
from lowtide._options import Options, parse_size
from lowtide._run.account import ledger, sharing
from lowtide._run.programs.family import prepare, write_file
from lowtide._run.step import Handover, Step
from lowtide._run.updates.offload import predict_delay
from lowtide._toolchain.targets import Target
from lowtide._trace.capture import Captured
from lowtide._trace.fake_trace import Traced


class _Graph:
    """One graph, with what the ledger reads of a compiled one."""

    def __init__(self, owner: "Graphs", captured: Captured, args: list[Any]) -> None:
        self._options, self._plans = owner.options, dict[str, Plan]()
        step = Step(captured, owner.options, owner.target, owner.handover)
        request, self.bounds = step.predict(list(args), owner.traced.real)
        request = replace(request, graph=replace(request.graph, ranks=owner.ranks))
        rewritten = prepare(request, owner.options, owner.target)
        self.graph = rewritten.as_eager
        self._forms, self._retained = write_file(
            rewritten, self.bounds, None, owner.options, owner.target
        )
        self.plan = Plan(budget="")

    def at(self, budget: str, setting: Setting) -> Plan:
        def describe(source: Source) -> Plan:
            return describe_plan(
                source.report, self._options.budget, source, self._retained, setting
            )

        if budget not in self._plans:
            self._plans[budget] = attempt(self._forms, budget, describe)
        found = describe(self._plans[budget]._require_source())
        return replace(found, keeps_gradients=self.graph.why_kept if self.graph.gradients else None)

    def predict_eager(self, find_region: Callable[[Origin], int | None] | None) -> EagerStep:
        """With a checkpoint around each of the regions, or else with the model's own."""
        graph = self.graph
        if find_region:
            regions = {origin: find_region(origin) for origin in {n.origin for n in graph.forward}}
            forward = [replace(node, checkpoint=regions[node.origin]) for node in graph.forward]
            graph = replace(graph, forward=forward)
        return predict_eager(graph, find_generated(graph, self._options), self.bounds)


class Graphs:
    """All the graphs of a step. Most steps have one."""

    def __init__(
        self,
        traced: Traced,
        options: Options,
        target: Target,
        handover: Handover,
        setting: Setting,
        ranks: int,
        updated_bytes: int,
    ) -> None:
        """`updated_bytes` go over the link, each way, for the updates of one step."""
        self.traced, self.options, self.target = traced, options, target
        self.handover, self.ranks, self._updated_bytes = handover, ranks, updated_bytes
        distinct: dict[int, _Graph] = {}
        for captured, args in traced.calls:
            if id(captured) not in distinct:
                distinct[id(captured)] = _Graph(self, captured, args)
        self._graphs = [distinct[id(captured)] for captured, _ in traced.calls]
        self._setting, self._resident_bytes = setting, self._count_resident()

    def _count_resident(self) -> int:
        """The weights, buffers and arguments on the device, whether or not a graph reads them."""
        given = (a for _, args in self.traced.calls for a in args if hasattr(a, "grad_fn"))
        tensors = [*self.traced.weights, *(tensor for tensor in given if tensor.grad_fn is None)]
        is_pinned = self.handover.is_pinned or (lambda _: False)
        storages = (tensor.untyped_storage() for tensor in tensors if not is_pinned(tensor))
        return sum({_torch.StorageWeakRef(each): each.nbytes() for each in storages}.values())

    def _plan(self, graph: _Graph, budget: str, **more: Any) -> Plan:
        inputs = graph.at(budget, self._setting)._require_source().report.input_bytes
        idle = self._resident_bytes - inputs
        idle = idle if len(self._graphs) > 1 else max(idle, 0)
        plan = graph.at(budget, replace(self._setting, idle_bytes=idle, **more))
        return replace(plan, seconds=plan.seconds + predict_delay(plan, self._updated_bytes))

    def choose(self, budget: str, is_exact: bool) -> Plan:
        """The plan that a budget gets. `auto` gives up time to fit.

        Unless it `is_exact`, only the figures are that budget's, and no further search is run.
        """
        at = functools.partial(self._at, is_exact=is_exact)
        found = at(str(parse_size(budget) or budget))
        if budget != "auto" or found.fits:
            return found
        try:
            return at(str(max(found._room, 0)))
        except BudgetError:
            return at("min")

    def _estimate(self, budget: str) -> Plan:
        plan = self._plan(self._graphs[0], "auto")
        report, library = plan._require_source().report, plan.library_bytes
        eager = plan.eager_peak_bytes, plan.eager_seconds
        point = plan.frontier[_native.runtime().pick_point(plan.frontier, budget, *eager)]
        if budget.isdigit() and point.peak_bytes > int(budget):
            raise BudgetError(int(budget), point.peak_bytes)
        old, new = (
            n + self._setting.update_beyond(n - library)
            for n in (plan.peak_bytes, point.peak_bytes)
        )
        seconds = plan.seconds - report.seconds + point.seconds
        total = plan.total_bytes - old + new
        return replace(plan, peak_bytes=point.peak_bytes, total_bytes=total, seconds=seconds)

    def _at(self, budget: str, is_exact: bool) -> Plan:
        if len(self._graphs) == 1 and not self.traced.eager_bytes:
            # A frontier does not say what each of its plans takes on the host.
            is_exact = is_exact or self.options.host_budget > 0
            return self._plan(self._graphs[0], budget) if is_exact else self._estimate(budget)
        calls, demands = self._demands
        eager = sum(call.compiled.plan.eager_seconds for call in calls)
        choices: Sequence[sharing.Choice] | None = [call.default for call in calls]
        if budget in ("lean", "min"):
            limit = _native.runtime().LEAN_SLOWDOWN * eager if budget == "lean" else math.inf
            choices = sharing.smallest(demands, limit)
        elif budget != "auto":
            choices = sharing.fastest(demands, int(budget))
        if choices is None:
            raise BudgetError(int(budget), sharing.least_budget(demands), len(calls))
        peaks = self._stack([(choice.saved, choice.peak) for choice in choices])
        main, seconds = peaks.index(max(peaks)), sum(choice.seconds for choice in choices)
        own = self._plan(self._graphs[main], str(choices[main].limit))
        eager_peak = self.predict_eager(None) - own.eager_peak_bytes + own.library_bytes
        outside = {"outside_bytes": peaks[main] - own.peak_bytes, "eager_outside_bytes": eager_peak}
        found = self._plan(self._graphs[main], str(choices[main].limit), **outside)
        frontier = (Point(found.peak_bytes, seconds),)
        return replace(
            found,
            seconds=seconds,
            eager_seconds=eager,
            frontier=frontier,
            _saved=(found.saved_bytes,),
        )

    @functools.cached_property
    def _demands(self) -> tuple[list[ledger.Call], list[sharing.Demand]]:
        calls: list[ledger.Call] = []
        for graph, (captured, args) in zip(self._graphs, self.traced.calls, strict=True):
            graph.plan = graph.at("auto", self._setting)
            stand_in: Any = graph
            extras = [None] * len(captured.extras)
            call = ledger.Call(
                stand_in, graph.bounds, args + extras, _native.runtime().Pause(), True
            )
            call.alive = (calls[-1].alive if calls else {}) | call.activations
            calls.append(call)
        beside = ledger.count_beside(calls)
        pairs = zip(calls, beside, strict=True)
        return calls, [sharing.Demand(c.choices, n + self.traced.eager_bytes) for c, n in pairs]

    def _stack(self, figures: list[tuple[int, int]]) -> list[int]:
        """From what each graph saves and its peak, what the step holds at that peak."""
        if len(figures) == 1:
            return [figures[0][1] + self.traced.eager_bytes]
        earlier = itertools.accumulate((saved for saved, _ in figures), initial=0)
        triples = zip(earlier, figures, self._demands[1], strict=False)
        return [saved + peak + demand.beside for saved, (_, peak), demand in triples]

    def predict_eager(self, find_region: Callable[[Origin], int | None] | None) -> int:
        """Eager's peak, without the libraries' own. By default it has the model's checkpoints."""
        steps = {graph: graph.predict_eager(find_region) for graph in set(self._graphs)}
        finished: dict[int, int] = {}  # The gradients of weights that later graphs leave.
        peak = 0
        for graph, (_, args) in zip(self._graphs[::-1], self.traced.calls[::-1], strict=True):
            step, inputs = steps[graph], graph.graph.inputs
            given = {t: args[i].nbytes for i, t in inputs.items() if _is_computed(args[i : i + 1])}
            read = {tensor.storage for node in graph.graph.backward for tensor in node.inputs}
            kept, end = sum(given.get(each, 0) for each in read), len(step.profile) // 3
            forward = max(step.profile[:end]) + sum(given.values())
            backward = max(step.profile[end:]) + kept + sum(finished.values())
            peak = max(forward, backward, peak and step.saved + kept + peak)
            weights = (args[index] for index in graph.graph.gradients if args[index].is_leaf)
            finished |= {id(weight): weight.nbytes // self.ranks for weight in weights}
        return peak + self.traced.eager_bytes


def _is_computed(values: list[Any]) -> bool:
    return any(getattr(value, "grad_fn", None) is not None for value in values)
