"""Traces `torch.autograd.grad` into the graph, wherever that gives eager's result.

Dynamo's setting for this holds only for that one function. It would trace `Tensor.backward` too,
as plain sums into `.grad`, for which no hook is called.
"""

import contextlib
import functools
import warnings
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch._dynamo import config, exc
from torch._dynamo.variables import TensorVariable, TorchInGraphFunctionVariable
from torch.utils._pytree import tree_leaves

from lowtide._errors import UnplannableError, UnplannedWarning
from lowtide._torch import autograd, custom_functions

_PARAMETERS = "outputs", "inputs", "grad_outputs", "retain_graph", "create_graph"
_WRONG = "Lowtide would give other results than eager PyTorch does."


def tracing_derivatives() -> contextlib.AbstractContextManager[Any]:
    handlers = TorchInGraphFunctionVariable._get_handlers()
    original = handlers.get(torch.autograd.grad)
    if original is None or not hasattr(config, "trace_autograd_ops"):
        return contextlib.nullcontext()
    return mock.patch.dict(handlers, {torch.autograd.grad: functools.partial(_trace, original)})


def _trace(original: Any, function: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    """If tracing fails, Dynamo does as without its setting. It then leaves a whole function to
    eager where a graph would hide from autograd how one of its outputs depends on another.
    """
    try:
        if obstacle := _find_obstacle(tx, args, kwargs):
            exc.unimplemented(gb_type=obstacle, context="", explanation=_WRONG, hints=[])
        with config.patch(trace_autograd_ops=True):
            return original(function, tx, *args, **kwargs)
    except (exc.Unsupported, exc.TorchRuntimeError, exc.ObservedException) as error:
        reason = getattr(error, "gb_type", None) or "autograd.grad fails on fake tensors"
        details = str(error)
    try:
        with config.patch(trace_autograd_ops=False):
            return original(function, tx, *args, **kwargs)
    except exc.Unsupported as refusal:
        refusal.gb_type, refusal.msg, refusal.args = reason, details, (details,)
        if getattr(refusal, "skip_frame", False):
            message = f"{tx.f_code.co_name} runs in eager, outside the budget: {reason}"
            warnings.warn(message, UnplannedWarning, stacklevel=1)
        raise


def _find_obstacle(tx: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    def list_nodes(name: str) -> list[fx.Node]:
        reached: list[Any] = []
        TensorVariable.visit(reached.append, given.get(name))
        return [each.as_proxy().node for each in reached if each.is_tensor()]

    def has_function(node: fx.Node) -> bool:
        bodies = (tx.output.nn_modules.get(each.target) for each in node.all_input_nodes)
        graphs = (m for body in bodies if isinstance(body, fx.GraphModule) for m in body.modules())
        inner = (each for m in graphs if isinstance(m, fx.GraphModule) for each in m.graph.nodes)
        return any(map(custom_functions.is_traced, (node, *inner)))

    if tx.output.current_tracer.parent is not None:
        return "autograd.grad is inside a checkpoint or another higher-order operator"
    given = dict(zip(_PARAMETERS, args, strict=False)) | kwargs
    flag = given.get("create_graph")
    if flag is None or (flag.is_python_constant() and not flag.as_python_constant()):
        return ""
    varied = set(list_nodes("inputs"))
    functions = filter(has_function, _find_sources(list_nodes("outputs")))
    if any(not varied.isdisjoint(_find_sources(node.all_input_nodes)) for node in functions):
        return "autograd.grad with create_graph=True passes through an autograd.Function"
    return ""


class TracedDerivatives:
    """The calls of `autograd.grad` in a graph of Dynamo's.

    Tracing takes the graph's inputs to be independent and free of hooks, and no guard holds a
    later call to that.
    """

    def __init__(self, module: fx.GraphModule) -> None:
        places = {n: i for i, n in enumerate(module.graph.find_nodes(op="placeholder"))}
        returned = module.graph.output_node().all_input_nodes
        self.returns_variable = False
        # For each call, the inputs that its function is made from, and those that it varies.
        self._calls: list[tuple[list[int], list[int]]] = []
        for call in module.graph.find_nodes(op="call_function", target=torch.autograd.grad):
            given = dict(zip(_PARAMETERS, call.args, strict=False)) | call.kwargs
            varied = tree_leaves(given["inputs"])
            sources = _find_sources(tree_leaves(given["outputs"]))
            self.returns_variable |= any(n in returned and n not in places for n in varied)
            read, varied = ([places[n] for n in each if n in places] for each in (sources, varied))
            self._calls.append((read, varied))

    def __bool__(self) -> bool:
        return bool(self._calls)

    def check(self, args: Sequence[Any]) -> None:
        if self.returns_variable:
            raise UnplannableError("it returns a tensor that it has made and differentiated by")
        for read, varied in self._calls:
            variables = [args[index] for index in varied]
            if any(variable._backward_hooks or variable.retains_grad for variable in variables):
                raise UnplannableError("it differentiates by an input that has a hook")
            if _descends([args[index] for index in read], variables):
                raise UnplannableError("it differentiates by an input that another is made from")


def _find_sources(roots: list[Any]) -> set[fx.Node]:
    found, pending = set(), list(roots)
    while pending:
        node = pending.pop()
        if isinstance(node, fx.Node) and node not in found:
            found.add(node)
            pending += node.all_input_nodes
    return found


def _descends(values: list[Any], variables: list[Tensor]) -> bool:
    """Whether autograd has a path from one of `values` back to one of `variables`."""
    made = [value for value in values if isinstance(value, Tensor) and value.grad_fn is not None]
    if not made or not variables:
        return False
    edges = map(torch.autograd.graph.get_gradient_edge, variables)
    ends = {(edge.node, edge.output_nr) for edge in edges}
    return any(not ends.isdisjoint(node.next_functions) for node in autograd.walk(*made))
