"""A Python function that loops over a symbolic size, as one library call.

Each call runs the function's operators as they are recorded for its sizes. Backward is another
call, which runs them again under autograd.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lowtide._errors import UnplannableError
from lowtide._ir.graph import Excess, Node
from lowtide._torch import recording, recurrent
from lowtide._torch.outlining import Outline
from lowtide._torch.recording import Recording, UnrecordableError

_SPARE = 8  # One part in so many is added, for what a kernel allocates within itself.

_outlines: list[Outline] = []  # An operator's first argument is a place here.


def enclose(outline: Outline) -> Callable[..., list[Tensor]]:
    """What a graph calls in place of the function."""
    _outlines.append(outline)
    key = len(_outlines) - 1

    def run_recorded(tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
        # Copies, since the caller may change in place what eager would not have saved.
        operands = [each.clone(memory_format=torch.contiguous_format) for each in tensors]
        if not recurrent.is_fake(tensors[0]):
            return _forward(key, operands, sizes)
        results = FORWARD(key, [each.detach() for each in operands], sizes)
        return [
            _Differentiated.apply(_Origin(key, index, made, operands, sizes), *wanted)
            if (wanted := [operands[place] for place in outline.results[index].reach])
            else made
            for index, made in enumerate(results)
        ]

    return run_recorded


@dataclass
class _Origin:
    """Of one result."""

    key: int
    index: int
    result: Tensor
    operands: list[Tensor]
    sizes: list[int]


class _Differentiated(torch.autograd.Function):
    """Each result has a node of its own, so that one which the loss does not use adds nothing."""

    @staticmethod
    def forward(ctx: Any, origin: _Origin, *_: Tensor) -> Tensor:
        ctx.key, ctx.index, ctx.sizes = origin.key, origin.index, origin.sizes
        ctx.save_for_backward(*origin.operands)
        return origin.result

    @staticmethod
    def backward(ctx: Any, tangent: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise UnplannableError("it differentiates twice through a loop over a symbolic size")
        return None, *BACKWARD(ctx.key, list(ctx.saved_tensors), ctx.sizes, ctx.index, tangent)


def _list_numbers(operands: Sequence[Any], sizes: Sequence[Any]) -> tuple[Any, ...]:
    return *(size for operand in operands for size in operand.shape), *sizes


def _allocate_results(key: int, operands: list[Tensor], sizes: list[int]) -> list[Tensor]:
    outline = _outlines[key]
    shapes = outline.find_shapes(_list_numbers(operands, sizes))
    return [
        torch.empty_permuted(shape, order, dtype=result.dtype, device=result.device)
        for shape, order, result in zip(shapes, outline.orders, outline.results, strict=True)
    ]


def _allocate_gradients(key: int, operands: list[Tensor], _: Any, index: int, __: Any) -> Any:
    wanted = (operands[place] for place in _outlines[key].results[index].reach)
    return [operand.new_empty(operand.shape) for operand in wanted]


def _find_recording(key: int, operands: list[Tensor], sizes: list[int]) -> Recording:
    return _outlines[key].record(_list_numbers(operands, sizes))


def _forward(key: int, operands: list[Tensor], sizes: list[int]) -> list[Tensor]:
    made = _find_recording(key, operands, sizes).replay([each.contiguous() for each in operands])
    pairs = zip(_allocate_results(key, operands, sizes), made, strict=True)
    return [result.copy_(value) for result, value in pairs]


def _backward(
    key: int, operands: list[Tensor], sizes: list[int], index: int, tangent: Tensor
) -> list[Tensor]:
    found, reach = _find_recording(key, operands, sizes), _outlines[key].results[index].reach
    unhooked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with recurrent.with_autograd(), torch.enable_grad(), unhooked:
        own = [each.detach().contiguous() for each in operands]
        wanted = [own[place].requires_grad_() for place in reach]
        gradients = torch.autograd.grad(found.replay(own)[index], wanted, tangent)
    return [gradient.clone(memory_format=torch.contiguous_format) for gradient in gradients]


def _define(name: str, more: str, function: Any, fake: Any) -> Any:
    schema = f"(int key, Tensor[] operands, SymInt[] sizes{more}) -> Tensor[]"
    torch.library.define(f"lowtide::{name}", schema)
    torch.library.impl(f"lowtide::{name}", "default", function)
    torch.library.register_fake(f"lowtide::{name}", fake)
    return getattr(torch.ops.lowtide, name).default


FORWARD = _define("recorded", "", _forward, _allocate_results)
BACKWARD = _define(
    "recorded_backward", ", int index, Tensor tangent", _backward, _allocate_gradients
)


def is_recorded(node: Node) -> bool:
    return node.op in (FORWARD, BACKWARD)


def attach_cost(node: Node, whole: Node) -> Node:
    """`whole` is `node` at its bounds. If the function refuses those, the traced cost is scaled."""
    key, operands, sizes, *rest = whole.args
    index, traced = rest[0] if rest else None, _outlines[key].traced
    numbers = *(size for operand in operands for size in operand.sizes), *sizes
    try:
        workspace, work = _measure(key, numbers, index)
    except UnrecordableError:
        shapes, _ = _outlines[key].split(traced)
        growth = sum(each.numel for each in operands) / max(sum(map(math.prod, shapes)), 1)
        workspace, work = (math.ceil(growth * each) for each in _measure(key, traced, index))
    return replace(node, excess=Excess(workspace), measured_flops=max(work, 1))


@functools.cache
def _measure(key: int, numbers: tuple[int, ...], index: int | None) -> tuple[int, int]:
    """The workspace and the work of forward, or of the backward of one result."""
    outline = _outlines[key]
    outline.record(numbers)
    with recording.on_fakes(), torch.no_grad():
        operands, sizes = outline.make_operands(numbers), outline.split(numbers)[1]
        tangents = _allocate_results(key, operands, sizes)
        with recording.Meter() as meter:
            if index is None:
                results = _forward(key, operands, sizes)
            else:
                results = _backward(key, operands, sizes, index, tangents[index])
    held = meter.peak + meter.peak // _SPARE
    return held - sum(result.nbytes for result in results), meter.work
