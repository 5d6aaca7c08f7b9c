"""Runs a strip of a pool, a pad or an upsampling, or of the backward of one.

Each of those treats the ends of its input in a way of its own. So the strip is cut back to the rows
that exist, and given to the operator itself. An end that is only the strip's spoils no rows but
those of the halo.
"""

import json
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowtide._ops import trials
from lowtide._torch import OpOverload, schema

aten = torch.ops.aten

CALLEE = "lowtide::window_piece"

_FAMILIES = """max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d
    reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
    replication_pad3d upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d
    upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d"""

AXES: dict[OpOverload, int] = {
    getattr(aten, name + direction).default: int(next(filter(str.isdigit, name)))
    for name in _FAMILIES.split()
    for direction in ("", "_backward")
}
"""The operators, with the number of last dimensions that each works along."""


class Side(NamedTuple):
    """Forward's input or its result: the rows in a step and around a strip, and its last sizes."""

    step: int
    before: int
    after: int
    plane: list[int]


def takes_sizes(op: OpOverload) -> bool:
    return any(formal.name == "input_size" for formal in schema(op).arguments)


def describe(op: OpOverload, args: list[Any], axis: int, x: Side, y: Side) -> str:
    """`args` has None for each tensor."""
    return json.dumps([op.name().split("::")[1], args, axis, x, y])


def _run(tensors: list[Tensor], description: str, first: int) -> list[Tensor]:
    name, args, axis, *sides = json.loads(description)
    op, (x, y) = getattr(aten, name).default, (Side(*side) for side in sides)
    plane, dim = x.plane, axis - len(x.plane)
    is_backward = name.endswith("_backward")
    given, made = (y, x) if is_backward else (x, y)
    steps = (tensors[0].shape[dim] - given.before - given.after) // given.step

    # The rows of forward's input that exist, and those of its result that they give.
    low = max(x.step * first - x.before, 0)
    rows = min(x.step * (first + steps) + x.after, plane[axis]) - low
    ranges = {"x": (low, rows)}
    ranges["y"] = low // x.step * y.step, y.plane[axis] - (plane[axis] - rows) // x.step * y.step
    own = max(made.step * first, 0), min(made.step * (first + steps), made.plane[axis])
    if own[0] >= own[1] or ranges["y"][1] <= 0:
        shape = [*tensors[0].shape[: -len(plane)], *made.plane]
        shape[dim] = made.step * steps
        types = [tensors[0].dtype, torch.int64][: len(schema(op).returns)]
        return [tensors[0].new_zeros(shape, dtype=dtype) for dtype in types]

    named = dict(zip((formal.name for formal in schema(op).arguments), args, strict=True))
    for key, tensor in zip(_list_tensor_names(op), tensors, strict=True):
        side, (start, length) = (x, ranges["x"]) if key == "self" else (y, ranges["y"])
        named[key] = tensor.narrow(dim, start - (side.step * first - side.before), length)
    if "output_size" in named:
        named["output_size"][axis] = ranges["y"][1]
    if "input_size" in named:
        named["input_size"] = [*tensors[0].shape[:2], *plane[:axis], rows, *plane[axis + 1 :]]
    if "indices" in named:
        places = _move(named["indices"].clone(), plane, axis, (plane[axis], rows), -low)
        named["grad_output"] = named["grad_output"].masked_fill(places < 0, 0)
        named["indices"] = places.clamp_(min=0)
    results = trials.call(op, list(named.values()))
    if results[1:]:
        _move(results[1], plane, axis, (rows, plane[axis]), low)
    start = ranges["x" if is_backward else "y"][0]
    edges = own[0] - made.step * first, made.step * (first + steps) - own[1]
    return [
        _place(each.narrow(dim, own[0] - start, own[1] - own[0]), dim, edges) for each in results
    ]


def _list_tensor_names(op: OpOverload) -> list[str]:
    return [f.name for f in schema(op).arguments if isinstance(f.type, torch.TensorType)]


def _move(places: Tensor, plane: list[int], axis: int, rows: tuple[int, int], shift: int) -> Tensor:
    """Changes a pool's places to those in a plane with other `rows` along `axis`.

    A place that falls outside it becomes negative.
    """
    inner = math.prod(plane[axis + 1 :])
    outer = places // (rows[0] * inner) if math.prod(plane[:axis]) > 1 else None
    if outer is not None:
        places.sub_(outer, alpha=rows[0] * inner)
    places.add_(shift * inner)
    is_outside = (places < 0).logical_or_(places >= rows[1] * inner)
    if outer is not None:
        places.add_(outer, alpha=rows[1] * inner)
    return places.masked_fill_(is_outside, -1)


def _place(part: Tensor, dim: int, edges: tuple[int, int]) -> Tensor:
    return aten.constant_pad_nd(part, [0, 0] * (-1 - dim) + list(edges))  # type: ignore[no-any-return]


torch.library.define(CALLEE, "(Tensor[] tensors, str description, SymInt first) -> Tensor[]")
torch.library.impl(CALLEE, "default", _run)
