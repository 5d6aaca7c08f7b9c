"""Updates one weight as its optimizer would, in that optimizer's own state."""

import contextlib
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from lowtide._optimizers import apart, usage
from lowtide._torch import distributed, optimizers

Group = dict[str, Any]
State = dict[str, Any]

_TORCH_FOLDER = torch.__path__[0] + "/"
_CPU_SLICE_BYTES, _GPU_SLICE_BYTES = 2**20, 2**25  # A GPU needs more to outlast its launches.
_ELEMENTWISE = (
    optim.Adadelta,
    optim.Adagrad,
    optim.Adamax,
    optim.ASGD,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Rprop,
)


def find_obstacle(optimizer: optim.Optimizer, trials: apart.Trials | None = None) -> str | None:
    """Why the optimizer has to take its step by itself, after backward."""
    if optimizers.has_step_pre_hooks(optimizer):
        return "the optimizer has a hook that runs before its step"
    if optimizers.has_step_post_hooks(optimizer):
        return "the optimizer has a hook that runs after its step"
    for name in ("step", "zero_grad"):
        if not is_original(getattr(optimizer, name), type(optimizer)):
            return f"the optimizer's {name} has been wrapped or replaced"
    if type(optimizer).zero_grad is not optim.Optimizer.zero_grad:
        return "the optimizer has a zero_grad of its own"
    if any(group.get("differentiable") for group in optimizer.param_groups):
        return "the optimizer is differentiable"
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    if len(set(weights)) < len(weights):
        return "the optimizer lists a weight twice"
    others = {id(w) for w in weights if w.requires_grad and not _is_plain(w)}
    if others and not others <= distributed.find_shards():
        return "a weight is sparse or a tensor subclass"
    return (trials or apart.Trials(optimizer)).find_coupling()


def _is_plain(weight: Tensor) -> bool:
    return type(weight) in (Tensor, nn.Parameter) and weight.layout == torch.strided


def is_original(method: Any, kind: type) -> bool:
    """Whether it is the class's own, in no layers but PyTorch's, such as a scheduler's.

    A wrapper copies the attributes of what it wraps, so only its code tells whose it is.
    """
    while True:
        function = getattr(method, "__func__", method)
        if not isinstance(function, types.FunctionType):
            return False
        file = function.__code__.co_filename
        if (method := getattr(function, "__wrapped__", None)) is None:
            names = {f"{owner.__qualname__}.{function.__name__}" for owner in kind.__mro__}
            return function.__code__.co_qualname in names
        if not file.startswith(_TORCH_FOLDER):
            return False


@torch.no_grad()
def apply(optimizer: optim.Optimizer, group: Group, weight: Tensor) -> None:
    """Update `weight` and drop its gradient. A sparse one is left to the optimizer."""
    if weight.grad is None or weight.grad.layout != torch.strided:
        return
    if type(optimizer) in _RULES and _is_plain(weight):
        _RULES[type(optimizer)](optimizer.state, group, weight, weight.grad)
    elif (length := _find_slice_length(optimizer, weight)) < weight.numel():
        _step_in_slices(optimizer, group, weight, weight.grad, optimizer.state[weight], length)
    else:
        optimizers.step_alone(optimizer, weight)
    torch.autograd.graph.increment_version(weight)
    weight.grad = None


def is_elementwise(optimizer: optim.Optimizer) -> bool:
    """Whether it treats even the elements of a weight apart."""
    return type(optimizer) in _RULES or type(optimizer) in _ELEMENTWISE


def apply_to_slice(
    optimizer: optim.Optimizer, group: Group, values: Tensor, gradient: Tensor, state: State
) -> None:
    """Update some elements of a weight, and `state`, which is theirs alone."""
    if type(optimizer) in _RULES:
        _RULES[type(optimizer)]({values: state}, group, values, gradient)
    else:
        length = _find_slice_length(optimizer, values)
        _step_in_slices(optimizer, group, values, gradient, state, length)


def count_temporaries(optimizer: optim.Optimizer, weight: Tensor, on_gpu: bool) -> int:
    """What `apply` takes beside the weight, its gradient and its state, as far as can be told."""
    if type(optimizer) in _RULES or not _is_plain(weight):
        return 0
    with contextlib.suppress(TypeError):
        whole = usage.measure(optimizer, on_gpu, {id(weight)}).temporaries
        length = _find_slice_length(optimizer, weight, on_gpu)
        return whole * length // max(weight.numel(), 1)
    return 0


