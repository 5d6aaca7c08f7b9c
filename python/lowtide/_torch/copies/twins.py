"""Tells whether two modules are built alike, down to their hooks and the objects that they hold."""

import enum
import functools
import types
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor

from lowtide._torch.repeats import describe_value

SCALARS = bool, int, float, str
_CONSTANTS = (*SCALARS, type(None), complex, bytes, range, enum.Enum, torch.dtype, torch.device)
_HEAP_TYPE = 1 << 9  # The flag of a class that Python code has defined.


class Twins:
    """Pairs each object in one module with the one in its place in another.

    Numbers and strings in attributes and dictionaries may differ, as a layer's own number does.
    Dynamo reads each of those by itself, and whoever relies on one asks `agree`.
    """

    def __init__(self) -> None:
        self._pairs: dict[int, tuple[Any, Any]] = {}
        self._taken: set[int] = set()

    def list_own(self) -> list[tuple[Any, Any]]:
        """The pairs, without the objects that the two share."""
        return [(one, other) for one, other in self._pairs.values() if one is not other]

    def agree(self, one: Any, other: Any) -> bool:
        if type(one) is not type(other):
            return False
        if isinstance(one, _CONSTANTS):
            return one is other or repr(one) == repr(other)
        if type(one) in (tuple, torch.Size):
            return len(one) == len(other) and all(map(self.agree, one, other))
        if isinstance(one, types.MethodType):
            return one.__func__ is other.__func__ and self.agree(one.__self__, other.__self__)
        if id(one) in self._pairs:
            return self._pairs[id(one)][1] is other
        if id(other) in self._taken:
            return False
        self._pairs[id(one)] = one, other
        self._taken.add(id(other))
        return one is other or (
            self._hold_alike(one, other) and self.agree(*map(_find_attributes, (one, other)))
        )

    def _hold_alike(self, one: Any, other: Any) -> bool:
        """Apart from their attributes."""
        if isinstance(one, Tensor):
            is_strided = one.layout == other.layout == torch.strided and not one.is_nested
            return is_strided and describe_value(one) == describe_value(other)
        if isinstance(one, dict | types.MappingProxyType):
            mine, theirs = _list_items(one), _list_items(other)
            return len(mine) == len(theirs) and all(map(self._may_stand_for, mine, theirs))
        if isinstance(one, functools.partial):
            return self.agree(*((each.func, each.args, each.keywords) for each in (one, other)))
        if isinstance(one, list | set):
            return self.agree(tuple(one), tuple(other))
        return all(map(_is_of_python, type(one).__mro__[:-1]))

    def _may_stand_for(self, one: tuple[Any, Any], other: tuple[Any, Any]) -> bool:
        if type(one[1]) in SCALARS:
            return self.agree(one[0], other[0]) and type(one[1]) is type(other[1])
        return self.agree(one, other)


def _find_attributes(value: Any) -> Any:
    # The tables of a module's hooks would each get a `__dict__` by being asked for it.
    return None if type(value) is OrderedDict else getattr(value, "__dict__", None)


def _list_items(table: Any) -> list[tuple[Any, Any]]:
    """Without the marks that Dynamo leaves on the tensors that it has met."""
    return [item for item in table.items() if item[0] != "_dynamo_static_input_type"]


@functools.lru_cache(maxsize=1024)
def _is_of_python(kind: type) -> bool:
    """Whether all that it adds to an object is in the object's `__dict__`."""
    hidden = types.MemberDescriptorType, types.WrapperDescriptorType, types.MethodDescriptorType
    return bool(kind.__flags__ & _HEAP_TYPE) and not any(
        type(member) in hidden for member in vars(kind).values()
    )
