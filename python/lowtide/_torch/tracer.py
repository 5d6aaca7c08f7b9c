"""Adjusts how Dynamo traces a function, where Lowtide is its backend. Other backends see no change.

A checkpoint repeats its function's side effects in backward, which no graph can, so Dynamo breaks
the graph at any of them. Libraries have many that are harmless. Those are traced here, to happen
once, as they would without the checkpoint.
"""

import contextlib
import functools
import inspect
import traceback
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch._dynamo import config, convert_frame, exc, output_graph, symbolic_convert
from torch._dynamo.variables import TensorVariable, higher_order_ops

from lowtide._patches import report_missing
from lowtide._torch import aside, data_sizes
from lowtide._torch.custom_functions import noting_originals
from lowtide._torch.derivatives import tracing_derivatives

Backend = TypeVar("Backend", bound=Callable[..., Any])

_MARK, _TILE = "_is_lowtide_backend", "lowtide_eager_tile"


class Break(NamedTuple):
    """A place where Dynamo ended a graph."""

    reason: str
    file: str
    line: int


breaks: deque[Break] = deque(maxlen=64)
"""The latest graph breaks under Lowtide, oldest first."""

frame_contexts: list[Callable[[], contextlib.AbstractContextManager[Any]]] = [
    tracing_derivatives,
    noting_originals,
    # By default a graph would go on running without a hook that a module has got since.
    functools.partial(config.patch, skip_nnmodule_hook_guards=False),
]
"""Each is entered while Dynamo traces a frame for Lowtide."""


def adjusted(backend: Backend) -> Backend:
    """Have the adjustments apply wherever `backend` is given to `torch.compile`."""
    _install()
    setattr(backend, _MARK, True)
    return backend


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_tracing() -> bool:
    """Whether the caller is being traced for Lowtide, and not run or traced for another backend."""
    translator = getattr(symbolic_convert.tls, "current_tx", None)
    return translator is not None and _is_ours(translator.output)


def count_traces() -> int:
    """Those of the current frame before this one."""
    current = torch._guards.CompileContext.current_compile_id()
    return (current and current.frame_compile_id) or 0


def tiled_in_eager(elements: int) -> contextlib.AbstractContextManager[None]:
    """Around plain code that stands in for a loop over tiles, so that eager's peak is known."""
    return torch.fx.traceback.annotate({_TILE: elements})


def find_eager_tile(node: torch.fx.Node) -> int:
    return int(node.meta.get("custom", {}).get(_TILE, 0))


def _is_ours(output: Any) -> bool:
    return _is_our_backend(output.compiler_fn)


def _is_our_backend(backend: Any) -> bool:
    while backend is not None and not getattr(backend, _MARK, False):
        # Under DDP it is a method of the object that cuts the graph by buckets.
        inner = getattr(getattr(backend, "__self__", None), "backend_compile_fn", None)
        backend = inner or getattr(
            backend, "_torchdynamo_orig_backend", getattr(backend, "compiler_fn", None)
        )
    return backend is not None


@functools.cache
def _install() -> None:
    convert_frame._compile = functools.partial(_compile_frame, convert_frame._compile)
    patches = [
        (higher_order_ops.CheckpointHigherOrderVariable, "_call_function", _trace_checkpoint),
        (symbolic_convert.InstructionTranslatorBase, "log_graph_break", _note_break),
        (output_graph.OutputGraph, "_check_requires_grad_intermediate_outputs", _check_leaks),
    ]
    # PyTorch 2.11 needs no third, since it ends the graph at every `requires_grad_()`.
    for owner, name, replacement in patches[:2] if torch.__version__ < "2.12" else patches:
        if original := getattr(owner, name, None):
            setattr(owner, name, functools.partialmethod(replacement, original))
        else:
            report_missing("PyTorch", name, "graphs may break at checkpoints, or break unreported")


