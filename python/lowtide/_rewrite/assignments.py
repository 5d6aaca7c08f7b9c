"""Makes `x[a:b] = y` cost one pass over `x`.

It is traced as a copy of `y` with the strides of the slice, and then a scatter of that into `x`.
For those strides the library would first clone all of `x`. Nothing sees them, so the copy is dense.
"""

from dataclasses import replace

import torch

from lowtide._ir.graph import Graph, Node, Tensor

aten = torch.ops.aten

_SCATTERS = {aten.slice_scatter.default, aten.select_scatter.default}


def close_gaps(graph: Graph) -> Graph:
    nodes = graph.forward + graph.backward
    copies = (node.outputs[0] for node in nodes if node.op is aten.copy.default)
    gapped = {copy for copy in copies if copy.order is None} - graph.escaping
    for node in nodes if gapped else ():
        for tensor in node.inputs:
            if not (
                node.op in _SCATTERS and tensor.storage is node.args[1] is not node.args[0].storage
            ):
                gapped.discard(tensor.storage)
    dense = {
        copy: replace(Tensor.dense(copy.dtype, copy.sizes, copy.usual_order), on_host=copy.on_host)
        for copy in gapped
    }

    def relay(node: Node) -> Node:
        if node.op is aten.copy.default and node.outputs[0] in dense:
            return replace(node, results=[dense[node.outputs[0]]])
        if node.op in _SCATTERS and node.args[1] in dense:
            return replace(node, args=(node.args[0], dense[node.args[1]], *node.args[2:]))
        return node

    forward, backward = (list(map(relay, each)) for each in (graph.forward, graph.backward))
    return replace(graph, forward=forward, backward=backward)
