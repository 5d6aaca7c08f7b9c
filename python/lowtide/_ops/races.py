"""The library calls whose threads race, so that a second run may give other bits.

Backward may compare a value with a maximum or a threshold that forward picked from it. So the plan
never repeats these calls. PyTorch has no tag for them, and names them only in the manual of
`torch.use_deterministic_algorithms`.
"""

import torch

from lowtide._ir.graph import Node

aten = torch.ops.aten

_ON_GPUS = {
    getattr(aten, name)
    for name in """
        index_add index_reduce scatter_add scatter_reduce cumsum cumprod logcumsumexp
        nll_loss2d_forward
    """.split()  # noqa: SIM905
}


def may_race(node: Node) -> bool:
    """Only floats can tell the order in which they were added. An extreme has no order."""
    if node.argument("reduce") in ("amax", "amin"):
        return False
    is_listed = node.op.overloadpacket in _ON_GPUS or node.argument("reduce") is not None
    adds_in_any_order = node.argument("accumulate") or (node.on_gpu and is_listed)
    return bool(adds_in_any_order) and any(
        result.dtype.is_floating_point or result.dtype.is_complex for result in node.outputs
    )
