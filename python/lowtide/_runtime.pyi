"""The extension module that `lib/Runtime/Torch/Module.cpp` defines."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

import torch

_Result = TypeVar("_Result")
_Meter: TypeAlias = Meter  # Within `Module`, that name is an attribute.

class Module(Protocol):
    """The type of the module itself, which `_native.runtime()` loads and returns."""

    CallOptions: type[CallOptions]
    Differentiation: type[Differentiation]
    FetchedValues: type[FetchedValues]
    Gauge: type[Gauge]
    Limit: type[Limit]
    Link: type[Link]
    Meter: type[Meter]
    Pause: type[Pause]
    Run: type[Run]
    Program: type[Program]
    Shortage: type[Shortage]
    Summary: type[Summary]
    Transfer: type[Transfer]
    Unsaved: type[Unsaved]
    WeakTensors: type[WeakTensors]
    LEAN_SLOWDOWN: float
    def pick_point(
        self, points: Sequence[tuple[int, float]], budget: str, peak: int, seconds: float, /
    ) -> int: ...
    def slack_while_paused(self, saved_bytes: int, /) -> int: ...
    def list_hooks(self, root: torch.Tensor, /) -> list[Any]: ...
    Axis: Any
    def choose_own_products(self, wanted: bool, /) -> bool: ...
    def has_own_products(self) -> bool: ...
    def multiply(
        self,
        left: torch.Tensor,
        right: torch.Tensor,
        result: torch.Tensor,
        adds: bool,
        varying: Any,
        /,
    ) -> None: ...
    def with_meter(self, device: torch.device, work: Callable[[_Meter], _Result], /) -> _Result: ...

class Summary:
    peak_bytes: int
    arena_bytes: int
    input_bytes: int
    placed_bytes: int
    adopted_bytes: int
    host_bytes: int
    seconds: float
    eager_seconds: float
    frontier_bytes: list[int]
    frontier_saved: list[int]
    frontier_seconds: list[float]

class Shortage:
    bytes: int
    has_failed: bool
    can_restart: bool

class Limit:
    def __init__(
        self, bytes: int, keeps_gradients: bool, report: Callable[[str, int], None]
    ) -> None: ...

class Meter:
    peak: int
    held: int
    def reset(self) -> None: ...

class Gauge:
    peak: int
    held: int
    def adopt(self, storage: torch.UntypedStorage, /) -> None: ...

class Transfer:
    """A copy in flight."""

class Link:
    def __init__(self, emulator: str, device: torch.device, /) -> None: ...
    def pin(self, bytes: int, /) -> torch.Tensor: ...
    def start(self, target: torch.Tensor, source: torch.Tensor, to_host: bool, /) -> Transfer: ...
    def wait(self, transfer: Transfer, /) -> None: ...

class FetchedValues:
    def __init__(self, inputs: set[int], /) -> None: ...

class CallOptions:
    fetched: FetchedValues | None
    shortage: Shortage | None
    limit: Limit | None
    def __init__(
        self,
        symbols: Sequence[int],
        device: torch.device,
        seed: torch.Tensor | None,
        checking: bool,
        recorder: Callable[..., Any] | None,
    ) -> None: ...

class Pause:
    def is_held(self) -> bool: ...
    def is_awaited(self) -> bool: ...
    def list_kept_outputs(self) -> list[int]: ...
    def evict(self, changeable: Sequence[int], /) -> bool: ...
    def find_input(self, index: int, /) -> torch.Tensor | None: ...

class WeakTensors:
    def __init__(self, values: list[Any], /) -> None: ...
    def find(self, index: int, /) -> torch.Tensor | None: ...
    def imitate(self, index: int, /) -> torch.Tensor: ...
    def requires_grad(self, index: int, /) -> bool: ...
    def find_same(self, others: WeakTensors, index: int, /) -> int | None: ...

class Unsaved:
    def __init__(
        self, inputs: Sequence[int], outputs: Sequence[int], describe: Callable[[int], str], /
    ) -> None: ...

class Run:
    """A backward in progress."""

class Differentiation:
    outputs: list[int]
    reached: list[tuple[list[int], list[int]]]
    weights: set[int]
    is_checkpointed: bool
    spends_state: bool
    unsaved: Unsaved
    observe: Callable[[list[int]], None]
    prepare: Callable[[], None]
    replay: Callable[..., dict[int, torch.Tensor]]
    pause: Pause
    def set_rerun(self, rerun: Callable[..., Any], inputs: list[Any], /) -> None: ...

class Program:
    summary: Summary
    uses_seed: bool
    num_loops: int
    saves_outputs: bool
    uses_last_symbol: bool
    def __init__(self, file: bytes, emulator: str, /) -> None: ...
    def forward(
        self, inputs: list[Any], options: CallOptions, differentiation: Differentiation, /
    ) -> list[torch.Tensor]: ...
    def start(self, inputs: list[Any], options: CallOptions, /) -> Run: ...
