"""PyTorch's functional collectives. Each starts a transfer, and `wait_tensor` ends it."""

from lowtide._errors import UnplannableError
from lowtide._ir.graph import Node, Tensor
from lowtide._torch import OpOverload

_WAIT = "_c10d_functional::wait_tensor"


def is_functional(op: OpOverload) -> bool:
    return bool(op.namespace == "_c10d_functional")


def is_wait(node: Node) -> bool:
    return bool(node.op.name() == _WAIT)


def is_start(node: Node) -> bool:
    return is_functional(node.op) and not is_wait(node)


def check(nodes: list[Node]) -> None:
    """Nothing but a wait may see a result, so that no kernel reads one too early."""
    pending: dict[Tensor, Node] = {}
    for node in nodes:
        if is_wait(node):
            pending.pop(node.args[0], None)
        for tensor in node.inputs:
            if tensor.storage in pending:
                raise UnplannableError(f"it reads {pending[tensor.storage].op} before the wait")
        if is_start(node):
            pending.update(dict.fromkeys(node.outputs, node))
    for node in pending.values():
        raise UnplannableError(f"it leaves the wait for {node.op} to its caller")
