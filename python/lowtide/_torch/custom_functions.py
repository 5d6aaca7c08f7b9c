"""Remembers which `autograd.Function` a node of Dynamo's stands for.

Dynamo traces such a function's backward with gradients turned off. Its second derivative is then
silently wrong, and only the class itself gives the right one.
"""

import contextlib
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

from torch import fx
from torch._dynamo.variables import AutogradFunctionVariable, TupleVariable
from torch._functorch.autograd_function import autograd_function_apply

from lowtide._errors import UnplannableError

_KEY = "lowtide_function"


@dataclass(frozen=True)
class _Original:
    """A call of the class, in terms of the node's arguments and results."""

    function: Any
    constants: dict[int, Any]  # By position in the call.
    tensors: dict[int, int]  # For each other position, that among the node's arguments.
    results: dict[int, int]  # For each of the node's results, its position among the call's.


def is_traced(node: fx.Node) -> bool:
    return node.target is autograd_function_apply


def call_original(node: fx.Node, args: Sequence[Any]) -> dict[int, Any]:
    """The node's results, from the values of its arguments."""
    original: _Original | None = node.meta.get(_KEY)
    if original is None or any(user.args[1] not in original.results for user in node.users):
        raise UnplannableError("an autograd.Function in it takes or stores other objects")
    given = original.constants | {place: args[i] for place, i in original.tensors.items()}
    made = original.function.apply(*(given[place] for place in sorted(given)))
    made = made if isinstance(made, tuple) else (made,)
    return {index: made[place] for index, place in original.results.items()}


def noting_originals() -> contextlib.AbstractContextManager[Any]:
    apply = functools.partialmethod(_apply, AutogradFunctionVariable.call_apply)
    return mock.patch.object(AutogradFunctionVariable, "call_apply", apply)


def _apply(self: Any, original: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    tracer, count = tx.output.current_tracer, len(tx.output.graph.nodes)
    proxies = {place: arg.as_proxy() for place, arg in enumerate(args) if arg.is_tensor()}
    result = original(self, tx, args, kwargs)
    new = itertools.islice(reversed(tracer.graph.nodes), len(tracer.graph.nodes) - count)
    if kwargs or (call := next(filter(is_traced, new), None)) is None:
        return result
    made = result.items if isinstance(result, TupleVariable) else [result]
    picks = {place: each.as_proxy().node for place, each in enumerate(made) if each.is_tensor()}
    others = {place: arg for place, arg in enumerate(args) if place not in proxies}
    nodes = {place: tracer.lifted_freevars.get(each, each).node for place, each in proxies.items()}
    if all(node in call.args for node in nodes.values()) and all(
        arg.is_python_constant() for arg in others.values()
    ):
        call.meta[_KEY] = _Original(
            self.fn_cls,
            {place: arg.as_python_constant() for place, arg in others.items()},
            {place: call.args.index(node) for place, node in nodes.items()},
            {pick.args[1]: place for place, pick in picks.items() if pick in call.users},
        )
    return result
