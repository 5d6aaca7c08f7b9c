"""What Lowtide asks of Dynamo, the part of `torch.compile` that cuts Python into graphs."""

import contextlib
import itertools
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule

_numbers = itertools.count()


def ends_at_graph_break(module: GraphModule) -> bool:
    return bool(getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", False))


def copy_node(node: Node, graph: Graph, copies: dict[Node, Any]) -> Node:
    """An input keeps the source by which AOTAutograd names it."""
    made: Any = graph.node_copy(node, copies.__getitem__)
    if hasattr(node, "_dynamo_source"):
        made._dynamo_source = node._dynamo_source
    return made  # type: ignore[no-any-return]


def with_graph(module: GraphModule, graph: Graph) -> GraphModule:
    """One of Dynamo's modules, with another graph."""
    made: Any = _LazyGraphModule(module, graph)
    made.meta = module.meta
    if hasattr(module, "_param_name_to_source"):
        made._param_name_to_source = module._param_name_to_source
    return made  # type: ignore[no-any-return]


def is_last_recompile() -> bool:
    """Whether Dynamo will refuse to compile the current function once more."""
    current = torch._guards.CompileContext.current_compile_id()
    count = current.frame_compile_id if current else None
    return count is not None and count + 1 == torch._dynamo.config.recompile_limit


def allowing_recompiles(count: int) -> contextlib.AbstractContextManager[Any]:
    limit = max(torch._dynamo.config.recompile_limit, count)
    return torch._dynamo.config.patch(recompile_limit=limit)  # type: ignore[no-any-return]


def is_restart(error: Exception) -> bool:
    """Whether it only tells Dynamo to trace the function again."""
    return isinstance(error, torch._dynamo.exc.RestartAnalysis)


def keep_order_of_graphs() -> None:
    """From now on a call gets the oldest graph that accepts it, and so always the same one.

    Dynamo would try the latest first, and a checkpoint's second run might then get another.
    """
    torch._C._dynamo.eval_frame._set_lru_cache(False)


def uncompiled(model: Any) -> Any:
    return model._orig_mod if isinstance(model, torch._dynamo.OptimizedModule) else model


def trace_symbolically(tensor: torch.Tensor, dims: Iterable[int]) -> None:
    """From the first call on. A model that needs one of them to be constant may still have that."""
    torch._dynamo.maybe_mark_dynamic(tensor, list(dims))


def with_own_cache(function: Any) -> Callable[..., Any]:
    """Dynamo counts recompiles and changes of shape by code object, so this copies the code."""
    code = function.__code__.replace(co_name=f"{function.__name__}_{next(_numbers)}")
    return types.FunctionType(code, function.__globals__, closure=function.__closure__)


def without_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch._dynamo.disable(function)  # type: ignore[no-any-return]
