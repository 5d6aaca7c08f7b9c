"""Lists the operators that a Python function calls at given sizes, without computing anything.

The function runs on fake tensors. What is later run on real ones is the list, so it reads no
global, setting or hook that may have changed since.
"""

import contextlib
import dis
import functools
import sys
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.nn import attention
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry

from lowtide import _torch
from lowtide._torch import autograd

aten = torch.ops.aten

Lines = Collection[tuple[CodeType, int | dis.Positions | None]]
"""Lines by their numbers, and the parts of lines by their positions."""

# One line may hold several branches, so each instruction that can reach outside is checked too.
_REACHING = tuple(
    """
    LOAD_GLOBAL LOAD_NAME LOAD_DEREF LOAD_ATTR LOAD_METHOD LOAD_SUPER STORE_GLOBAL STORE_DEREF
    STORE_ATTR STORE_SUBSCR BINARY_SUBSCR DELETE_ CALL IMPORT_
    """.split()  # noqa: SIM905
)

_FLOPS_PER_ELEMENT = 16  # A product does about so many in the time of one pointwise result.


class UnrecordableError(Exception):
    """No list of operators can stand for the function."""


class _Strayed(BaseException):
    """Ends the function, whatever errors it catches."""


class Settings(NamedTuple):
    """What decides, beside its arguments, which operators a function calls."""

    has_gradients: bool
    casts: tuple[tuple[str, torch.dtype, bool], ...]
    attention: tuple[Any, ...]

    @classmethod
    def read(cls) -> "Settings":
        devices = ("cpu", "cuda")[: 1 + torch.cuda.is_available()]
        casts = ((d, torch.get_autocast_dtype(d), torch.is_autocast_enabled(d)) for d in devices)
        kernels = attention._cur_sdpa_kernel_backends()
        return cls(torch.is_grad_enabled(), tuple(casts), tuple(kernels))

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.has_gradients))
            stack.enter_context(attention.sdpa_kernel(list(self.attention)))
            for cast in self.casts:
                stack.enter_context(torch.autocast(*cast, cache_enabled=False))
            yield


class Result(NamedTuple):
    """A tensor that the function returns, but for its sizes."""

    dtype: torch.dtype
    device: torch.device
    reach: tuple[int, ...]  # The operands to which it sends a gradient.


class _Slot(int):
    """The number of a tensor. The operands come first."""


class _Call(NamedTuple):
    """Of one operator."""

    op: Any
    args: Any
    kwargs: dict[str, Any]
    results: list[_Slot | None]
    last_uses: list[_Slot]


class Recording:
    """Of one call. Raises `UnrecordableError` if the function is not plainly pure."""

    def __init__(self, call: Callable[[], Any], operands: list[Tensor], lines: Lines) -> None:
        """`call` holds the fake `operands`. It is stopped before it runs any but these `lines`."""
        recorder = _Recorder(operands)
        # No backward follows, and an enclosing checkpoint must not see what would be saved.
        with torch.autograd.graph.saved_tensors_hooks(id, torch.empty), recorder:
            returned = _run_within(lines, call)
        leaves, structure = tree_flatten(returned)
        tensors = list(filter(torch.is_tensor, leaves))
        storages = [_torch.StorageWeakRef(t.untyped_storage()) for t in (*operands, *tensors)]
        if len(set(storages)) < len(storages) or any(operand._version for operand in operands):
            raise UnrecordableError("it changes an argument, or returns an alias")
        self.shapes = [tuple(tensor.shape) for tensor in tensors]
        self.results = [Result(t.dtype, t.device, _find_reach(t, operands)) for t in tensors]
        self.form = structure, [Tensor if torch.is_tensor(leaf) else leaf for leaf in leaves]
        self._calls, self._returned = recorder.calls, list(map(recorder.find, tensors))
        needed = set(self._returned)
        for _, args, kwargs, results, last_uses in reversed(self._calls):
            used = tree_leaves((args, kwargs, results))
            last_uses.extend({each for each in used if type(each) is _Slot} - needed)
            needed.update(last_uses)

    def replay(self, operands: Sequence[Tensor]) -> list[Tensor]:
        """Autograd may follow it. The operands are contiguous."""
        values: dict[int | None, Any] = dict(enumerate(operands))

        def fill(arg: Any) -> Any:
            if type(arg) is _Slot:
                return values[arg]
            return list(map(fill, arg)) if isinstance(arg, list | tuple) else arg

        with torch._C._DisableAutocast():
            for op, args, kwargs, results, last_uses in self._calls:
                made = op(*fill(args), **{name: fill(arg) for name, arg in kwargs.items()})
                values.update(zip(results, _as_list(made), strict=True))
                del made
                for slot in last_uses:
                    del values[slot]
        return [values[slot] for slot in self._returned]


def _as_list(results: Any) -> Sequence[Any]:
    return results if isinstance(results, list | tuple) else [results]


