"""PyTorch's higher-order operators, such as `cond`, which take graphs among their arguments."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch._higher_order_ops.effects import with_effects
from torch._higher_order_ops.scan import scan_op
from torch._ops import HigherOrderOperator
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

# Their own implementations are for debugging, and hold the whole attention matrix.
_NEED_INDUCTOR = ("flex_attention", "flex_attention_backward")
# Tuning a kernel in its first call takes memory that no plan has.
_UNTUNED = {"triton.autotune_pointwise": False, "deterministic": True}


def is_higher_order(op: object) -> bool:
    return isinstance(op, HigherOrderOperator)


def has_effects(node: fx.Node) -> bool:
    return node.target is with_effects


def is_plain_scan(node: fx.Node) -> bool:
    """It takes a graph, a carry, sequences and other operands, and changes none of them."""
    is_scan = node.target is scan_op and len(node.args) == 4 and not any(node.kwargs.values())
    return is_scan and all(user.target is operator.getitem for user in node.users)


def find_fake_mode(node: fx.Node) -> Any:
    return torch._guards.detect_fake_mode(tree_leaves(node.meta["val"]))


def find_name(node: fx.Node) -> str:
    """That of the operator inside, for one that only wraps another."""
    inner = (arg for arg in node.args if isinstance(arg, torch._ops.OperatorBase))
    return str(next(inner, node.target).name()).rpartition("::")[2].replace(".", "_")  # type: ignore[union-attr]


def list_graphs(node: fx.Node) -> Iterator[fx.GraphModule]:
    return (graph for each in node.all_input_nodes if (graph := _find_graph(each)) is not None)


def _find_graph(node: fx.Node) -> fx.GraphModule | None:
    if node.op != "get_attr":
        return None
    value = operator.attrgetter(str(node.target))(node.graph.owning_module)
    return value if isinstance(value, fx.GraphModule) else None


def list_operands(node: fx.Node) -> list[fx.Node]:
    return [each for each in node.all_input_nodes if _find_graph(each) is None]


def forget_unused_results(node: fx.Node) -> None:
    """A kernel need not make them."""
    results, used = node.meta.get("val"), {user.args[-1] for user in node.users}
    if isinstance(results, tuple) and all(u.target is operator.getitem for u in node.users):
        node.meta["val"] = tuple(r if index in used else None for index, r in enumerate(results))


def outline(node: fx.Node, operands: Sequence[fx.Node], is_present: bool) -> Callable[..., Any]:
    """The call as a function of `operands`, which returns a flat list.

    Any other number keeps its traced value. `is_present` says whether the device exists.
    """
    graph, owned = fx.Graph(), {}
    copies: dict[fx.Node, Any] = {}
    for each in operands:
        copies[each] = graph.placeholder(each.name)
        copies[each].meta["val"] = each.meta["val"]
    for each in (each for each in node.all_input_nodes if each not in copies):
        if (inner := _find_graph(each)) is not None:
            owned[str(each.target)], copies[each] = inner, graph.node_copy(each)
        else:
            value = each.meta["val"]
            copies[each] = bool(value) if isinstance(value, torch.SymBool | bool) else float(value)
    call = graph.node_copy(node, copies.__getitem__)
    if has_effects(node):
        with graph.inserting_before(call):
            call.update_arg(0, graph.call_function(torch.empty, (0,)))
    graph.output(list(_list_tensors(graph, call, node.meta.get("val"))))
    module = fx.GraphModule(owned, graph)
    if is_present and find_name(node) in _NEED_INDUCTOR:
        return _compile(module, [each.meta["val"] for each in operands])
    return module.forward


def _list_tensors(graph: fx.Graph, node: fx.Node, value: Any) -> Iterator[fx.Node]:
    node.meta["val"] = value
    if isinstance(value, torch.Tensor):
        yield node
    elif isinstance(value, list | tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if any(map(torch.is_tensor, tree_leaves(item))):
                yield from _list_tensors(
                    graph, graph.call_function(operator.getitem, (node, key)), item
                )


def _compile(module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    """Within the trace, so that PyTorch guards on whatever Inductor assumes of the sizes."""
    from torch._inductor import config  # Inductor takes a second to import.
    from torch._inductor.compile_fx import compile_fx_inner
    from torch._inductor.decomposition import select_decomp_table
    from torch._inductor.virtualized import V

    context, mode = torch._guards.TracingContext.try_get(), torch._guards.detect_fake_mode(inputs)
    assert mode is not None
    with V.set_fake_mode(mode), torch._guards.tracing(context), torch.no_grad():
        with mode:  # The inner graphs may hold only the operators that Inductor decomposes to.
            module = make_fx(module, select_decomp_table())(*inputs)
        module.graph.eliminate_dead_code()  # The host's kernel makes only the first result.
        module.recompile()
        with config.patch(_UNTUNED):
            compiled = compile_fx_inner(module, inputs, is_inference=True)
    return lambda *args: compiled(list(args))
