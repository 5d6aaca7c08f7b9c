"""Turns `x[mask]` into `x[mask.nonzero()]`, where the mask picks whole rows.

The call that defines a size runs only once, so its result has to be saved. That is then the numbers
of the rows. The rows themselves can be gathered again, or in tiles, and a GPU is waited for once.
"""

from dataclasses import replace

import torch

from lowtide._ir.graph import Graph, Node, Tensor
from lowtide._ir.sizes import depends_on_data, product

aten = torch.ops.aten


def convert(graph: Graph) -> Graph:
    rows: dict[Tensor, Tensor] = {}  # By mask.
    forward = [part for node in graph.forward for part in _convert(node, rows, may_find=True)]
    backward = [part for node in graph.backward for part in _convert(node, rows, may_find=False)]
    return replace(graph, forward=forward, backward=backward)


def _convert(node: Node, rows: dict[Tensor, Tensor], may_find: bool) -> list[Node]:
    if node.op not in (aten.index.Tensor, aten.index_put.default) or node.touches_host:
        return [node]
    source, (mask, *others), result = node.args[0], node.args[1], node.outputs[0]
    if others or mask.dtype is not torch.bool or mask.rank == 0:
        return [node]
    if mask.rank > 1 and not (mask.is_contiguous and source.is_contiguous):
        return [node]
    parts, is_gather = [], node.op is aten.index.Tensor
    if mask not in rows:
        is_of_rows = source.rank > mask.rank and depends_on_data(result.sizes[0])
        if not (may_find and is_gather and is_of_rows):
            return [node]
        found = Tensor.dense(torch.int64, (result.sizes[0], 1))
        flat = mask.reshape((mask.numel,)) if mask.rank > 1 else mask
        parts.append(replace(node, op=aten.nonzero.default, args=(flat,), results=[found]))
        rows[mask] = found.reshape(result.sizes[:1])
    if mask.rank > 1:
        source = source.reshape((product(mask.sizes), *source.sizes[mask.rank :]))
    made = result if is_gather or mask.rank == 1 else Tensor.dense(source.dtype, source.sizes)
    args = source, [rows[mask]], *node.args[2:]
    parts.append(replace(node, args=args, results=[made], defines=None))
    if made is not result:
        args = made.reshape(result.sizes), None
        parts.append(replace(node, op=aten.clone.default, args=args, results=[result]))
    return parts
