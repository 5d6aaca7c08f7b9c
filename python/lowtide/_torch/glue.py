"""Leaves to Python the code that only hands tensors on, once it has been traced for other values.

After `tolist()`, a frame may hold a list with a tensor or a number for each image. No symbol stands
for its length, so each batch would trace that frame again, and the whole model that it goes on to
call. If the frame runs as Python, each function that it calls is traced alone, on plain tensors.
"""

import contextlib
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._dynamo import exc, guards
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.resume_execution import TORCH_DYNAMO_RESUME_IN_PREFIX

from lowtide import _torch
from lowtide._torch import aside, autograd, size_loops, tracer

# These save no floating-point tensor for backward, and compute none, so a plan gains nothing.
_MOVES = """
    getitem setitem getattr cat concat stack split split_with_sizes chunk unbind narrow view reshape
    flatten squeeze unsqueeze permute transpose expand expand_as contiguous clone detach to type
    type_as masked_scatter size numel
""".split()  # noqa: SIM905
_FILE = re.compile(r'File "([^"]+)"')
_MOST_VALUES = 2  # For which a frame is traced that is one whole graph. A part is traced for one.


@dataclass
class _History:
    """Of the traces of one frame."""

    values: dict[str, set[int]] = field(default_factory=dict)  # By the list, or the line.
    sizes: dict[int, set[int]] = field(default_factory=dict)  # Of each trace's inputs.
    computes: bool = False  # Whether its own lines ever did more than move tensors.
    calls_more: bool = False  # Likewise for the functions that it calls.
    is_left: bool = False


def leaving_glue() -> contextlib.AbstractContextManager[Any]:
    end = functools.partialmethod(_end_graph, OutputGraph.compile_subgraph)
    return mock.patch.object(OutputGraph, "compile_subgraph", end)


def _end_graph(output: Any, original: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    # A checkpoint's second run must take the graphs that its first did.
    is_free = not (tx.one_graph or tx.error_on_graph_break or autograd.find_active_unpack_hook())
    if is_free and tracer.is_tracing():
        history = output.frame_state.setdefault("_lowtide_glue", _History())
        reason = kwargs.get("reason") or args[0]
        is_resumed = output.root_tx.f_code.co_name.startswith(TORCH_DYNAMO_RESUME_IN_PREFIX)
        history.is_left |= _is_glue(output, history, reason.graph_break or is_resumed)
        if history.is_left:
            raise exc.SkipFrame("it only hands tensors on, and would be traced for each batch")
    return original(output, tx, *args, **kwargs)


def _is_glue(output: Any, history: _History, is_part: bool) -> bool:
    calls = [node for node in output.graph.nodes if node.op.startswith("call")]
    for node in filter(_computes, calls):
        history.computes |= _is_own(node)
        history.calls_more |= not _is_own(node)
    if history.computes:
        return False
    for name, value in dict(_list_fixed(output)).items():
        history.values.setdefault(name, set()).add(value)
    inputs = (node.meta.get("example_value") for node in output.graph.find_nodes(op="placeholder"))
    sizes = history.sizes[tracer.count_traces()] = {n for x in inputs for n in _read_sizes(x)}
    is_resized = any(other != sizes for other in history.sizes.values())
    if is_part and calls and is_resized and not history.calls_more:
        return True
    return any(len(seen) > (1 if is_part else _MOST_VALUES) for seen in history.values.values())


def _computes(node: fx.Node) -> bool:
    """Arithmetic on integers and masks does not count."""
    if getattr(node.target, "__name__", node.target) in _MOVES:
        return False
    values = [each.meta.get("example_value") for each in (node, *node.all_input_nodes)]
    tensors = filter(torch.is_tensor, _torch.tree_leaves(values))
    return any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors)


def _is_own(node: fx.Node) -> bool:
    """Whether it would run in eager. Dynamo never traces a layer of PyTorch's alone."""
    files = _FILE.findall(node.meta.get("stack_trace") or "")
    return sum(not file.startswith(torch.__path__[0] + "/") for file in files) <= 1


def _list_fixed(output: Any) -> Iterator[tuple[str, int]]:
    """The lengths of the frame's lists of data, and the sizes that its own lines have fixed."""
    scope = aside.find_scope(output)
    for guard in output.guards:
        if guard.create_fn is guards.GuardBuilder.SEQUENCE_LENGTH:
            with contextlib.suppress(Exception):  # A few sources need more than this scope.
                items = eval(guard.name, scope)
                if items and all(isinstance(item, torch.Tensor | int | list) for item in items):
                    yield guard.name, len(items)
    for fixed in output.shape_env.guards:
        line = fixed.sloc.maybe_user_loc or ""
        if size_loops.is_fixing(fixed.expr) and line.endswith(
            f" in {output.root_tx.f_code.co_name}"
        ):
            yield line, int(fixed.expr.rhs)


def _read_sizes(value: Any) -> list[int]:
    sizes = value.shape if isinstance(value, torch.Tensor) else [value]
    return [
        _torch.traced_value(n) if isinstance(n, torch.SymInt) else n
        for n in sizes
        if isinstance(n, int | torch.SymInt)
    ]
