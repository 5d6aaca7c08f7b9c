"""Products of runs of rows with a stack of matrices, as the tokens of a mixture meet their experts.

`ends` gives the row at which each run ends. PyTorch's own operator cannot be told that it has only
some of the rows, refuses most sizes, and needs the whole stack on the device. These take the row
at which they `start`, and their remote forms move one matrix at a time.

    grouped_mm      rows [S, K] and stack [G, K, N] give [S, N]
    grouped_outer   left [S, K] and right [S, N] give [G, K, N], the gradient of a stack
"""

import functools
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lowtide._toolchain import executables, extension, targets

if TYPE_CHECKING:
    from lowtide._runtime import Link, Transfer

ALIGNMENT_BYTES = 16
STAGED_MATRICES = 2  # One is on the link while the other is in use.
_MOST_GROUPS = 1023


def _has_one_kernel(*tensors: Tensor) -> bool:
    """Whether the library runs all the groups at once. Elsewhere it is a loop like the one here."""

    def is_aligned(tensor: Tensor) -> bool:
        *outer, between_rows, between_columns = tensor.stride()
        rows, columns = tensor.shape[-2:]
        by_rows = between_columns == 1 and between_rows >= columns > 1
        by_columns = bool(outer) and between_rows == 1 and between_columns >= rows > 1
        steps = (
            *outer,
            between_rows if by_rows else between_columns,
            rows if outer else 0,
            columns,
        )
        starts = (tensor.data_ptr(), *(step * tensor.element_size() for step in steps))
        return (by_rows or by_columns) and not any(each % ALIGNMENT_BYTES for each in starts)

    first = tensors[0]
    return (
        first.is_cuda
        and first.dtype is torch.bfloat16
        and torch.cuda.get_device_capability(first.device)[0] in (9, 10)
        and all(tensor.numel() and is_aligned(tensor) for tensor in tensors)
    )


def _multiply_into(
    result: Tensor, left: Tensor, right: Tensor, varying: str, *, adds: bool = False
) -> None:
    """One group's product. Its tokens, whose number differs from step to step, are `varying`."""
    if result.is_cpu and result.dtype is torch.float32:
        runtime = extension.runtime()
        runtime.multiply(left, right, result, adds, getattr(runtime.Axis, varying))
    elif adds:
        result.addmm_(left, right)
    else:
        torch.mm(left, right, out=result)


def _move_ends(ends: Tensor, start: int | None, count: int) -> Tensor:
    """`start` is None for all the rows."""
    return (ends if start is None else (ends - start).clamp_(0, count)).to(torch.int32)


def _list_runs(ends: Tensor, start: int, count: int) -> list[tuple[int, slice]]:
    """Each group that has some of the `count` rows from `start`, and which of them."""
    runs, first = [], 0
    for group, end in enumerate(ends.tolist()):
        if (last := min(end - start, count)) > first:
            runs.append((group, slice(first, last)))
            first = last
    return runs


@functools.cache
def _find_link(device: torch.device) -> "Link":
    target = targets.for_device(device, emulates=device.type == "cpu")
    return extension.runtime().Link(executables.find_stand_in(target), device)


def _make_staging(stack: Tensor) -> list[Tensor]:
    layout = stack.shape[1:], stack.stride()[1:]
    return [stack.new_empty_strided(*layout) for _ in range(STAGED_MATRICES)]


def _select(stack: Tensor, groups: list[int]) -> Iterator[Tensor]:
    return (stack[group] for group in groups)


def _fetch(stack: Tensor, groups: list[int]) -> Iterator[Tensor]:
    """A copy starts after all the work that is queued, and so after its buffer's last product."""
    link, staging = _find_link(stack.device), _make_staging(stack)
    arriving: deque[tuple[Tensor, Transfer]] = deque()
    for place in range(len(groups) + 1):
        if place < len(groups):
            buffer = staging[place % STAGED_MATRICES]
            arriving.append((buffer, link.start(buffer, stack[groups[place]], False)))
        if place:
            buffer, transfer = arriving.popleft()
            link.wait(transfer)
            yield buffer


