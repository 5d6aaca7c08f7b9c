"""Spares Dynamo the work that serves only later calls, for a function that has none.

Such a trace needs no guards. Nor need Dynamo know how to fetch the weights of a copied layer: a
node holds each, and the backend makes an input of it. The functions that it calls may run again, so
where they have traces of their own, those are as usual.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any
from unittest import mock

from torch import Tensor, fx
from torch._dynamo.guards import CheckFunctionManager
from torch._guards import Source, TracingContext

from lowtide._torch import dynamo
from lowtide._torch.repeats import find_example
from lowtide._torch.stamps import imitate_input

_HELD = "lowtide_weight"

_code = contextvars.ContextVar[CodeType | None]("code", default=None)


@contextlib.contextmanager
def calling_once(function: Callable[..., Any]) -> Iterator[None]:
    """Its backend must call `add_weights`."""
    original = CheckFunctionManager.build_guards

    def build(self: Any, guards: Any, sources: Any, code: Any, *args: Any, **kwargs: Any) -> Any:
        return original(self, [] if code is _code.get() else guards, sources, code, *args, **kwargs)

    token = _code.set(function.__code__)
    try:
        with mock.patch.object(CheckFunctionManager, "build_guards", build):
            yield
    finally:
        _code.reset(token)


def is_traced(output: Any) -> bool:
    return output.root_tx.f_code is _code.get()


def hold(like: fx.Node, source: Source, weight: Tensor) -> fx.Node:
    """A node for `weight`, which differs from the input `like` only in its values."""
    node = like.graph.create_node("call_function", _stand_for, (like,))
    node.meta.update({"example_value": find_example(like), _HELD: (source, weight)})
    return node


def is_input(node: fx.Node) -> bool:
    return node.op == "placeholder" or node.target is _stand_for


def find_source(node: fx.Node) -> Source | None:
    """That of an input, or of a weight that is held."""
    if _HELD in node.meta:
        return node.meta[_HELD][0]  # type: ignore[no-any-return]
    return getattr(node.meta.get("grapharg"), "source", None)


def _stand_for(like: Tensor) -> Tensor:
    raise AssertionError("the backend has not called add_weights")


def add_weights(
    module: fx.GraphModule, inputs: Sequence[Any]
) -> tuple[fx.GraphModule, list[Any], list[Tensor]]:
    """The graph with an input for each weight that it holds, behind the others.

    Then the inputs to trace it with, and the weights that each call must add.
    """
    if not (held := module.graph.find_nodes(op="call_function", target=_stand_for)):
        return module, list(inputs), []
    graph, examples, weights = fx.Graph(), list(inputs), list[Tensor]()
    copies = {n: dynamo.copy_node(n, graph, {}) for n in module.graph.find_nodes(op="placeholder")}
    known = dict(zip(map(id, inputs), copies.values(), strict=True))
    for node in held:
        source, weight = node.meta[_HELD]
        if id(weight) not in known:
            with TracingContext.get().fake_mode:  # type: ignore[union-attr]
                examples.append(imitate_input(find_example(node)))
            added: Any = graph.placeholder(f"weight_{len(weights)}")
            added.meta["example_value"], added._dynamo_source = examples[-1], source
            known[id(weight)] = added
            weights.append(weight)
        copies[node] = known[id(weight)]
    graph.output(graph.graph_copy(module.graph, copies))
    return dynamo.with_graph(module, graph), examples, weights
