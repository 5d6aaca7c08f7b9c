"""Traces one call of a model on fake tensors, for a device that need not be there."""

import contextlib
import copy
import inspect
import math
import types
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from lowtide import _torch
from lowtide._errors import UnplannableError
from lowtide._ops import quantized
from lowtide._toolchain import targets
from lowtide._torch import aot, dynamo, tracer, tracing
from lowtide._trace import absent_gpu
from lowtide._trace.capture import Captured, capture


class _Traced(BaseException):
    """Carries the graph and its arguments out of the call, which has nothing to compute."""


def trace(
    target: targets.Target,
    call: tuple[Any, Sequence[Any], dict[str, Any]],
    loss: Callable[[Any], Tensor] | None,
    autocast: torch.dtype | None,
    batch: int | None,
    is_core: Callable[[_torch.OpOverload], bool],
) -> tuple[Captured, list[Any], list[Tensor], dict[int, Tensor]]:
    """Return the graph, its arguments, the fake weights, and by `id` what fakes stand for."""

    def step(
        model: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], loss: Any
    ) -> Any:
        output = model(*args, **kwargs)
        return output if loss is None else loss(output)

    @tracer.adjusted
    def backend(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        try:
            return aot.trace(
                module,
                inputs,
                lambda joint: _stop_with(capture(joint, is_core)),
                quantized.list_decompositions(),
            )
        except UnplannableError as error:
            return _stop_with(error)

    with (
        absent_gpu.following(target.gpu) if target.gpu else contextlib.nullcontext(),
        tracing.FakeTensorMode(allow_non_fake_inputs=True),
    ):
        call, weights, real = _fake_copy((*call, loss), target.device, batch)
        try:
            with (
                torch.enable_grad(),
                torch.autocast(target.device.type, autocast, enabled=autocast is not None),
            ):
                torch.compile(step, backend=backend, fullgraph=True, dynamic=False)(*call)
        except _Traced as traced:
            if isinstance(traced.args[0], UnplannableError):
                raise traced.args[0] from None
            return traced.args[0], traced.args[1], weights, real
        finally:
            tracing.forget_compiled(step)
    raise UnplannableError("it computes nothing with tensors")


def _stop_with(result: object) -> Callable[..., NoReturn]:
    def stop(*args: Any) -> NoReturn:
        raise _Traced(result, *args)

    return dynamo.without_dynamo(stop)


def find_modules(call: Any) -> list[nn.Module]:
    """Those among the model and its arguments, and those that a plain function refers to."""
    leaves = _torch.tree_leaves(call)
    for function in filter(inspect.isfunction, list(leaves)):
        names = inspect.getclosurevars(function)
        leaves += [*names.nonlocals.values(), *names.globals.values()]
    owners = (getattr(leaf, "__self__", leaf) for leaf in leaves)
    return list({id(owner): owner for owner in owners if isinstance(owner, nn.Module)}.values())


def find_batch(call: Any) -> int | None:
    """The first dimension of the first argument that has one."""
    tensors = (leaf for leaf in _torch.tree_leaves(call[1:]) if isinstance(leaf, Tensor))
    return next((t.shape[0] for t in tensors if t.dim() and not isinstance(t, nn.Parameter)), None)


def _fake_copy(
    call: Any, device: torch.device, batch: int | None
) -> tuple[Any, list[Tensor], dict[int, Tensor]]:
    """A copy in which every tensor of a module or an argument is a fake one on `device`."""
    modules = [module for owner in find_modules(call) for module in owner.modules()]
    functions = [leaf for leaf in _torch.tree_leaves(call) if inspect.isfunction(leaf)]
    referred = [inspect.getclosurevars(function)[:2] for function in functions]
    arguments, old_batch = set(map(id, _torch.tree_leaves(call[1:]))), find_batch(call)
    fakes: dict[int, Any] = {}
    real: dict[int, Tensor] = {}
    for value in _torch.tree_leaves([call, referred, *map(vars, modules)]):
        if not isinstance(value, Tensor) or id(value) in fakes:
            continue
        is_weight, sizes, strides = isinstance(value, nn.Parameter), value.shape, value.stride()
        if batch and id(value) in arguments and not is_weight and sizes[:1] == (old_batch,):
            sizes = torch.Size((batch, *sizes[1:]))
            strides = (math.prod(sizes[1:]), *torch.empty_like(value[0], device="meta").stride())
        fake = torch.empty_strided(sizes, strides, dtype=value.dtype, device=device)
        wrap = nn.Parameter if is_weight else Tensor.requires_grad_
        fakes[id(value)] = wrap(fake, value.requires_grad)
        if type(value) is Tensor and not value.is_meta and sizes == value.shape:
            real[id(fakes[id(value)])] = value
    weights: list[Tensor] = [fake for fake in fakes.values() if isinstance(fake, nn.Parameter)]
    for function in functions:
        fakes[id(function)] = _rebind(function, fakes)
    copied = copy.deepcopy(call, fakes)
    for owner in find_modules(copied):
        for module in owner.modules():
            if isinstance(module, GraphModule):
                _move_graph(module, device)
    return copied, weights, real


def _rebind(function: Any, fakes: dict[int, Any]) -> Any:
    """`function`, with copies of the modules and tensors that it refers to."""

    def convert(value: Any) -> Any:
        holds = any(isinstance(leaf, Tensor | nn.Module) for leaf in _torch.tree_leaves(value))
        owner = getattr(value, "__self__", None)
        return copy.deepcopy(value, fakes) if holds or isinstance(owner, nn.Module) else value

    names = inspect.getclosurevars(function)
    cells = tuple(
        types.CellType(convert(cell.cell_contents)) for cell in function.__closure__ or ()
    )
    changed = {name: new for name, old in names.globals.items() if (new := convert(old)) is not old}
    scope = function.__globals__
    if changed:  # Dynamo looks up the globals of a named module in that module.
        scope = {name: value for name, value in scope.items() if name != "__name__"} | changed
    rebound = types.FunctionType(function.__code__, scope, None, function.__defaults__, cells)
    rebound.__kwdefaults__ = function.__kwdefaults__
    return rebound


def _move_graph(module: GraphModule, device: torch.device) -> None:
    """An exported graph names the device that it was traced on."""
    for node in module.graph.nodes:
        node.args, node.kwargs = torch.fx.node.map_aggregate(
            (node.args, node.kwargs), lambda arg: device if isinstance(arg, torch.device) else arg
        )
    module.recompile()
