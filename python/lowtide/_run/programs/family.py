"""The specializations and bounds for which one graph is compiled, and the choice among them."""

import contextlib
import math
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from lowtide._errors import UnplannableError
from lowtide._explain.report import Setting
from lowtide._ir.sizes import Bounds, Symbols
from lowtide._options import Options
from lowtide._rewrite import fixed_sizes
from lowtide._rewrite.pipeline import Request, Rewritten, rewrite
from lowtide._run.account.account import Account, find_account
from lowtide._run.programs.compiled import Compiled
from lowtide._run.programs.ranges import Ranges
from lowtide._run.terms import Terms
from lowtide._toolchain.targets import Target


class Programs:
    """One `Compiled` for each specialization of the graph, and each range of sizes."""

    def __init__(
        self,
        symbols: Symbols,
        options: Options,
        target: Target,
        account: Account | None = None,
        *,
        listed: bool = False,
        kind: type[Compiled] = Compiled,
    ) -> None:
        self.options, self.target = options, target
        self.account = account or find_account(target.device)
        self.listed = listed  # Whether they appear in lowtide.plans().
        self.lock = threading.RLock()
        self._ranges, self._kind = Ranges(symbols, options.budget_bytes is not None), kind
        self._compiled: dict[Hashable, list[Compiled]] = {}
        self._too_roomy: dict[Hashable, list[Bounds]] = {}
        self._refusal: str | None = None
        # Those of the call that was last compiled for.
        self._terms, self._trained = Terms(), list[weakref.ref[Tensor]]()

    def describe_device(self, input_bytes: int, peak_bytes: int) -> Setting:
        trained = [weight for each in self._trained if (weight := each()) is not None]
        return self.account.describe(self.target, input_bytes, peak_bytes, trained, self._terms)

    def find_host_room(self) -> int:
        return self.account.find_host_room(self.options.host_budget)

    def find(
        self,
        key: Hashable,
        make_request: Callable[[], Request],
        values: list[int],
        args: list[Any],
        terms: Terms | None = None,
        *,
        repeats: bool = False,
    ) -> Compiled:
        """For a call whose symbols have `values`. `key` names the specialization.

        It may not meet the budget, but only if a plan for exactly these sizes would not either.
        With `repeats`, the same call gets the same answer whatever is compiled in between.
        """
        with self.lock:
            known = self._compiled.setdefault(key, [])
            for compiled in sorted(known, key=lambda each: each.number) if repeats else known:
                if self._serves(compiled, values, repeats):
                    return compiled
            if self._refusal is not None:
                raise UnplannableError(self._refusal)
            graph = rewrite(make_request(), self.target, self.options)
            trained = (args[index] for index in graph.as_eager.gradients)
            self._trained = [weakref.ref(tensor) for tensor in trained if tensor.is_leaf]
            self._terms = terms or self._terms
            sample = fixed_sizes.count_largest_sample(graph, values)
            if sample >= fixed_sizes.LARGE_SAMPLE and self.options.budget in ("lean", "min"):
                return self.add(key, fixed_sizes.fix(graph, values), values)
            refused = self._too_roomy.setdefault(key, [])
            for proposal in self._ranges.propose(args, graph.graph):
                if (bounds := proposal.bounds) == values:
                    self._ranges.take(proposal)
                    break
                if not any(map(bounds.includes, refused)):
                    with contextlib.suppress(UnplannableError):
                        if (compiled := self._kind(self, key, graph, bounds, values)).is_as_asked:
                            self._ranges.take(proposal)
                            return self._keep(compiled)
                    refused.append(bounds)
            return self.add(key, graph, values)

    def add(self, key: Hashable, graph: Rewritten, values: list[int]) -> Compiled:
        """For exactly these sizes. If only strips could make them fit, it serves no others."""
        with self.lock:
            try:
                compiled = self._kind(self, key, graph, Bounds(values), values)
                compiled.check()
            except UnplannableError as error:
                self._refusal = str(error)
                raise
            if fixed_sizes.count_largest_sample(graph, values) and not compiled.fits:
                return self.add(key, fixed_sizes.fix(graph, values), values)
            return self._keep(compiled)

    def _keep(self, compiled: Compiled) -> Compiled:
        self._compiled[compiled.key].append(compiled)
        self._compiled[compiled.key].sort(key=lambda each: math.prod(each.bounds))
        return compiled

    def _serves(self, compiled: Compiled, values: list[int], repeats: bool) -> bool:
        """One that was refused says nothing of smaller sizes."""
        bounds = compiled.bounds
        if not (values == bounds if compiled.rewritten.is_fixed else bounds.covers(values)):
            return False
        if compiled.loaded is None:
            return values == compiled.bounds or compiled.is_as_asked
        pinned = compiled.loaded.host_bytes - self._terms.offloaded_bytes
        return repeats or pinned <= self.find_host_room()
