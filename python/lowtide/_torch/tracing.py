"""The private names of PyTorch that tracing on fake tensors relies on."""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses import FakeTensor, FakeTensorMode, fake_tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge
from torch.fx import traceback
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

__all__ = ["FakeTensor", "FakeTensorMode"]

NEEDS_VALUES = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    GuardOnDataDependentSymNode,
)
_MOST_RECOMPILES = 64  # A fake trace has static sizes, where a real one would turn to symbols.


@contextlib.contextmanager
def cuda_kernel(name: str, function: Callable[..., Any]) -> Iterator[None]:
    """Replace a composite ATen operator, for CUDA tensors alone."""
    cache = getattr(torch.ops.aten, name).default._dispatch_cache
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):
            for key in ("AutogradCUDA", "CUDA"):
                library.impl(name, function, key)
        cache.clear()
        try:
            yield
        finally:
            cache.clear()


@contextlib.contextmanager
def replacing(module: ModuleType, functions: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Replace functions of PyTorch's with plain ones, which Dynamo traces as it does a model's."""
    # Dynamo looks up PyTorch's functions by name once, and must find the real ones.
    torch._dynamo.trace_rules.get_torch_obj_rule_map()
    torch._dynamo.variables.torch.TorchInGraphFunctionVariable._get_handlers()
    present: dict[str, Any] = {name: f for name, f in functions.items() if hasattr(module, name)}
    with mock.patch.multiple(module, **present):
        yield


def list_running_modules() -> list[torch.nn.Module]:
    """Those whose calls are on Python's stack, outermost first. A graph has none of its own."""
    frame, found = inspect.currentframe(), []
    while frame := frame and frame.f_back:
        if frame.f_code is torch.nn.Module._call_impl.__code__:
            found.append(frame.f_locals["self"])
    return found[::-1]


def without_real_constants() -> contextlib.AbstractContextManager[Any]:
    """Tracing computes with tiny constants for real, which it cannot on a device that is absent."""
    return mock.patch("torch.fx.experimental.proxy_tensor.CONSTANT_NUMEL_LIMIT", -1)


@contextlib.contextmanager
def forgetting(backend: Callable[..., Any]) -> Iterator[None]:
    """Whatever is compiled inside does not count toward the recompiles of the user's real steps."""
    seen = torch._dynamo.convert_frame.input_codes
    before = set(seen.seen_ids)
    with torch._dynamo.config.patch(recompile_limit=_MOST_RECOMPILES, run_gc_after_compile=False):
        try:
            yield
        finally:
            for code in filter(None, (reference() for reference in seen.seen)):
                entries = torch._C._dynamo.eval_frame._debug_get_cache_entry_list(code)
                if id(code) not in before or any(_is_for(e, backend) for e in entries):
                    torch._dynamo.eval_frame.remove_from_cache(code)


def _is_for(entry: Any, backend: Callable[..., Any]) -> bool:
    return getattr(getattr(entry, "backend", None), "compiler_fn", None) is backend


def without_engine() -> contextlib.AbstractContextManager[Any]:
    """`torch.autograd.grad` runs the same nodes in the same order, on no stream."""
    return mock.patch("torch.autograd._engine_run_backward", _differentiate)


def _differentiate(
    outputs: Sequence[Tensor],
    grad_outputs: Sequence[Tensor],
    retain_graph: bool,
    create_graph: bool,
    inputs: Sequence[Tensor],
    *_: object,
    **__: object,
) -> tuple[Tensor | None, ...]:
    pending: dict[Any, dict[int, Tensor]] = {}

    def send(node: Any, slot: int, gradient: Tensor) -> None:
        expected = node._input_metadata[slot]
        gradient = gradient.sum_to_size(expected.shape).to(expected.dtype)
        slots = pending.setdefault(node, {})
        slots[slot] = slots[slot] + gradient if slot in slots else gradient

    wanted = [get_gradient_edge(tensor) for tensor in inputs]
    ends = {edge.node for edge in wanted}
    with torch.set_grad_enabled(create_graph):
        for output, tangent in zip(outputs, grad_outputs, strict=True):
            edge = get_gradient_edge(output)
            send(edge.node, edge.output_nr, tangent)
        # A node is made after all that it sends to, so the latest one has all its gradients.
        while ready := [node for node in pending if node.next_functions and node not in ends]:
            node = max(ready, key=lambda node: node._sequence_nr())
            traceback.set_grad_fn_seq_nr(node._sequence_nr())
            for (receiver, slot), gradient in _apply(node, pending.pop(node)):
                if receiver is not None and gradient is not None:
                    send(receiver, slot, gradient)
            traceback.reset_grad_fn_seq_nr()
    return tuple(pending.get(edge.node, {}).get(edge.output_nr) for edge in wanted)


def _apply(node: Any, given: dict[int, Tensor]) -> Iterator[tuple[Any, Tensor | None]]:
    """Each of the node's edges, with its gradient."""
    metadata = node._input_metadata
    gradients = [given.get(slot) for slot in range(len(metadata))]
    if not isinstance(node, BackwardCFunction):
        results = node(*gradients)
        return zip(node.next_functions, _as_tuple(results), strict=True)
    like = next(iter(given.values()))
    gradients = [
        like.new_zeros(expected.shape, dtype=expected.dtype) if gradient is None else gradient
        for gradient, expected in zip(gradients, metadata, strict=True)
    ]
    results = zip(_as_tuple(node.apply(*gradients)), node.needs_input_grad, strict=False)
    edges = [edge for edge in node.next_functions if edge[0] is not None]
    return zip(edges, (result for result, is_needed in results if is_needed), strict=True)


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)
