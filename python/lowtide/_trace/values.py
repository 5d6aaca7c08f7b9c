"""Turns the values of PyTorch's graph into the tensors and sizes of a `Graph`."""

from typing import Any

import torch
from torch import fx

from lowtide import _torch
from lowtide._errors import UnplannableError
from lowtide._ir.dtypes import ELEMENT_TYPES
from lowtide._ir.graph import Graph, Number, Tensor
from lowtide._ir.sizes import Symbols
from lowtide._ops import operators
from lowtide._trace.lazy_signs import LazySigns

aten = torch.ops.aten

_PLAIN = (
    type(None),
    bool,
    int,
    float,
    str,
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
)


class Values:
    """Keeps the `Tensor` for each node that has been read."""

    def __init__(self, symbols: Symbols, device: torch.device, num_inputs: int) -> None:
        self.symbols, self.device, self.num_inputs = symbols, device, num_inputs
        self.graph = Graph()
        self.extras: list[Any] = []
        self.values: dict[fx.Node, Any] = {}
        # Where each storage starts within the fake one. An input may itself be a view.
        self.starts: dict[Tensor, Any] = {}
        self.signs = LazySigns(device.type == "cuda")

    def new_tensor(self, fake: torch.Tensor, base: Tensor | None = None) -> Tensor:
        if fake.device not in (self.device, torch.device("cpu")) and not fake.is_meta:
            raise UnplannableError(f"it has tensors on both {self.device} and {fake.device}")
        if fake.layout != torch.strided or fake.is_nested:
            raise UnplannableError("it has a sparse or nested tensor")
        if fake.dtype not in ELEMENT_TYPES:
            raise UnplannableError(f"it has a tensor of {fake.dtype}")
        sizes = tuple(map(self.symbols.convert, fake.shape))
        strides = tuple(self.symbols.convert(step, is_stride=True) for step in fake.stride())
        tensor = Tensor(fake.dtype, sizes, strides, 0, base)
        tensor.on_host = fake.device != self.device
        self.signs.note(tensor, fake)
        start = fake.storage_offset() * fake.element_size()
        if base is None:
            self.starts[tensor] = start
        elif tensor.numel != 0:
            offset = (start - self.starts[base]) // fake.element_size()
            tensor.offset = self.symbols.convert(offset, is_stride=True)
        return tensor

    def add_extra(self, tensor: Tensor, value: object) -> Tensor:
        self.graph.inputs[self.num_inputs + len(self.extras)] = tensor
        self.extras.append(value)
        return tensor

    def argument(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self.argument(item) for item in value]
        if isinstance(value, Tensor):
            return value
        if isinstance(value, fx.Node):
            if isinstance(self.values.get(value), Tensor):
                return self.values[value]
            value = value.meta.get("val")
        if isinstance(value, torch.SymInt):
            return self.symbols.convert(value)
        if isinstance(value, torch.SymFloat):
            self.symbols.check(value)
            return self.add_extra(
                Number(torch.float64, (), (), on_host=True), _torch.expression(value)
            )
        if isinstance(value, torch.device) and value.type == "cuda":
            return torch.device("cuda")  # The executor's own, so that ranks share their programs.
        if not isinstance(value, _PLAIN):
            raise UnplannableError(f"an operator takes a {type(value).__name__}")
        return value

    def arguments(
        self, op: _torch.OpOverload, given: dict[str, Any], result: object = None
    ) -> tuple[Any, ...]:
        values = map(fold_conjugate, operators.arrange(op, given))
        return tuple(
            self.read_complex(value, result) if isinstance(value, complex) else self.argument(value)
            for value in values
        )

    def read_complex(self, value: complex, result: object) -> Tensor:
        """A graph file has no complex constants, so it is an input that promotes no result."""
        is_single = isinstance(result, torch.Tensor) and result.dtype is torch.complex64
        dtype = torch.complex64 if is_single else torch.complex128
        with _torch.without_modes():
            constant = torch.tensor(value, dtype=dtype, device="cpu")
            return self.add_extra(self.new_tensor(constant), constant)

    def read_results(self, node: fx.Node, base: Tensor | None) -> list[Any]:
        if isinstance(fake := node.meta.get("val"), torch.Tensor):
            self.values[node] = self.new_tensor(fake, base)
            return [self.values[node]]
        self.values[node] = _torch.tree_map(
            lambda leaf: self.new_tensor(leaf, base) if isinstance(leaf, torch.Tensor) else None,
            fake,
        )
        return _torch.tree_leaves(self.values[node])


def fold_conjugate(value: Any) -> Any:
    """Backward conjugates a Python number with an operator, whose fake result does not show it."""
    if isinstance(value, fx.Node) and value.target is aten._conj.default:
        number = fold_conjugate(value.args[0])
        return number.conjugate() if isinstance(number, complex) else value
    return value
