"""Lets Lowtide decide how Dynamo traces a call of a few of PyTorch's functions."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import nn
from torch._dynamo import config, exc
from torch._dynamo.utils import proxy_args_kwargs
from torch._dynamo.variables import (
    ConstantVariable,
    TorchInGraphFunctionVariable,
    UserMethodVariable,
)
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._subclasses import FakeTensor
from torch.utils._pytree import tree_map

from lowtide._torch import recurrent

_DENSE_ARGUMENTS = 9


@contextlib.contextmanager
def tracing_recurrent_layers(
    run: Callable[..., Any], find_obstacle: Callable[..., str]
) -> Iterator[None]:
    """The graph calls `run` in place of a recurrent kernel, which tracing would unroll."""
    handlers = {
        kernel: functools.partial(_trace_kernel, mode, run, find_obstacle)
        for mode, kernel in recurrent.KERNELS.items()
    }
    call = functools.partialmethod(_call_method, UserMethodVariable.call_function)
    with (
        config.patch(allow_rnn=True),
        mock.patch.dict(TorchInGraphFunctionVariable._get_handlers(), handlers),
        mock.patch.object(UserMethodVariable, "call_function", call),
    ):
        yield


def _call_method(self: Any, original: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Flattening moves the weights in memory, and changes no value."""
    if self.fn is nn.RNNBase.flatten_parameters:
        return ConstantVariable.create(None)
    return original(self, tx, args, kwargs)


def _trace_kernel(
    mode: str, run: Any, find_obstacle: Any, _: Any, tx: Any, *args: Any, **kwargs: Any
) -> Any:
    if kwargs or len(args) != _DENSE_ARGUMENTS or args[3].python_type() is not bool:
        _leave_to_eager("its sequences are packed")
    tensors, _ = proxy_args_kwargs(args[:3], {})
    source, hidden, weights = (tree_map(_find_example, each) for each in tensors)
    states = hidden if mode == "lstm" else [hidden]
    if not all(_is_plain(tensor) for tensor in (source, *states, *weights)):
        _leave_to_eager("it takes a tensor subclass, or is under a transform of torch.func")
    if obstacle := find_obstacle(source, states, weights):
        _leave_to_eager(obstacle)
    settings = (
        arg.evaluate_expr()
        if arg.is_symnode_like() and not arg.is_python_constant()
        else arg.as_python_constant()
        for arg in args[3:]
    )
    proxy = tx.output.create_proxy("call_function", run, (mode, *tensors, *settings), {})
    return wrap_fx_proxy(tx, proxy)


def _find_example(proxy: Any) -> Any:
    return proxy.node.meta["example_value"]


def _is_plain(tensor: Any) -> bool:
    return type(tensor) is FakeTensor and torch._C._functorch.peek_interpreter_stack() is None


def _leave_to_eager(reason: str) -> NoReturn:
    exc.unimplemented(
        gb_type=f"A recurrent layer runs in eager: {reason}",
        context="",
        explanation="Lowtide cannot run this layer in stretches.",
        hints=[],
    )
