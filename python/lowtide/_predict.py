"""`lowtide.plan`: compiles a step for a named GPU, on fake tensors."""

import contextlib
import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from lowtide import _absent_gpu, _targets, _torch, _torch_tracing
from lowtide._capture import Captured, capture
from lowtide._errors import UnplannableError
from lowtide._options import Options, check_autocast
from lowtide._plan import Plan
from lowtide._step import Step


class _Traced(BaseException):
    """Carries the graph and its arguments out of the call, which has nothing to compute."""


def plan(
    model: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    device: str,
    loss: Callable[[Any], Tensor] | None = None,
    autocast: torch.dtype | None = None,
    budget: str | float = "auto",
) -> Plan:
    """Return the plan that `model(*args, **kwargs)` and its backward would get.

    `device` names the GPU, such as `"a100-40gb"`, which this machine need not have, or is `"cpu"`.
    The tensors may be real, fake or meta, on any device; they are neither read nor changed. `loss`
    maps the model's output to the scalar that is differentiated, and becomes part of the graph.
    """
    options = Options.parse({"budget": budget})
    target = _targets.Target() if device == "cpu" else _targets.for_absent_gpu(device)
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple of arguments, not a {type(args).__name__}")
    check_autocast(autocast)
    try:
        captured, inputs = _trace(target, (model, args, dict(kwargs or {})), loss, autocast)
        return Step(captured, options, target).predict(inputs)
    except UnplannableError as error:
        return Plan(budget=options.budget, unplanned_reason=str(error))


def _trace(
    target: _targets.Target,
    call: tuple[Any, Sequence[Any], dict[str, Any]],
    loss: Callable[[Any], Tensor] | None,
    autocast: torch.dtype | None,
) -> tuple[Captured, list[Any]]:
    def step(model: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        output = model(*args, **kwargs)
        return output if loss is None else loss(output)

    def backend(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        try:
            return _torch.trace(module, inputs, lambda joint: _stop_with(capture(joint)))
        except UnplannableError as error:
            return _stop_with(error)

    with (
        _absent_gpu.following(target.gpu) if target.gpu else contextlib.nullcontext(),
        _torch_tracing.FakeTensorMode(allow_non_fake_inputs=True),
    ):
        call = _fake_copy(call, target.device)
        try:
            with (
                torch.enable_grad(),
                torch.autocast(target.device.type, autocast, enabled=autocast is not None),
            ):
                torch.compile(step, backend=backend, fullgraph=True, dynamic=False)(*call)
        except _Traced as traced:
            if isinstance(traced.args[0], UnplannableError):
                raise traced.args[0] from None
            return traced.args[0], traced.args[1]
        finally:
            _torch_tracing.forget_compiled(step)
    raise UnplannableError("it computes nothing with tensors")


def _stop_with(result: object) -> Callable[..., NoReturn]:
    def stop(*args: Any) -> NoReturn:
        raise _Traced(result, *args)

    return _torch.without_dynamo(stop)


def _fake_copy(call: Any, device: torch.device) -> Any:
    """A copy in which every tensor of a module or an argument is a fake one on `device`."""
    leaves = _torch.tree_leaves(call)
    owners = [getattr(leaf, "__self__", leaf) for leaf in leaves]
    modules = [m for owner in owners if isinstance(owner, nn.Module) for m in owner.modules()]
    fakes: dict[int, Any] = {}
    for value in _torch.tree_leaves([leaves, *map(vars, modules)]):
        if isinstance(value, Tensor) and id(value) not in fakes:
            fake = torch.empty_strided(
                value.shape, value.stride(), dtype=value.dtype, device=device
            )
            wrap = nn.Parameter if isinstance(value, nn.Parameter) else Tensor.requires_grad_
            fakes[id(value)] = wrap(fake, value.requires_grad)
    return copy.deepcopy(call, fakes)
