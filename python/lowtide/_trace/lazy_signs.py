"""Views that PyTorch conjugates or negates lazily, by a flag that a `Tensor` does not have."""

from typing import Any

import torch

from lowtide._errors import UnplannableError
from lowtide._graph_file import Origin
from lowtide._ir.graph import Graph, Node, Tensor
from lowtide._torch import OpOverload, tree_leaves, tree_map

aten = torch.ops.aten

_TOGGLES = {
    aten._conj.default: {aten._conj_physical.default},
    aten._neg_view.default: {aten.neg.default},
}


class LazySigns:
    """Such a view stays a plain view of its storage, and each reader gets a copy with the signs."""

    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._due: dict[Tensor, list[OpOverload]] = {}
        self._admitted: set[Tensor] = set()

    def note(self, tensor: Tensor, fake: torch.Tensor) -> None:
        if fake.is_conj() or fake.is_neg():
            flags = {aten._conj_physical.default: fake.is_conj(), aten.neg.default: fake.is_neg()}
            self._due[tensor] = [op for op, is_set in flags.items() if is_set]

    def admit(self, tangent: Tensor, phase: list[Node]) -> Tensor:
        """The storage that was traced for a tangent, which the executor passes with no flags."""
        traced = self.resolve(tangent, phase)  # Each sign is its own inverse.
        if due := self._due.pop(tangent, None):
            self._due[traced] = due
            self._admitted.add(traced)
        return traced

    def check_views(self, op: OpOverload, source: Tensor, views: list[Tensor]) -> None:
        """A flag that a fake tensor has lost would give wrong signs in silence."""
        expected = set(self._due.get(source, ())) ^ _TOGGLES.get(op, set())
        if any(set(self._due.get(view, ())) != expected for view in views):
            raise UnplannableError(f"{op} was traced without its lazy conjugation or negation")

    def check(self) -> None:
        """Only a view of the device's memory may have flags."""
        if any(t.base is None or t.storage.on_host for t in self._due.keys() - self._admitted):
            raise UnplannableError("an input or a result is lazily conjugated or negated")

    def resolve(self, tensor: Tensor, phase: list[Node], origin: Origin | None = None) -> Tensor:
        """The values that `tensor` stands for. What computes them joins `phase`."""
        for op in self._due.get(tensor, ()):
            result = Tensor.dense(tensor.dtype, tensor.sizes, tensor.order)
            phase.append(Node(op, (tensor,), [result], origin or Origin(), on_gpu=self._on_gpu))
            tensor = result
        return tensor

    def resolve_operands(
        self, op: OpOverload, args: tuple[Any, ...], phase: list[Node], origin: Origin
    ) -> tuple[Any, ...]:
        def resolve(value: Any) -> Any:
            if not self.is_lazy(value):
                return value
            if "as_strided" in op.name():
                raise UnplannableError(f"{op} addresses a lazily conjugated or negated tensor")
            return self.resolve(value, phase, origin)

        return tree_map(resolve, args) if self._due else args

    def resolve_outputs(self, returns: list[Any], graph: Graph) -> list[Any]:
        """A copy can stand for a view only if the caller has nothing else on its storage."""
        held = [*graph.inputs.values(), *(v.storage for v in returns if isinstance(v, Tensor))]
        if any(held.count(value.storage) > 1 for value in filter(self.is_lazy, returns)):
            raise UnplannableError("it returns a lazily conjugated view of an input or an output")
        return [self.resolve(v, graph.forward) if self.is_lazy(v) else v for v in returns]

    def has_lazy(self, args: tuple[Any, ...]) -> bool:
        return bool(self._due) and any(map(self.is_lazy, tree_leaves(args)))

    def is_lazy(self, value: object) -> bool:
        return isinstance(value, Tensor) and value in self._due
