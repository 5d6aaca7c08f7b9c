"""Keeps upsampling one operator while a graph is traced.

PyTorch would turn it into `index` and `index_put`, which take many times as long. Its C++ for the
sizes of the results takes no symbols, so Python stands in for that.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch._C import DispatchKey
from torch._decomp.decompositions import upsample_compute_output_size
from torch._ops import OpOverload
from torch._prims_common import suggest_memory_format

aten = torch.ops.aten

_UPSAMPLING = """upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d
    upsample_trilinear3d upsample_bicubic2d"""


def _with_sizes(op: OpOverload, x: torch.Tensor, sizes: Any, *rest: Any) -> Any:
    """The overload that takes either sizes or scales, in terms of `op`, which takes both."""
    *flags, scales = rest
    sizes = upsample_compute_output_size(x.shape, sizes, scales)
    return op(x, sizes, *flags, *(scales or [None] * len(sizes)))


def _fake_gradient(g: torch.Tensor, _to: Any, sizes: Sequence[Any], *_: Any) -> torch.Tensor:
    return torch.empty(
        sizes, dtype=g.dtype, device=g.device, memory_format=suggest_memory_format(g)
    )


@contextlib.contextmanager
def keeping_upsampling() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name in _UPSAMPLING.split():
            packet, backward = getattr(aten, name), getattr(aten, f"{name}_backward").default
            for op in packet.default, packet.vec, backward:
                stack.callback(op._dispatch_cache.clear)
                stack.enter_context(mock.patch.dict(op.py_kernels))
                op.py_kernels.pop(DispatchKey.Autograd, None)
                op.py_kernels.pop(DispatchKey.CompositeImplicitAutograd, None)
                op._dispatch_cache.clear()
            with_sizes = functools.partial(_with_sizes, packet.default)
            packet.vec.py_kernels[DispatchKey.CompositeImplicitAutograd] = with_sizes
            backward.py_kernels.setdefault(DispatchKey.Meta, _fake_gradient)
        yield
