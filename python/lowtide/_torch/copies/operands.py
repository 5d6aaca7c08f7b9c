"""Describes the values that enter and leave a call in Dynamo's trace, and adds no guard on them."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._dynamo import variables
from torch._dynamo.variables.tensor import SymNodeVariable
from torch._guards import Source
from torch.multiprocessing.reductions import StorageWeakRef

from lowtide._torch import aside, repeats
from lowtide._torch.copies.twins import SCALARS
from lowtide._torch.copies.watch import LAYER, Mover, Watch, identify, is_within

_TRACED = variables.TensorVariable, SymNodeVariable
_MUTABLE = variables.ListVariable, variables.ConstDictVariable


class UnlikeError(Exception):
    """No copy can stand for the call."""


def require(condition: bool) -> None:
    if not condition:
        raise UnlikeError


class Slot(NamedTuple):
    """A tensor or a size, for which another like it may stand."""

    number: int
    facts: Hashable


class Group(NamedTuple):
    """A tuple, a list, or the keys and values of a dictionary in turn. A tuple has no number."""

    kind: type
    number: int | None
    items: tuple[Hashable, ...]


@dataclass(frozen=True)
class Same:
    """A value for which no other may stand."""

    key: Hashable
    variable: Any = field(compare=False)


class Own(NamedTuple):
    """A number or string of the layer's, which Dynamo has not looked at."""

    source: Source


class Operands:
    """Numbers the values of one call in the order in which it meets them."""

    def __init__(self, watch: Watch, root: Source) -> None:
        self._watch, self._root = watch, root
        self.slots: dict[fx.Node, Any] = {}
        self.groups: dict[Any, int] = {}  # With their versions.
        self.objects: set[Any] = set()  # Those that the frame has made, such as a cache of keys.
        self.named: list[Any] = []  # Those that Python had before the frame.
        self.unread: set[Source] = set()
        self._states: dict[fx.Node, Hashable] = {}
        self._storages: dict[StorageWeakRef, fx.Node] = {}

    def describe(self, variable: Any) -> Hashable:
        if variable.source is not None:
            self.named.append(variable)
        if not variable.is_realized():
            return self._describe_unread(variable)
        kind = type(variable := variable.unwrap())
        if (key := identify(variable)) is not variable:
            return Same(key, variable)
        if kind in _TRACED:
            return self._describe_traced(variable)
        require(not variable.is_tensor())
        if variable.source is not None:
            return Same(variable.source, variable)
        if kind is variables.UserDefinedObjectVariable:
            self.objects.add(variable)
            stored = self._watch.output.side_effects.store_attr_mutations.get(variable, ())
            return Same((variable, *stored), variable)
        require(kind is variables.TupleVariable or kind in _MUTABLE)
        return self._describe_group(variable)

    def is_intact(self) -> bool:
        """Whether nothing that it has described has been changed since."""
        versions = self._watch.versions
        return all(_read_state(node) == state for node, state in self._states.items()) and all(
            versions[group] == version for group, version in self.groups.items()
        )

    def is_alone(self, node: fx.Node) -> bool:
        """Whether it is the first tensor of its storage."""
        return node in self._storages.values()

    def _describe_unread(self, variable: Any) -> Hashable:
        require(variable.source is not None)
        if is_within(variable.source, self._root) and variable.peek_type() in SCALARS:
            self.unread.add(source := Mover(self._root, LAYER)(variable.source))
            return Own(source)
        return Same(variable.source, variable)

    def _describe_traced(self, variable: Any) -> Hashable:
        node, value = variable.as_proxy().node, aside.find_example(variable)
        facts, first = repeats.describe_value(value), node
        if not isinstance(value, torch.SymInt):
            require(repeats.is_plain(value) and value.constant is None)
            first = self._storages.setdefault(StorageWeakRef(value.untyped_storage()), node)
            facts = facts, variable.class_type, value.is_leaf
        self._states.setdefault(node, _read_state(node))
        facts = facts, list(self._states).index(first)
        if variable.source is not None or variable in self._watch.find_stored():
            return Same((node, facts), variable)  # The layer may come to it another way too.
        self.slots.setdefault(node, variable)
        return Slot(list(self.slots).index(node), facts)

    def _describe_group(self, variable: Any) -> Hashable:
        items, number = variable.items, None
        if isinstance(items, dict):
            items = [each for key, value in items.items() for each in (key.vt, value)]
        described = tuple(map(self.describe, items))
        if type(variable) in _MUTABLE:
            self.groups.setdefault(variable, self._watch.versions[variable])
            number = list(self.groups).index(variable)
        return Group(type(variable), number, described)


def read_version(node: fx.Node) -> int:
    value = repeats.find_example(node)
    return value._version if torch.is_tensor(value) else 0


def _read_state(node: fx.Node) -> Hashable:
    return read_version(node), getattr(repeats.find_example(node), "requires_grad", False)
