"""Whether an optimizer's step can act on anything but the optimizer, such as a log or a model.

If it can, the step must run exactly once, and a copy of the optimizer proves nothing.
"""

import dis
import enum
import functools
import inspect
import numbers
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, optim

from lowtide._torch import tree_leaves

_VALUES = (type, numbers.Number, str, bytes, frozenset, enum.Enum, torch.dtype, torch.device)
_PURE_PACKAGES = frozenset(
    """
    builtins collections contextlib copy functools itertools math numpy operator torch typing
    warnings
    """.split()  # noqa: SIM905
)


def find_outside_object(optimizer: optim.Optimizer) -> str | None:
    """The name of one that the optimizer holds, or that the code of its step refers to."""
    kind: Any = type(optimizer)
    for name, value in vars(optimizer).items():
        for leaf in () if name == "step" else tree_leaves(value):
            is_own = isinstance(leaf, Tensor | set) or getattr(leaf, "__self__", None) is optimizer
            if not is_own and (not _is_inert(leaf) or _search(kind, leaf)):
                return name
    return _search_class(kind)


@functools.cache
def _search_class(kind: type) -> str | None:
    return _search(kind, *_list_members(kind, "step"))


def _search(kind: type, *roots: Any) -> str | None:
    pending, seen = list(roots), set()
    while pending:
        function = inspect.unwrap(pending.pop())
        if not inspect.isfunction(function) or function in seen or _is_pure(function.__module__):
            continue
        seen.add(function)
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        named = [(name, cell.cell_contents) for name, cell in cells]
        for action, name in _list_names(function.__code__):
            members = list(_list_members(kind, name))
            is_foreign = action == "IMPORT_NAME" and not _is_pure(name)
            is_shared = action == "STORE_GLOBAL" or (action == "STORE_ATTR" and bool(members))
            is_shared |= action == "STORE_DEREF" and name in function.__code__.co_freevars
            if is_foreign or is_shared or name in ("print", "distributed"):
                return name
            named += [(name, member) for member in members]
            if action == "LOAD_GLOBAL" and name in function.__globals__:
                named.append((name, function.__globals__[name]))
        for name, value in named:
            if not _is_inert(value):
                return name
            pending.append(value)
    return None


def _list_names(code: types.CodeType) -> Iterator[tuple[str, str]]:
    """Each with what the code does to it."""
    for instruction in dis.get_instructions(code):
        if instruction.opcode in (*dis.hasname, *dis.hasfree):
            yield instruction.opname, instruction.argval
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _list_names(inner)


def _list_members(kind: type, name: str) -> Iterator[Any]:
    for owner in kind.__mro__:
        if name in vars(owner) and not _is_pure(owner.__module__):
            member = vars(owner)[name]
            yield getattr(member, "__func__", None) or getattr(member, "fget", member)


def _is_inert(value: Any) -> bool:
    """A function is, if all that it refers to is."""
    if isinstance(value, tuple):
        return all(map(_is_inert, value))
    if inspect.ismodule(value):
        return _is_pure(value.__name__) and "distributed" not in value.__name__
    if value is None or isinstance(value, _VALUES) or inspect.isfunction(value):
        return True
    if inspect.isbuiltin(value):
        owner = value.__self__
        return value is not print and (owner is None or _is_inert(owner))
    return type(value).__module__ in ("typing", "types")


def _is_pure(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _PURE_PACKAGES
