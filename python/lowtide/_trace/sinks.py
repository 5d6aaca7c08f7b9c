"""Finds written-out attention with sinks in Dynamo's graph, and puts a fused call beside it.

    logits = cat([query @ key.mT * scale + mask, sinks], -1)
    result = softmax(logits - logits.max(-1, keepdim=True).values, -1)[..., :-1] @ value

The scale, the mask and the maximum may be missing. Nothing else may read what lies in between.
"""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from lowtide._ops import sinks

_RANK = 4
_LAST = (-1, _RANK - 1)
_SPELLINGS = {"cat": "concat concatenate", "div": "truediv", "to": "type_as float", "max": "amax"}
_NAMES = {other: name for name, others in _SPELLINGS.items() for other in others.split()}


class _NoMatchError(Exception):
    """The code computes something else, or is not known to compute this."""


@dataclass
class _Match:
    """Each operand, after the node that reads it."""

    uses: list[tuple[fx.Node, fx.Node]]
    mask: fx.Node | None
    scale: float


def add_fused_calls(module: fx.GraphModule) -> None:
    """In its checkpoints too. The module computes what it did before."""
    for part in module.modules():
        if not isinstance(part, fx.GraphModule):
            continue
        products = [node for node in part.graph.nodes if _name(node) == "matmul"]
        if sum(_try_rewrite(part.graph, product) for product in products):
            part.recompile()


def _try_rewrite(graph: fx.Graph, product: fx.Node) -> bool:
    try:
        match = _match(product)
    except _NoMatchError:
        return False
    operands = []
    for reader, operand in match.uses:
        with graph.inserting_before(reader):
            both = graph.call_function(sinks.fork, (operand,))
            written, fused = (graph.call_function(operator.getitem, (both, i)) for i in (0, 1))
        reader.replace_input_with(operand, written)
        operands.append(fused)
    with graph.inserting_after(product):
        joined = graph.call_function(sinks.join, (product, operands, match.mask, match.scale))
    joined.meta.update(product.meta)
    product.replace_all_uses_with(joined, lambda user: user is not joined)
    return True


def _match(product: fx.Node) -> _Match:
    weights, value = _list_operands(product)
    part = _skip_identities(weights)
    probabilities, index = _step(part, "getitem").args
    _require(index == (Ellipsis, slice(None, -1)))
    softmax = _step(_skip_identities(probabilities), "softmax")
    _require(_find_argument(softmax, 1, "dim") in _LAST)
    joined = _skip_maximum(softmax.args[0])
    parts = joined.args[0] if _name(joined) == "cat" and joined.args else ()
    _require(isinstance(parts, list | tuple) and len(parts) == 2)
    _require(_find_argument(joined, 1, "dim") in _LAST)
    scores, sink = parts  # type: ignore[misc]
    mask, scale, shape = None, 1.0, _example(scores).shape
    if _name(scores) == "add":
        scores, mask = _list_operands(_step(scores, "add"))
        _require(_example(mask).is_floating_point() and not _example(mask).requires_grad)
    if _name(scores) in ("mul", "div"):
        is_product = _name(scores) == "mul"
        scores, number = _list_operands(_step(scores, _name(scores)))
        _require(type(number) in (int, float) and number > 0)
        scale = float(number) if is_product else 1 / number
    query, transposed = _list_operands(_step(scores, "matmul"))
    dims = _step(transposed, "transpose").args[1:]
    _require(all(type(dim) is int for dim in dims) and {dim % _RANK for dim in dims} == {2, 3})  # type: ignore[operator]
    uses = [(scores, query), (transposed, transposed.args[0]), (product, value), (joined, sink)]
    tensors = [_example(operand) for _, operand in uses]
    _require(all(t.dim() == _RANK and _are_equal(t.shape[:2], shape[:2]) for t in tensors))
    _require(_are_equal(_example(scores).shape, shape) and _are_equal(tensors[3].shape[3:], (1,)))
    _require(
        _example(scores).dtype is _example(product).dtype and _example(sink).is_floating_point()
    )
    _require(mask is None or _example(mask).dim() == _RANK)
    return _Match(uses, mask, scale)


def _skip_identities(node: Any) -> Any:
    """Casts among floats, and dropout that drops nothing."""
    while _name(node) in ("to", "dropout"):
        source = _step(node, _name(node)).args[0]
        before, after = _example(source), _example(node)
        _require(after.is_floating_point() and after.itemsize > 1 and before.device == after.device)
        _require(_name(node) == "to" or _find_argument(node, 1, "p") == 0)
        node = source
    return node


def _skip_maximum(node: Any) -> Any:
    """A softmax is the same with and without its rows' maxima."""
    if _name(node) != "sub":
        return _step(node, "cat")
    logits, maximum = _list_operands(_step(node, "sub"))
    if _name(maximum) == "getitem":
        maximum, position = _step(maximum, "getitem").args
        _require(position == 0)
    _require(_step(maximum, "max").args[0] is logits and _list_readers(logits) == {node, maximum})
    _require(_find_argument(maximum, 1, "dim") in _LAST)
    _require(_find_argument(maximum, 2, "keepdim") is True)
    return logits


def _step(node: Any, name: str) -> fx.Node:
    _require(_name(node) == name and len(_list_readers(node)) == 1 and len(node.args) > 0)
    return node  # type: ignore[no-any-return]


def _list_readers(node: Any) -> set[fx.Node]:
    return {user for user in node.users if user.users or _name(user) != "getitem"}


def _list_operands(node: fx.Node) -> tuple[Any, ...]:
    _require(len(node.args) == 2 and not node.kwargs)
    return node.args


def _find_argument(node: fx.Node, position: int, name: str) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name)


def _name(node: object) -> str:
    """The same for a function of PyTorch's, a method and an operator of Python's."""
    if not isinstance(node, fx.Node) or node.op not in ("call_function", "call_method"):
        return ""
    home = getattr(node.target, "__module__", None) or ""
    if node.op == "call_function" and home not in ("torch", "torch.nn.functional", "_operator"):
        return ""
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    return _NAMES.get(name, name)


def _example(node: object) -> torch.Tensor:
    value = node.meta.get("example_value") if isinstance(node, fx.Node) else None
    _require(isinstance(value, torch.Tensor) and not hasattr(value, "__tensor_flatten__"))
    return value  # type: ignore[return-value]


def _are_equal(sizes: Any, others: Any) -> bool:
    return statically_known_true(sym_eq(tuple(sizes), tuple(others)))


def _require(condition: object) -> None:
    if not condition:
        raise _NoMatchError