def _find_slice_length(optimizer: optim.Optimizer, weight: Tensor, on_gpu: bool = False) -> int:
    """An optimizer that treats even the elements of a weight apart can take a few at a time."""
    state = [x for x in optimizer.state.get(weight, {}).values() if torch.is_tensor(x) and x.dim()]
    is_flat = _is_plain(weight) and all(each.is_contiguous() for each in (weight, *state))
    if type(optimizer) not in _ELEMENTWISE or not is_flat:
        return weight.numel()
    size = _GPU_SLICE_BYTES if on_gpu or weight.is_cuda else _CPU_SLICE_BYTES
    return min(size // weight.element_size(), weight.numel())


def _step_in_slices(
    optimizer: optim.Optimizer,
    group: Group,
    weight: Tensor,
    gradient: Tensor,
    state: State,
    length: int,
) -> None:
    """Each slice starts from the same counters, and has a part of the rest of the state."""
    gradient, before = gradient.reshape(-1), dict(state)
    for start in range(0, weight.numel(), length):
        part = slice(start, start + length)
        piece = weight.detach().view(-1)[part]
        piece.grad = gradient[part]
        own = {name: x.view(-1)[part] if x.dim() else x.clone() for name, x in before.items()}
        optimizers.step_on(optimizer, group | {"params": [piece]}, {piece: own})
        for name, value in own.items():
            if not value.dim():
                state[name] = value
            elif name not in before:
                if not start:
                    state[name] = value.new_empty(weight.shape)
                state[name].view(-1)[part] = value


def _find_order(weight: Tensor) -> tuple[int, ...]:
    """Outermost first. On a CPU a fused update copies a tensor whose dimensions are in another."""
    return tuple(range(weight.dim())) if weight.is_contiguous() else weight.dim_order()


def _can_fuse(weight: Tensor, *others: Tensor | None) -> bool:
    """PyTorch's fused updates need no temporary, but walk all their tensors in memory order."""
    return (
        weight.is_contiguous()
        and weight.is_floating_point()
        and (weight.is_cpu or weight.is_cuda)
        and all(other is None or other.stride() == weight.stride() for other in others)
    )


def _sgd(states: dict[Tensor, State], group: Group, weight: Tensor, gradient: Tensor) -> None:
    buffers = [states[weight].get("momentum_buffer")] if group["momentum"] != 0 else []
    # On a CPU, the fused form is right only for full precision.
    is_exact = weight.is_cuda or weight.element_size() >= 4
    is_new, order = bool(buffers) and buffers[0] is None, _find_order(weight)
    laid, gradient = weight.permute(order), gradient.permute(order)
    buffers = [buffer if buffer is None else buffer.permute(order) for buffer in buffers]
    sgd(
        [laid],
        [gradient],
        buffers,
        foreach=False,
        fused=is_exact and _can_fuse(laid, gradient, *buffers),
        **{name: group[name] for name in _SGD_SETTINGS},
    )
    if is_new and buffers[0] is not None:
        states[weight]["momentum_buffer"] = buffers[0].movedim(tuple(range(len(order))), order)


def is_adam(optimizer: optim.Optimizer) -> bool:
    return _RULES.get(type(optimizer)) is step_adam


def _name_moments(group: Group) -> list[str]:
    return ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else [])]


def start_adam(group: Group, weight: Tensor, make_zeros: Callable[[Tensor], Tensor]) -> State:
    """The state of a weight that has taken no step."""
    on_device = group["fused"] or group["capturable"]
    is_double = torch.get_default_dtype() is torch.float64 and not group["fused"]
    step = torch.zeros(
        (),
        dtype=torch.float64 if is_double else torch.float32,
        device=weight.device if on_device else "cpu",
    )
    return {"step": step} | {name: make_zeros(weight) for name in _name_moments(group)}


def step_adam(states: dict[Tensor, State], group: Group, weight: Tensor, gradient: Tensor) -> None:
    state, names = states[weight], _name_moments(group)
    if not state:
        state.update(start_adam(group, weight, torch.zeros_like))
    order, step = _find_order(weight), state["step"]
    weight, gradient = weight.permute(order), gradient.permute(order)
    moments = [state[name].permute(order) for name in names]
    fused = _can_fuse(weight, gradient, *moments)
    if fused and (step.device != weight.device or step.dtype is not torch.float32):
        # The fused form counts on the device. Filling a tensor there does not wait for it.
        step = torch.full((), step.item(), dtype=torch.float32, device=weight.device)
        state["step"] += 1
    adam(
        [weight],
        [gradient],
        moments[:1],
        moments[1:2],
        moments[2:],
        [step],
        foreach=False,
        fused=fused,
        has_complex=weight.is_complex(),
        beta1=float(group["betas"][0]),
        beta2=float(group["betas"][1]),
        **{name: group[name] for name in _ADAM_SETTINGS},
    )


_SGD_SETTINGS = ("lr", "momentum", "dampening", "weight_decay", "nesterov", "maximize")
_ADAM_SETTINGS = (
    "lr",
    "eps",
    "weight_decay",
    "decoupled_weight_decay",
    "amsgrad",
    "maximize",
    "capturable",
)
# These optimizers are applied by their fused kernels, which need no temporaries.
_RULES: dict[type, Callable[[dict[Tensor, State], Group, Tensor, Tensor], None]] = {
    optim.SGD: _sgd,
    optim.Adam: step_adam,
    optim.AdamW: step_adam,
}
