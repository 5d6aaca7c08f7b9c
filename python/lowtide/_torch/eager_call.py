"""Runs a graph of Dynamo's in eager, with the inputs and outputs that its joint graph has.

The joint graph itself cannot be differentiated again. It no longer shows where gradients were
turned off, or which operators belong to a custom function.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch._aot_autograd.schemas import OutputType
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch.nn import attention
from torch.utils._python_dispatch import TorchDispatchMode

from lowtide._torch import custom_functions
from lowtide._torch.withheld import Withheld


class EagerCall:
    """It is made during the trace, and runs under the settings that held then."""

    def __init__(self, module: fx.GraphModule, metadata: Any, withheld: Withheld) -> None:
        self._module, self._has_gradients = module, torch.is_grad_enabled()
        self._casts = [
            (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
            for device in ("cpu", "cuda")[: 1 + torch.cuda.is_available()]
        ]
        self._attention = attention._cur_sdpa_kernel_backends()
        self._returned = withheld.locate(metadata.mutated_inp_runtime_indices)
        kinds = (info.output_type for info in metadata.output_info)
        saves_base = OutputType.alias_of_intermediate_save_as_output
        self._views = [index for index, kind in enumerate(kinds) if kind is saves_base]
        self.count = len(module.graph.find_nodes(op="placeholder"))
        changed = (i for i, info in enumerate(metadata.input_info) if info.mutates_data)
        self.changed = set(withheld.locate(changed))

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        """No argument changes."""
        own = [a.clone() if i in self.changed else a for i, a in enumerate(args[: self.count])]
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self._has_gradients))
            stack.enter_context(attention.sdpa_kernel(self._attention))
            for cast in self._casts:
                stack.enter_context(torch.autocast(*cast))
            outputs = _Interpreter(self._module).run(*own)
        bases = (outputs[index]._base for index in self._views)
        return [*(own[index] for index in self._returned), *outputs, *bases]


class _Interpreter(fx.Interpreter):
    """Leaves checkpoints out, since a traced one draws other random numbers when it runs again."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False

    def run_node(self, node: fx.Node) -> Any:
        if custom_functions.is_traced(node):
            return custom_functions.call_original(node, self.fetch_args_kwargs_from_env(node)[0])
        if node.target is tag_activation_checkpoint:
            body, *args = self.fetch_args_kwargs_from_env(node)[0]
            return _Interpreter(body).run(*args)
        return super().run_node(node)


@contextlib.contextmanager
def replacing_dropout(dropout: Callable[..., tuple[Tensor, Tensor]]) -> Iterator[None]:
    """For each `native_dropout` that a trace would record, in the same order."""
    with enable_python_dispatcher(), _Dropouts(dropout):
        yield


class _Dropouts(TorchDispatchMode):
    """Calls `dropout` in place of the operator."""

    supports_higher_order_operators = True

    def __init__(self, dropout: Callable[..., tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        self._dropout = dropout

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        function = self._dropout if op is torch.ops.aten.native_dropout.default else op
        return function(*args, **(kwargs or {}))
