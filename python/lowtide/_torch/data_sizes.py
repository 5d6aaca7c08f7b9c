"""Lets Dynamo keep in its graph the operators whose sizes depend on data, and have a bound.

PyTorch's own setting would capture all such operators, and fail where it cannot decide something
about a size. Here the capture is only an attempt. If the frame branches on such a size, or Lowtide
cannot plan the graph, the frame is traced again and breaks at those operators.
"""

import contextlib
import dataclasses
import functools
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import sympy
import torch
from torch._dynamo import config, exc
from torch._subclasses import fake_impls
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.functions import CeilDiv, FloorDiv, Max, Min

aten = torch.ops.aten

MINIMA = (sympy.Min, Min)
QUOTIENTS = (FloorDiv, CeilDiv)
# A boolean index needs no entry, since its fake kernel calls `nonzero`.
BOUNDED = (
    aten.nonzero.default,
    aten.masked_select.default,
    aten._unique.default,
    aten._unique2.default,
    aten.unique_dim.default,
)


@dataclasses.dataclass
class _Attempt:
    """What has happened while one frame was traced with those operators."""

    has_captured: bool = False
    needs_value: bool = False  # Whether the trace has had to decide something about such a size.


_attempts: list[_Attempt] = []  # Dynamo compiles under a lock, so one thread has them all.


def compile_capturing(compile_frame: Callable[[], Any], breaks: deque[Any]) -> Any:
    """A failed attempt leaves no trace in `breaks`."""
    attempt, before = _Attempt(), list(breaks)
    try:
        with _capturing(attempt):
            result = compile_frame()
        if not attempt.has_captured or (result.guarded_code and not attempt.needs_value):
            return result
    except Exception:
        if not attempt.has_captured:
            raise
    breaks.clear()
    breaks.extend(before)
    return compile_frame()


def is_asked_for(is_full_graph: bool) -> bool:
    """Whether the user has PyTorch capture all such operators, so that no graph breaks there."""
    return is_full_graph or bool(config.capture_dynamic_output_shape_ops)


@contextlib.contextmanager
def or_tracing_again() -> Iterator[None]:
    """Around a backend's work. An error there ends the attempt, if that has captured anything."""
    attempt = _attempts[-1] if _attempts else _Attempt()
    if attempt.has_captured and attempt.needs_value:
        raise exc.SkipFrame("it needs the value of a size that depends on data")
    try:
        with warnings.catch_warnings() if attempt.has_captured else contextlib.nullcontext():
            if attempt.has_captured:  # Autograd warns of a formula that fails.
                warnings.filterwarnings("ignore", "Error detected in")
            yield
    except exc.RestartAnalysis:
        raise
    except Exception as error:
        if attempt.has_captured:
            raise exc.SkipFrame(str(error)) from None
        raise
    attempt.needs_value = False  # A decomposition that needs one is merely left out.


@contextlib.contextmanager
def _capturing(attempt: _Attempt) -> Iterator[None]:
    kernels = fake_impls.op_implementations_dict
    originals = {op: kernels[op] for op in BOUNDED if op in kernels}
    make_error = ShapeEnv._make_data_dependent_error

    def note_error(*args: Any, **kwargs: Any) -> Any:
        attempt.needs_value = True
        return make_error(*args, **kwargs)

    _attempts.append(attempt)
    kernels.update({op: functools.partial(_allow, attempt, f) for op, f in originals.items()})
    try:
        with mock.patch.object(ShapeEnv, "_make_data_dependent_error", note_error):
            yield
    finally:
        kernels.update(originals)
        _attempts.pop()


def _allow(attempt: _Attempt, kernel: Any, mode: Any, *args: Any, **kwargs: Any) -> Any:
    if (env := mode.shape_env) is None:
        return kernel(mode, *args, **kwargs)
    attempt.has_captured = True
    settings = dataclasses.replace(env.settings, allow_dynamic_output_shape_ops=True)
    with mock.patch.object(env, "settings", settings):
        return kernel(mode, *args, **kwargs)


def list_bound_symbols(node: torch.fx.Node) -> list[sympy.Symbol]:
    """The symbols that PyTorch made for the node's results, before it renamed or replaced any."""
    return list(node.meta.get("unbacked_bindings") or ())


def list_assumptions(fake: torch.Tensor) -> list[sympy.Basic]:
    """What the trace of `fake` has assumed of sizes that it could not guard on."""
    asserts = fake.fake_mode.shape_env.deferred_runtime_asserts  # type: ignore[attr-defined]
    return [each.expr for group in asserts.values() for each in group]


def maximum(*values: sympy.Expr) -> sympy.Expr:
    return Max(*values)
