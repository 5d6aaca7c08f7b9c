"""Carries a view over to another layout of its storage."""

from lowtide._ir.graph import Tensor


def translate(view: Tensor, moved: Tensor) -> Tensor | None:
    """`moved` has the elements of the storage of `view`. None if no strides give the same view."""
    if view.dtype is not moved.dtype:
        return None
    numbers = (*view.sizes, *view.strides, view.offset, *moved.sizes)
    is_static = all(isinstance(number, int) for number in numbers)
    return _reorder(view, moved) or (_cut(view, moved) if is_static else None)


def _reorder(view: Tensor, moved: Tensor) -> Tensor | None:
    """For a view that only reorders or broadcasts dimensions, which may be symbolic."""
    old = view.storage
    new_strides = dict(zip(zip(old.sizes, old.strides, strict=True), moved.strides, strict=True))
    strides = tuple(
        0 if size == 1 or stride == 0 else new_strides.get((size, stride))
        for size, stride in zip(view.sizes, view.strides, strict=True)
    )
    walked = [stride for stride in strides if stride != 0]
    if None in walked or len(set(walked)) < len(walked) or view.offset != 0:
        return None
    return moved.view(view.sizes, strides)


def _list_runs(old: Tensor, moved: Tensor) -> list[tuple[int, int, int]]:
    """The size, old stride and new stride of each run of dimensions that both layouts keep
    together, from the outermost.
    """
    runs: list[tuple[int, int, int]] = []
    for dim in old.order or ():
        size, stride = old.sizes[dim], moved.strides[dim]
        if runs and stride == runs[0][0] * runs[0][2]:
            runs[0] = (runs[0][0] * size, *runs[0][1:])
        elif size > 1:
            runs.insert(0, (size, old.strides[dim], stride))
    return runs


def _cut(view: Tensor, moved: Tensor) -> Tensor | None:
    """For a view that slices, splits or flattens, so long as no index carries into another run."""
    strides = [0] * view.rank
    unplaced = {d for d in range(view.rank) if view.sizes[d] != 1 and view.strides[d] != 0}
    rest, shift = view.offset, 0
    for size, old_stride, new_stride in _list_runs(view.storage, moved):
        last, rest = divmod(rest, old_stride)
        shift += last * new_stride
        for dim in [d for d in unplaced if view.strides[d] % old_stride == 0]:
            unplaced.remove(dim)
            step = view.strides[dim] // old_stride
            strides[dim] = step * new_stride
            last += step * (view.sizes[dim] - 1)
        if last >= size:
            return None
    is_placed = not unplaced and rest == 0 and view.numel != 0
    return moved.view(view.sizes, tuple(strides), shift) if is_placed else None
