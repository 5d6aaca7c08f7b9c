"""Copies a model and its arguments with fake tensors, on a device that need not be there."""

import copy
import inspect
import types
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from lowtide import _torch
from lowtide._torch import weights

BATCH, LENGTH = 0, 1  # The dimensions of the arguments that can be given other sizes.


class Copied(NamedTuple):
    """What `fake_copy` makes."""

    call: Any
    weights: list[Tensor]  # The plain tensors that the parameters consist of.
    real: dict[int, Tensor]  # By the `id` of a fake, the tensor with values that it stands for.
    fakes: dict[int, Any]  # By the `id` of each original.


def find_modules(call: Any) -> list[nn.Module]:
    """Those among the model and its arguments, and those that a plain function refers to."""
    leaves = _torch.tree_leaves(call)
    for function in filter(inspect.isfunction, list(leaves)):
        names = inspect.getclosurevars(function)
        leaves += [*names.nonlocals.values(), *names.globals.values()]
    owners = (getattr(leaf, "__self__", leaf) for leaf in leaves)
    return list({id(owner): owner for owner in owners if isinstance(owner, nn.Module)}.values())


def find_size(call: Any, dim: int) -> int | None:
    """Dimension `dim` of the first argument that has one."""
    tensors = (leaf for leaf in _torch.tree_leaves(call[1:]) if isinstance(leaf, Tensor))
    inputs = (tensor for tensor in tensors if not isinstance(tensor, nn.Parameter))
    return next((tensor.shape[dim] for tensor in inputs if tensor.dim() > dim), None)


def fake_copy(call: Any, device: torch.device, sizes: dict[int, int]) -> Copied:
    """To be called in a fake mode. `sizes` gives the arguments another batch or length."""
    modules = [module for owner in find_modules(call) for module in owner.modules()]
    functions = [leaf for leaf in _torch.tree_leaves(call) if inspect.isfunction(leaf)]
    referred = [inspect.getclosurevars(function)[:2] for function in functions]
    arguments = set(map(id, _torch.tree_leaves(call[1:])))
    old = {dim: find_size(call, dim) for dim in sizes}
    fakes: dict[int, Any] = {}
    found = Copied(None, [], {}, fakes)

    def make(value: Tensor, is_weight: bool) -> Tensor:
        if id(value) not in fakes:
            resized = id(value) in arguments and not is_weight
            changes = {
                d: n for d, n in sizes.items() if resized and value.shape[d : d + 1] == (old[d],)
            }
            fakes[id(value)] = fake = _make_like(value, device, changes)
            found.weights.extend([fake] if is_weight else [])
            if type(value) is Tensor and not value.is_meta and fake.shape == value.shape:
                found.real[id(fake)] = value
        return fakes[id(value)]  # type: ignore[no-any-return]

    values = _torch.tree_leaves([call, referred, *map(vars, modules)])
    tensors = {id(value): value for value in values if isinstance(value, Tensor)}.values()
    for value in tensors:
        is_weight = isinstance(value, nn.Parameter)
        if weights.is_wrapper(value):
            fakes[id(value)] = weights.rebuild(value, lambda part, w=is_weight: make(part, w))  # type: ignore[misc]
        else:
            for piece in weights.list_pieces(value) if is_weight else [value]:
                make(piece, is_weight)
    for function in functions:
        fakes[id(function)] = _rebind(function, fakes)
    copied = copy.deepcopy(call, fakes)
    for value in tensors:
        # A library may hang what it needs to unpack a weight on the parameter itself.
        if isinstance(value, nn.Parameter) and not weights.is_wrapper(value):
            own = vars(fakes[id(value)])
            own.update(copy.deepcopy({k: v for k, v in vars(value).items() if k not in own}, fakes))
    for owner in find_modules(copied):
        for module in owner.modules():
            if isinstance(module, GraphModule):
                _move_graph(module, device)
    return found._replace(call=copied)


def _make_like(value: Tensor, device: torch.device, changes: dict[int, int]) -> Tensor:
    if changes:
        sizes = [changes.get(dim, size) for dim, size in enumerate(value.shape)]
        order = sorted(range(value.dim()), key=lambda dim: (dim > 0, -value.stride()[dim]))
        fake = torch.empty_permuted(sizes, order, dtype=value.dtype, device=device)
    else:
        fake = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device)
    wrap = nn.Parameter if isinstance(value, nn.Parameter) else Tensor.requires_grad_
    return wrap(fake, value.requires_grad)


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
