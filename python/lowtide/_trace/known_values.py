"""A fake mode that knows the values of the tensors that follow from a batch alone.

A model may size its work by such values, as a vision tower does by the grid of each image. Every
operator on known tensors is noted, and they all run on the host once the model asks for a value.
Nothing that a weight has touched is known.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx

from lowtide import _torch
from lowtide._torch import dynamo, tracing

aten = torch.ops.aten

_MOST_BYTES = 2**29  # Of one known tensor.
_HIGHEST_DRAW = 1 - 2**-24
_CELL = "_lowtide_cell"
# `tolist` would take an operator for each element, and `torch.tensor` calls these past the mode.
_READERS = "tolist", "__index__", "__float__"
_LIFTS = aten.lift_fresh.default, aten.lift_fresh_copy.default
_SELECTIONS = aten.index.Tensor, aten.masked_select.default  # Their first operand sets no size.
_IN_PLACE = {
    "setitem",
    "iadd",
    "isub",
    "imul",
    "itruediv",
    "ifloordiv",
    "imod",
    "iand",
    "ior",
    "ixor",
}


class _Cell:
    """The place for a value. It stays empty if the host cannot compute that."""

    __slots__ = ("value",)

    def __init__(self, value: Tensor | None = None) -> None:
        self.value = value


class KnownValues(tracing.FakeTensorMode):
    """To be entered through `active`."""

    def __init__(self) -> None:
        super().__init__(allow_non_fake_inputs=True)
        self._pending: list[tuple[Any, Any, list[_Cell]]] = []
        self._overwritten: set[_torch.StorageWeakRef] = set()  # With something that is unknown.

    @contextlib.contextmanager
    def active(self) -> Iterator["KnownValues"]:
        readers = {name: self._make_reader(name) for name in _READERS}
        with self, mock.patch.multiple(tracing.FakeTensor, **readers):
            yield self

    def _make_reader(self, name: str) -> Any:
        original = getattr(tracing.FakeTensor, name)

        def reader(fake: Tensor) -> Any:
            if (value := self.read(fake)) is None:
                return original(fake)
            with _torch.without_modes():
                return getattr(value, name)()

        return dynamo.without_dynamo(reader)

    def learn(self, fake: Tensor, value: Tensor) -> None:
        """`value` is copied when it is first needed, and never changed."""
        self._note(Tensor.to, ((_Cell(value), "cpu"), {"copy": True}), fake)

    def knows(self, value: object) -> bool:
        """Anything but a tensor is known."""
        if not isinstance(value, Tensor):
            return True
        return hasattr(value, _CELL) and _identify(value) not in self._overwritten

    def read(self, fake: Tensor) -> Tensor | None:
        if not self.knows(fake):
            return None
        while self._pending:
            function, given, cells = self._pending.pop(0)
            with contextlib.suppress(LookupError, RuntimeError):
                results = _list_tensors(_compute(function, given))
                for cell, result in zip(cells, results, strict=True):
                    cell.value = result
        return getattr(fake, _CELL).value  # type: ignore[no-any-return]

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        try:
            results: Any = super().dispatch(func, types, args, kwargs)
        except tracing.NEEDS_VALUES:
            if (answer := self._answer(func, args, kwargs)) is None:
                raise
            return answer
        if func in _LIFTS and not isinstance(args[0], tracing.FakeTensor):
            self.learn(results, args[0])
        elif func is aten.rand.default and results.is_cpu and not results.dim():
            # As high as can be, so that no layer is skipped by chance.
            self._note(torch.tensor, ((_HIGHEST_DRAW,), {}), results)
        elif _is_repeatable(func) and all(map(self.knows, _torch.tree_leaves((args, kwargs)))):
            self._note(func, _torch.tree_map(_to_host, (args, kwargs)), results)
        elif _torch.schema(func).is_mutable:
            self._overwritten.update(map(_identify, _list_tensors(results)))
        return results

    def follow(self, module: fx.GraphModule, args: Sequence[Any]) -> list[Tensor | None]:
        """Run those nodes of a graph of Dynamo's that read only what is known. Give its outputs."""
        given, found = iter(args), dict[fx.Node, Any]()
        for node in module.graph.nodes:
            name = getattr(node.target, "__name__", str(node.target))
            writes = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
            if node.op == "placeholder":
                found[node] = next(given)
            elif node.op.startswith("call_") and (writes or _list_tensors(_example(node))):
                with contextlib.suppress(Exception):  # Its result is then unknown.
                    found[node] = self._call(node, found)
                if writes and node not in found and node.args and node.args[0] in found:
                    self._overwritten.update(map(_identify, _list_tensors(found[node.args[0]])))
        outputs = [(found.get(n), _example(n)) for n in module.graph.output_node().args[0]]  # type: ignore[arg-type, union-attr]
        return [
            value if _is_like(value, example) and self.knows(value) else None
            for value, example in outputs
        ]

    def _call(self, node: fx.Node, found: dict[fx.Node, Any]) -> Any:
        args, kwargs = fx.map_arg((node.args, node.kwargs), found.__getitem__)
        if not all(map(self.knows, _torch.tree_leaves((args, kwargs)))):
            raise LookupError
        if isinstance(node.target, str):
            return getattr(args[0], node.target)(*args[1:], **kwargs)
        return node.target(*args, **kwargs)

    def _note(self, function: Any, given: Any, results: Any) -> None:
        fakes = _list_tensors(results)
        if fakes and all(fake.untyped_storage().nbytes() <= _MOST_BYTES for fake in fakes):
            cells = [vars(fake).setdefault(_CELL, _Cell()) for fake in fakes]
            self._pending.append((function, given, cells))

    def _answer(self, func: Any, args: Any, kwargs: Any) -> Any:
        """The result of an operator whose size or number depends on values, if those are known."""
        is_blind = func in _SELECTIONS and not self.knows(args[0])
        needed = _list_tensors((args[1:] if is_blind else args, kwargs))
        if any(self.read(fake) is None for fake in needed):
            return None
        device = _list_tensors((args, kwargs))[0].device
        if is_blind:
            with _torch.without_modes():
                blank = torch.zeros((), dtype=args[0].dtype, device="cpu").expand(args[0].shape)
        given = [_Cell(blank), *args[1:]] if is_blind else args

        def make_fake(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            with self:
                fake = torch.empty(value.shape, dtype=value.dtype, device=device)
            if not is_blind:
                self.learn(fake, value)
            return fake

        return _torch.tree_map(
            make_fake, _compute(func, _torch.tree_map(_to_host, (given, kwargs)))
        )


def _is_repeatable(op: _torch.OpOverload) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    return op.namespace == "aten" and not is_random and "empty" not in op.name()


def _to_host(value: Any) -> Any:
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return getattr(value, _CELL) if isinstance(value, Tensor) else value


def _compute(function: Any, given: Any) -> Any:
    def fill(value: Any) -> Any:
        if isinstance(value, _Cell) and value.value is None:
            raise LookupError
        return value.value if isinstance(value, _Cell) else value

    args, kwargs = _torch.tree_map(fill, given)
    with _torch.without_modes(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        return function(*args, **kwargs)


def _list_tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in _torch.tree_leaves(value) if isinstance(leaf, Tensor)]


def _identify(tensor: Tensor) -> _torch.StorageWeakRef:
    return _torch.StorageWeakRef(tensor.untyped_storage())


def _example(node: Any) -> Any:
    return getattr(node, "meta", {}).get("example_value")


def _is_like(value: Any, example: Any) -> bool:
    """Autocast may be set otherwise within the graph, and a gradient must pass through that."""
    are_tensors = isinstance(value, Tensor) and isinstance(example, Tensor)
    return are_tensors and value.dtype == example.dtype and not example.requires_grad
