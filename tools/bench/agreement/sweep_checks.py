"""Runs one entry of PyTorch's databases in eager and in Lowtide, and says what came of it."""

import contextlib
import functools
import gc
import itertools
import logging
import signal
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.utils import counters

import lowtide
from bench.agreement import sweep_samples
from bench.agreement.sweep_samples import Sample, tensors_of
from bench.harness import allocations
from lowtide import _backend
from lowtide._explain.plan import _plans
from lowtide._options import Options
from lowtide._torch import tracer

# Of a tensor's largest element. Integers must be equal.
_TOLERANCES = {torch.bfloat16: 5e-2, torch.float16: 1e-2, torch.float64: 1e-9}
_USUAL_TOLERANCE = 1e-4
_SLACK_BYTES = 8192  # For the Python numbers that operators wrap in tensors, and the seed.

Found = dict[str, Tensor | None]

gc.freeze()  # Each collection would walk the databases again.


class _TooSlow(BaseException):
    """It is no `Exception`, so that neither PyTorch nor a check takes it for a fault."""


class _Sink(torch.autograd.Function):
    """Stands for a loss. It keeps no output alive, and makes the tangents when backward starts."""

    @staticmethod
    def forward(context: Any, *outputs: Tensor) -> Tensor:
        context.kinds = [(output.shape, output.dtype, output.device) for output in outputs]
        return torch.zeros(())

    @staticmethod
    def backward(context: Any, _: Tensor) -> tuple[Tensor, ...]:
        generator = torch.Generator().manual_seed(2)

        def draw(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
            drawn = torch.float32 if dtype is torch.float64 else dtype  # The same in both.
            return torch.randn(shape, dtype=drawn, generator=generator).to(device, dtype)

        return tuple(itertools.starmap(draw, context.kinds))


def _step(sample: Sample, function: Callable[..., Any], keeps_outputs: bool = True) -> Found:
    torch.manual_seed(1)
    leaves = torch.utils._pytree.tree_leaves(function(*sample.args, **sample.kwargs))
    outputs = [torch.tensor(v) if isinstance(v, int | float | complex) else v for v in leaves]
    outputs = tensors_of(outputs)
    found: Found = {f"output {i}": t.detach() for i, t in enumerate(outputs) if keeps_outputs}
    roots = [output for output in outputs if output.requires_grad]
    loss = _Sink.apply(*roots) if roots else None
    del leaves, outputs, roots
    if loss is not None:
        loss.backward()
    state = {f"argument {index}": tensor for index, tensor in enumerate(sample.tensors())}
    if isinstance(sample.function, nn.Module):
        state |= sample.function.state_dict(keep_vars=True)
    for name, tensor in state.items():
        found[name] = tensor.detach()
        if tensor.requires_grad and tensor.is_leaf:
            found[f"gradient of {name}"], tensor.grad = tensor.grad, None
    return found


class _Compiled:
    """A sample with tensors of its own, behind a function that nothing has compiled yet."""

    def __init__(self, sample: Sample, symbolic: bool, **how: Any) -> None:
        torch.compiler.reset()
        counters.clear()
        _plans.clear()
        self.sample = sample = sample.fresh()
        function = sample.function
        self.function = torch.compile(
            lambda *args, **kwargs: function(*args, **kwargs), dynamic=symbolic, **how
        )

    def step(self, keeps_outputs: bool = True) -> Found:
        return _step(self.sample, self.function, keeps_outputs)


def _find_difference(got: Found, want: Found, has_values: bool) -> str | None:
    if got.keys() != want.keys():
        return f"it returns {list(got)}, and eager {list(want)}"
    for name, wanted in want.items():
        given = got[name]
        if given is None or wanted is None:
            if any(t is not None and bool(t.to_dense().any()) for t in (given, wanted)):
                return f"{name} is None on one side only"
            continue
        if (given.shape, given.dtype) != (wanted.shape, wanted.dtype):
            return f"{name} is {given.dtype} {given.shape}, not {wanted.dtype} {wanted.shape}"
        if not has_values or not wanted.numel():
            continue
        given, wanted, limit = given.to_dense(), wanted.to_dense(), 0.0
        if wanted.is_floating_point() or wanted.is_complex():
            tolerance = _TOLERANCES.get(wanted.dtype, _USUAL_TOLERANCE)
            given, wanted = (
                t.to(torch.cdouble if t.is_complex() else torch.double) for t in (given, wanted)
            )
            limit = tolerance * max(wanted.abs().nan_to_num(0, 0, 0).max().item(), 1)
        try:
            torch.testing.assert_close(given, wanted, rtol=0, atol=limit, equal_nan=True)
        except AssertionError as error:
            return f"{name}: {' '.join(str(error).split())}"
    return None


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _is_one_graph() -> bool:
    return not counters["graph_break"] and counters["stats"]["unique_graphs"] <= 1


def _start(sample: Sample, symbolic: bool, options: Options) -> tuple[_Compiled, Found, Options]:
    """The first step, and its options. A budget that is refused rises to the least accepted."""
    backend = tracer.adjusted(functools.partial(_backend.compile_module, options=options))
    compiled = _Compiled(sample, symbolic, backend=backend)
    try:
        return compiled, compiled.step(), options
    except lowtide.BudgetError as error:
        # With several graphs, earlier ones have run, and a later one may need more.
        least = str(error.smallest_bytes) if _is_one_graph() else "min"
    options = replace(options, budget=least)
    backend = tracer.adjusted(functools.partial(_backend.compile_module, options=options))
    compiled = _Compiled(sample, symbolic, backend=backend)
    return compiled, compiled.step(), options


def _measure(compiled: _Compiled) -> int:
    """The most that is held while a program runs. Eager code around it is outside the budget."""
    events = allocations.record(lambda: compiled.step(keeps_outputs=False))
    held = itertools.accumulate(event.bytes for event in events)
    return max((n for n, event in zip(held, events, strict=True) if event.is_planned), default=0)


def _run(sample: Sample, want: Found, symbolic: bool, peaks: bool, target: str) -> dict[str, Any]:
    options = Options(
        budget="1" if peaks else "auto",
        rng="eager",
        target=target if target == "emulated-cuda" else "auto",
    )
    with warnings.catch_warnings(record=True, action="always") as caught:
        compiled, got, options = _start(sample, symbolic, options)
        difference = _find_difference(got, want, sample.has_values)
        reasons = [plan.unplanned_reason for plan in lowtide.plans() if plan.unplanned_reason]
        if difference:
            return {"values": "differs", "detail": difference, "got": got}
        if reasons:
            return {"values": "unplanned", "detail": reasons[0]}
        if not lowtide.plans():
            return {"values": "not traced"}
        if (budget := options.budget_bytes) is None or not _is_one_graph():
            return {"values": "agrees"}
        # The first backward may have shown that the plan must cover more outputs.
        compiled.step()
        measured = _measure(compiled)
    result = {"values": "agrees", "budget": budget, "measured": measured}
    if measured <= budget + _SLACK_BYTES:
        return result | {"peak": "keeps its budget"}
    for warning in caught or ():
        if "passed its budget" in str(warning.message):
            return result | {"peak": "passes it and warns", "detail": str(warning.message)}
    return result | {"peak": "passes it silently"}


def _check_sample(sample: Sample, symbolic: bool, peaks: bool, target: str) -> dict[str, Any]:
    try:
        own = sample.fresh()
        want = _step(own, own.function)
    except Exception as error:
        return {"values": "no sample", "detail": _describe(error)}
    got = None
    try:
        result = _run(sample, want, symbolic, peaks, target)
        got = result.pop("got", None)
    except Exception as error:
        result = {"values": "raises", "detail": _describe(error)}
    if result["values"] not in ("differs", "raises"):
        return result
    try:
        control = _Compiled(sample, symbolic, backend="aot_eager").step()
    except Exception as error:
        is_shared = result["values"] == "raises"
        return (
            result | {"values": "as aot_eager", "control": _describe(error)}
            if is_shared
            else result
        )
    if got is not None and not _find_difference(got, control, sample.has_values):
        return result | {"values": "as aot_eager"}
    if got is not None and _agrees_in_fp64(sample, got):
        return result | {"values": "as eager in fp64"}
    return result


def _agrees_in_fp64(sample: Sample, got: Found) -> bool:
    """Some of eager's kernels lose more than the tolerance in a long sum."""
    try:
        own = sample.in_fp64()
        exact = _step(own, own.function)
    except Exception:
        return False
    rounded = {
        name: value if value is None or (given := got.get(name)) is None else value.to(given.dtype)
        for name, value in exact.items()
    }
    return not _find_difference(got, rounded, sample.has_values)


def list_entries() -> list[str]:
    return list(sweep_samples.ENTRIES)


@contextlib.contextmanager
def _within(seconds: float) -> Iterator[None]:
    """Give up after this much of the processor's time, and try again if that is swallowed."""

    def interrupt(*_: object) -> None:
        raise _TooSlow

    signal.signal(signal.SIGVTALRM, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds, 1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def check(
    name: str,
    index: int = 0,
    symbolic: bool = False,
    peaks: bool = True,
    dtype: str | None = None,
    seed: int = 0,
    target: str = "host",
    patience: float = 0,
) -> dict[str, Any]:
    """Check the entry's `index`-th sample, in the order that `seed` gives them.

    PyTorch unrolls some operators over a dimension, so a sample that takes longer than `patience`
    when enlarged is checked at its own size. So is one whose enlarged backward eager refuses.
    """
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    device, kind = "cuda" if target == "cuda" else "cpu", getattr(torch, dtype) if dtype else None

    def attempt(enlarges: bool) -> dict[str, Any]:
        if (sample := sweep_samples.pick(name, index, device, kind, seed, enlarges)) is None:
            return {"values": "no sample"}
        return {"sample": sample.number} | _check_sample(sample, symbolic, peaks, target)

    if peaks:
        with contextlib.suppress(_TooSlow), _within(patience):
            if (result := attempt(enlarges=True))["values"] != "no sample":
                return result
    return attempt(enlarges=False)
