"""The operators that become generated code. Any other stays a library call."""

from lowtide._emit.lowerings import (
    activations,
    indexing,
    losses,
    max_pooling,
    movement,
    norms,
    pointwise,
    reductions,
    resampling,
)
from lowtide._emit.lowerings.registry import has_lowering, lower

__all__ = [
    "activations",
    "has_lowering",
    "indexing",
    "losses",
    "lower",
    "max_pooling",
    "movement",
    "norms",
    "pointwise",
    "reductions",
    "resampling",
]