def _multiply_runs(
    take: Callable[[Tensor, list[int]], Iterator[Tensor]],
    rows: Tensor,
    stack: Tensor,
    ends: Tensor,
    start: int = 0,
) -> Tensor:
    """Rows after the last run get zeros."""
    result, runs = rows.new_empty(len(rows), stack.shape[2]), _list_runs(ends, start, len(rows))
    for matrix, (_, run) in zip(take(stack, [group for group, _ in runs]), runs, strict=True):
        _multiply_into(result[run], rows[run], matrix, "ROWS")
    result[runs[-1][1].stop if runs else 0 :].zero_()
    return result


def _multiply(rows: Tensor, stack: Tensor, ends: Tensor, start: int | None = None) -> Tensor:
    if len(ends) <= _MOST_GROUPS and _has_one_kernel(rows, stack):
        return torch.ops.aten._grouped_mm(rows, stack, _move_ends(ends, start, len(rows)))  # type: ignore[no-any-return]
    return _multiply_runs(_select, rows, stack, ends, start or 0)


def _outer(left: Tensor, right: Tensor, ends: Tensor, start: int | None = None) -> Tensor:
    if len(ends) <= _MOST_GROUPS and _has_one_kernel(left, right):
        return torch.ops.aten._grouped_mm(left.T, right, _move_ends(ends, start, len(left)))  # type: ignore[no-any-return]
    result = left.new_empty(len(ends), left.shape[1], right.shape[1])
    runs = dict(_list_runs(ends, start or 0, len(left)))
    for group, matrix in enumerate(result):
        run = runs.get(group)
        _multiply_into(matrix, left[run].T, right[run], "DEPTH") if run else matrix.zero_()
    return result


def _add_outer(
    total: Tensor, left: Tensor, right: Tensor, ends: Tensor, start: int, *, out: Tensor
) -> Tensor:
    """It touches only the matrices that these rows meet."""
    if out.data_ptr() != total.data_ptr():
        out.copy_(total)
    if left.is_cuda and torch.cuda.is_current_stream_capturing():  # The host cannot read `ends`.
        return out.add_(_outer(left, right, ends, start))
    for group, run in _list_runs(ends, start, len(left)):
        if out.dtype is left.dtype:
            _multiply_into(out[group], left[run].T, right[run], "DEPTH", adds=True)
        else:
            out[group].add_(left[run].T @ right[run])
    return out


def _send_outer(left: Tensor, right: Tensor, ends: Tensor, *, out: Tensor) -> Tensor:
    link, staging = _find_link(out.device), _make_staging(out)
    leaving: deque[Transfer] = deque()
    runs = dict(_list_runs(ends, 0, len(left)))
    for group, home in enumerate(out):
        if len(leaving) == STAGED_MATRICES:
            link.wait(leaving.popleft())
        buffer, run = staging[group % STAGED_MATRICES], runs.get(group)
        _multiply_into(buffer, left[run].T, right[run], "DEPTH") if run else buffer.zero_()
        leaving.append(link.start(home, buffer, True))
    for transfer in leaving:
        link.wait(transfer)
    return out


def _define(name: str, schema: str, function: Callable[..., Tensor]) -> None:
    torch.library.define(f"lowtide::{name}", schema)
    torch.library.impl(f"lowtide::{name}", "default", function)


_ROWS, _SIDES = "Tensor rows, Tensor stack, Tensor ends", "Tensor left, Tensor right, Tensor ends"
_INTO = "*, Tensor(a!) out) -> Tensor(a!)"
_define("grouped_mm", f"({_ROWS}) -> Tensor", _multiply)
_define("grouped_mm_piece", f"({_ROWS}, SymInt start) -> Tensor", _multiply)
_define(
    "grouped_mm_remote",
    f"({_ROWS}, SymInt start=0) -> Tensor",
    functools.partial(_multiply_runs, _fetch),
)
_define("grouped_outer", f"({_SIDES}) -> Tensor", _outer)
_define("grouped_outer_piece", f"({_SIDES}, SymInt start) -> Tensor", _outer)
_define("grouped_outer_add.out", f"(Tensor total, {_SIDES}, SymInt start, {_INTO}", _add_outer)
_define("grouped_outer_remote.out", f"({_SIDES}, {_INTO}", _send_outer)

PRODUCT = torch.ops.lowtide.grouped_mm.default
OUTER = torch.ops.lowtide.grouped_outer.default