def _find_reach(result: Tensor, operands: list[Tensor]) -> tuple[int, ...]:
    leaves = set(map(id, autograd.list_leaves(result)))
    reach = tuple(index for index, operand in enumerate(operands) if id(operand) in leaves)
    if len(reach) < len(leaves) or result.requires_grad != bool(reach):
        raise UnrecordableError("it makes a tensor that takes a gradient")
    return reach


class _Recorder(_torch.TorchDispatchMode):
    """Notes each operator, and refuses those that would not do the same again."""

    def __init__(self, operands: list[Tensor]) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self._has_gradients = torch.is_grad_enabled()
        self._slots: dict[int, tuple[_Slot, Tensor]] = {}
        for operand in operands:
            self._add(operand)

    def find(self, tensor: Tensor) -> _Slot:
        if id(tensor) not in self._slots:
            raise UnrecordableError("it reads a tensor that is no argument")
        return self._slots[id(tensor)][0]

    def _add(self, tensor: Tensor) -> _Slot:
        return self._slots.setdefault(id(tensor), (_Slot(len(self._slots)), tensor))[0]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        follow = sys.gettrace()
        sys.settrace(None)  # It would make fake tensors twice as slow.
        try:
            return op(*args) if op.namespace == "prim" else self._note(op, args, kwargs or {})
        finally:
            sys.settrace(follow)

    def _note(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op.namespace != "aten" or "as_strided" in op.name() or _draws(op, args, kwargs):
            raise UnrecordableError(f"it calls {op}")
        if torch.is_grad_enabled() != self._has_gradients:
            raise UnrecordableError("it switches gradients, or calls an autograd.Function")
        if op is aten.lift_fresh.default:
            call = _Call(aten.lift_fresh_copy.default, args, {}, [], [])
        else:
            slots, named = tree_map_only(Tensor, self.find, (args, kwargs))
            call = _Call(op, slots, named, [], [])
        made = op(*args, **kwargs)
        call.results.extend(self._add(t) if torch.is_tensor(t) else None for t in _as_list(made))
        self.calls.append(call)
        return made


def _draws(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    formals = op._schema.arguments
    given = {formal.name: formal.default_value for formal in formals}
    given |= dict(zip((formal.name for formal in formals), args, strict=False)) | kwargs
    return bool(given.get("dropout_p") != 0)


def _run_within(lines: Lines, call: Callable[[], Any]) -> Any:
    """PyTorch's own code is not followed, nor what that calls."""
    top, library, earlier = sys._getframe(), torch.__path__[0] + "/", sys.gettrace()

    def enter(frame: FrameType, *_: Any) -> Any:
        caller = frame.f_back
        is_followed = caller is not None and (caller is top or caller.f_trace is check)
        if not is_followed or frame.f_code.co_filename.startswith(library):
            return None
        frame.f_trace_opcodes = True
        return check

    def check(frame: FrameType, event: str, _: Any) -> Any:
        code = frame.f_code
        part = _find_reaching(code).get(frame.f_lasti) if event == "opcode" else None
        if (event == "line" or part) and (code, part or frame.f_lineno) not in lines:
            raise _Strayed(f"{frame.f_code.co_filename}:{frame.f_lineno}")
        return check

    top.f_trace_opcodes = True  # Python 3.12 sends such events only if some frame asked beforehand.
    sys.settrace(enter)
    try:
        return call()
    except _Strayed as place:
        raise UnrecordableError(f"it comes to {place}, which was not traced") from None
    finally:
        sys.settrace(earlier)


@functools.lru_cache(maxsize=256)
def _find_reaching(code: CodeType) -> dict[int, dis.Positions | None]:
    """By their offsets. A prefix has the position of its instruction, and gets its event."""
    steps = dis.get_instructions(code)
    return {s.offset: s.positions for s in steps if s.opname.startswith((*_REACHING, "EXTENDED"))}


@contextlib.contextmanager
def on_fakes() -> Iterator[None]:
    """Apart from any trace, or any mode of the user's."""
    with _torch.without_modes(), FakeTensorMode(allow_non_fake_inputs=True):
        yield


class Meter(_torch.TorchDispatchMode):
    """Counts what the operators allocate, and their work in pointwise results."""

    def __init__(self) -> None:
        super().__init__()
        self.held = self.peak = self.work = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made = op(*args, **(kwargs or {}))
        given = [t.untyped_storage() for t in tree_leaves((args, kwargs)) if torch.is_tensor(t)]
        for tensor in filter(torch.is_tensor, _as_list(made)):
            storage = tensor.untyped_storage()
            if all(storage is not other for other in given):
                self._take(storage.nbytes())
                weakref.finalize(storage, self._take, -storage.nbytes())
                self.work += tensor.numel()
        if count := flop_registry.get(op.overloadpacket):
            self.work += count(*args, **(kwargs or {}), out_val=made) // _FLOPS_PER_ELEMENT
        return made

    def _take(self, size: int) -> None:
        self.held += size
        self.peak = max(self.peak, self.held)
