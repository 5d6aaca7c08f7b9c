"""The account of one device: what is free, what is to come, and who is waiting for backward."""

import functools
import gc
import threading
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, optim

from lowtide import _torch
from lowtide._explain.report import Setting
from lowtide._optimizers import usage
from lowtide._options import Options
from lowtide._run.account.calls import Record
from lowtide._run.account.ledger import Ledger
from lowtide._run.terms import Terms
from lowtide._toolchain.targets import Target

if TYPE_CHECKING:
    from lowtide._runtime import Pause

_RESERVE_SHARE, _MOST_RESERVE = 0.03, 3 * 2**29
_LEAST_UNSPENT = 1 / 3  # Of the reserve, however much lies outside PyTorch's allocator already.
_AMPLE = 8  # Free memory of this many times a step and its weights holds any optimizer's state.


class _Thread(threading.local):
    """Each thread has steps of its own."""

    def __init__(self) -> None:
        self.ledgers: dict[int | str, Ledger] = {}
        self.claims: list[tuple[Pause, int]] = []


class Account:
    """Every figure of memory that is not one graph's own comes from here."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._thread = _Thread()
        self._records: dict[Hashable, Record] = {}

    def find_ledger(self, options: Options) -> Ledger:
        """The graphs that one thread runs with one budget share it."""
        key = options.budget_bytes or options.budget
        if key not in self._thread.ledgers:
            self._thread.ledgers[key] = Ledger(options.budget, self._device)
        return self._thread.ledgers[key]

    def find_record(self, budget: str, weights: Sequence[Tensor], trains: bool) -> Record:
        """A model is known by its largest weight, however often PyTorch traces it anew."""
        if not weights:
            return Record()
        model = _torch.StorageWeakRef(max(weights, key=Tensor.numel).untyped_storage())
        return self._records.setdefault((budget, model, trains), Record())

    def describe(
        self,
        target: Target,
        input_bytes: int,
        peak_bytes: int,
        trained: Sequence[Tensor],
        terms: Terms,
    ) -> Setting:
        """What is free now, less what optimizers will take, for a graph with these figures."""
        free, reserve = target.available_bytes(input_bytes), count_reserve(target)
        # Looking for optimizers takes a moment, which is spent only if it could matter.
        is_ample = _AMPLE * (peak_bytes + sum(weight.nbytes for weight in trained)) < free - reserve
        if trained and not is_ample and not terms.moves_state:
            free -= _count_coming_state(trained, self._device)
        capacity = max(free - terms.staging_bytes, 0) + input_bytes
        return Setting(capacity, reserve_bytes=reserve, host_bytes=terms.offloaded_bytes)

    def find_host_room(self, budget: int) -> int:
        """What the calls that wait for backward have left of a budget of pinned memory."""
        claims = self._thread.claims = [each for each in self._thread.claims if each[0].is_held()]
        return max(budget - sum(size for _, size in claims), 0)

    def claim_host(self, pause: "Pause", size: int) -> None:
        """Until the call's backward starts."""
        if size:
            self._thread.claims.append((pause, size))


@functools.cache
def find_account(device: torch.device) -> Account:
    return Account(device)


def count_reserve(target: Target) -> int:
    """For CUDA's context, libraries that load late, NCCL, and partly used pages.

    On a GPU that is present, the context has taken its part, and is missing from what is free.
    """
    if target.device.type != "cuda" or target.gpu is None:
        return 0
    if not target.is_present:
        return _reserve_of(target.gpu.memory_bytes)
    free, total = torch.cuda.mem_get_info(target.device)
    spent = total - free - torch.cuda.memory_reserved(target.device)
    return max(_reserve_of(total) - spent, int(_LEAST_UNSPENT * _reserve_of(total)))


def _reserve_of(capacity: int) -> int:
    return min(int(_RESERVE_SHARE * capacity), _MOST_RESERVE)


def _count_coming_state(trained: Sequence[Tensor], device: torch.device) -> int:
    """The state that optimizers have yet to make, which most do in their first step.

    A backend is told of no optimizer, so this looks for those that exist. Weights that have none
    yet are taken to get Adam.
    """
    optimizers = [each for each in gc.get_objects() if issubclass(type(each), optim.Optimizer)]
    unclaimed, seen, total = {id(weight): weight for weight in trained}, set[int](), 0
    for optimizer in optimizers:
        # A trainer's wrapper is an optimizer too, and one under construction has no groups.
        groups = vars(optimizer).get("param_groups", [])
        weights = [w for group in groups for w in group["params"] if id(w) not in seen]
        if any(id(weight) in unclaimed for weight in weights):
            seen.update(map(id, weights))
            unclaimed = {key: weight for key, weight in unclaimed.items() if key not in seen}
            due = (w for w in weights if w.device == device and not optimizer.state.get(w))
            total += usage.guess_state(optimizer, [w for w in due if w.requires_grad])
    return total + usage.guess_state(None, list(unclaimed.values()))