def _compile_frame(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Dynamo traces the frame, and calls the backend, within this."""
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    with contextlib.ExitStack() as stack:
        if _is_our_backend(given["compiler_fn"]):
            for context in frame_contexts:
                stack.enter_context(context())
            if not data_sizes.is_asked_for(given["one_graph"]):
                return data_sizes.compile_capturing(lambda: original(*args, **kwargs), breaks)
        return original(*args, **kwargs)


# CPython maps a piece of its stack whenever a call passes the end of the last, and unmaps it on
# return. A trace may do so 100,000 times. This frame takes a piece of 1 MiB, and leaves half of it.
_compile_frame.__code__ = _compile_frame.__code__.replace(co_stacksize=2**16)


def _trace_checkpoint(self: Any, original: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    if self.allow_side_effects or not _is_ours(tx.output):
        return original(self, tx, args, kwargs)
    before = _list_stores(tx)
    is_reentrant = "use_reentrant" in kwargs and kwargs["use_reentrant"].as_python_constant()
    self.allow_side_effects = True
    try:
        result = original(self, tx, args, kwargs)
    finally:
        self.allow_side_effects = False
    changes = _list_stores(tx).items()
    for (owner, name), value in (each for each in changes if before.get(each[0]) is not each[1]):
        if owner.source is not None and _advances(owner, name, before.get((owner, name)), value):
            _refuse(f"it changes the number {name!r}, which eager changes again in backward")
    if is_reentrant and _leaks_gradient(tx):
        _refuse("it is reentrant and stores a tensor, through which eager sends no gradient")
    return result


def _list_stores(tx: Any) -> dict[tuple[Any, str], Any]:
    """The value that the trace has last given to each attribute, global and cell."""
    stores = tx.output.side_effects.store_attr_mutations.items()
    return {(owner, name): value for owner, values in stores for name, value in values.items()}


def _advances(owner: Any, name: str, earlier: Any, value: Any) -> bool:
    """Whether a number gets another value, as a counter's does. A flag is as well set once."""
    if isinstance(value, TensorVariable) or value.python_type() not in (int, float, torch.SymInt):
        return False
    if not value.is_python_constant() or not (earlier is None or earlier.is_python_constant()):
        return True
    if earlier is not None:
        return bool(earlier.as_python_constant() != value.as_python_constant())
    return bool(getattr(getattr(owner, "value", None), name, None) != value.as_python_constant())


def _leaks_gradient(tx: Any) -> bool:
    """Whether the checkpoint just traced has stored a differentiable tensor outside itself."""
    nodes = reversed(tx.output.graph.nodes)
    call = next(node for node in nodes if isinstance(node.target, torch._ops.HigherOrderOperator))
    body = tx.output.nn_modules[call.args[0].target].graph.nodes
    made = {id(node.meta.get("example_value")) for node in body if node.op != "placeholder"}
    made -= {id(node.meta.get("example_value")) for node in body if node.op == "placeholder"}
    effects = tx.output.side_effects
    roots = [each for each in effects.id_to_variable.values() if each.source is not None]
    roots = list(filter(effects.is_modified, roots))
    roots += (frame.symbolic_locals for frame in aside.list_frames(tx))
    reached = aside.list_reached(tx.output, roots)
    tensors = (each for each in reached if isinstance(each, TensorVariable) and each.requires_grad)
    return any(id(each.proxy.node.meta.get("example_value")) in made for each in tensors)


def _refuse(reason: str) -> None:
    exc.unimplemented(
        gb_type=f"A checkpoint cannot be traced: {reason}",
        context="",
        explanation="Lowtide would give other results than eager PyTorch does.",
        hints=["Turn the checkpoint off. Lowtide recomputes by itself."],
    )


def _check_leaks(self: Any, original: Any, results: list[Any], tx: Any) -> None:
    """For checkpoints, libraries call `requires_grad_()` on a frozen embedding's output.

    A graph drops that call, so Dynamo lets nothing that descends from it leave. But an output that
    also descends from a trained weight is differentiable either way. The new leaf itself may
    never leave, since it would get no gradient.
    """
    if self.leaf_var_creation_order and _is_ours(self):
        made = (each.as_proxy().node for each in self.leaf_var_creation_order if not each.source)
        leaves = {id(node.meta.get("example_value")) for node in made}
        trained: set[torch.fx.Node] = set()
        for node in self.graph.nodes:
            is_input = node.op in ("placeholder", "get_attr")
            value: Any = node.meta.get("example_value")
            is_tensor = isinstance(value, torch.Tensor)
            is_cut = is_tensor and (not value.requires_grad or id(value) in leaves)
            is_trained = is_input and is_tensor
            if not is_cut and (is_trained or not trained.isdisjoint(node.all_input_nodes)):
                trained.add(node)
        tensors = (each for each in results if isinstance(each, TensorVariable))
        results = [each for each in tensors if each.as_proxy().node not in trained]
    original(self, results, tx)


def _note_break(self: Any, original: Any, *args: Any, **kwargs: Any) -> None:
    error = kwargs.get("exc", args[-1] if args else None)
    if _is_ours(self.output):
        stack: list[traceback.FrameSummary] = getattr(error, "real_stack", None) or []
        own = [frame for frame in stack if not frame.filename.startswith(torch.__path__[0] + "/")]
        file, line = (own[-1].filename, own[-1].lineno) if own else (self.f_code.co_filename, None)
        reason = getattr(error, "gb_type", None) or str(error).strip().partition("\n")[0]
        found = Break(reason, file, line or self.lineno)
        if found not in breaks:
            breaks.append(found)
    original(self, *args, **kwargs)
