"""Looks into autograd's graph, and at what its nodes have saved."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils._pytree import tree_leaves


def walk(*roots: Tensor) -> Iterator[Any]:
    """Each node that a backward from `roots` runs."""
    return _walk([root.grad_fn for root in roots])


def _walk(pending: list[Any]) -> Iterator[Any]:
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += (following for following, _ in node.next_functions)
            yield node


def list_leaves(root: Tensor) -> Iterator[Tensor]:
    """Those that a backward from `root` reaches."""
    return (node.variable for node in walk(root) if hasattr(node, "variable"))


def after_backward(action: Callable[[], None]) -> None:
    """Run `action` when the backward that this thread is in has ended."""
    torch.autograd.Variable._execution_engine.queue_callback(action)


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def has_hooks(leaf: Tensor) -> bool:
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


@contextlib.contextmanager
def leaving_gradients(leaves: Iterable[Tensor]) -> Iterator[None]:
    """Without the hooks that take a finished gradient, as an optimizer in backward does."""
    with contextlib.ExitStack() as stack:
        for hooks in filter(None, (leaf._post_accumulate_grad_hooks for leaf in leaves)):
            stack.enter_context(mock.patch.dict(hooks, clear=True))
        yield


def runs_python(node: Any) -> bool:
    return isinstance(node, BackwardCFunction)


def hides_saved(node: Any) -> bool:
    """Whether the node may have saved tensors that `list_saved` cannot reach."""
    return type(node).__name__ in ("CppFunction", "CopySlices")


def list_saved(node: Any) -> Iterator[tuple[Any, Any]]:
    """What the node has saved, each with the hook that will unpack it or None. No hook runs."""
    kind: Any = type(node)
    for name in _find_saved_names(kind):
        saved = getattr(node, name)
        for each in saved if isinstance(saved, tuple | list) else (saved,):
            if each is not None:
                yield each.data, each.unpack_hook


def list_made_and_saved(values: Iterable[Any]) -> set[torch.UntypedStorage]:
    """The memory that eager operators have filled on the way to `values`, and keep for backward.

    A leaf that an operator has saved may be older than the step, and so is left out.
    """
    roots = [value.grad_fn for value in values if isinstance(value, Tensor)]
    found = set()
    for node in _walk([*roots, torch._C._current_autograd_node()]):
        kind: Any = type(node)
        for name in _find_saved_names(kind):
            with contextlib.suppress(RuntimeError):  # An earlier backward has freed it.
                for saved in filter(None, tree_leaves(getattr(node, name))):
                    if saved.unpack_hook is None and _is_made(saved.data, "_result" in name):
                        found.add(saved.data.untyped_storage())
    return found


def _is_made(value: Any, is_result: bool) -> bool:
    if type(value) is not Tensor or value.layout != torch.strided:
        return False
    return is_result or not (value if value._base is None else value._base).is_leaf


@functools.cache
def _find_saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def find_active_unpack_hook() -> Any:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks[1] if hooks else None


def is_of_checkpoint(hook: Any) -> bool:
    return getattr(hook, "__module__", None) == "torch.utils.checkpoint"


def is_differentiable_view(tensor: Tensor, base: Tensor) -> bool:
    return tensor._base is base and tensor.grad_fn is not None


def has_alias(tensor: Tensor) -> bool:
    """Its storage's Python object is one owner, and the tensor itself another."""
    return bool(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2)
