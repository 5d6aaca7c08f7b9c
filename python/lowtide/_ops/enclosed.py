"""Any Python function of tensors as one library call, so that the graph around it stays planned.

The executor calls operators by name. So each kind of function gets an operator, such as
`lowtide::enclosed_cond`, whose first argument says which function to run.
"""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from lowtide._ir.graph import Node
from lowtide._torch import OpOverload

_PREFIX = "lowtide::enclosed_"
_SCHEMA = "(int key, str effect, SymInt workspace, Tensor[] tensors, SymInt[] sizes) -> Tensor?[]"

_keys = itertools.count()
_functions: weakref.WeakValueDictionary[int, "Enclosed"] = weakref.WeakValueDictionary()


class Enclosed:
    """A function of some tensors and then some sizes. It can be called while this lives."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.op, self.function, self.key = _define(name), function, next(_keys)
        _functions[self.key] = self


def is_enclosed(node: Node) -> bool:
    return bool(node.op.name().startswith(_PREFIX))


@functools.cache
def _define(name: str) -> OpOverload:
    torch.library.define(_PREFIX + name, _SCHEMA)
    torch.library.impl(_PREFIX + name, "default", _run)
    op: OpOverload = getattr(torch.ops.lowtide, f"enclosed_{name}").default
    return op


def _run(key: int, effect: str, workspace: int, tensors: list[Any], sizes: list[int]) -> list[Any]:
    return list(_functions[key].function(*tensors, *sizes))
