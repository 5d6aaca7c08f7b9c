"""Traces a call of `nn.LSTM`, `nn.GRU` or `nn.RNN` to the operators of `_ops/recurrences`.

Layers that run one way, with no dropout between them, are one call. Otherwise each layer and
direction is, and ordinary operators join them.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from lowtide import _torch
from lowtide._errors import UnplannableError
from lowtide._ops import recurrence_costs, recurrences
from lowtide._torch import handlers, recurrent, tracer

_TYPES = torch.float32, torch.float64, torch.float16, torch.bfloat16


def find_obstacle(source: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor]) -> str:
    """Why eager PyTorch must run these layers, if it must."""
    tensors = source, *states, *weights
    if source.device.type not in ("cpu", "cuda") or any(t.device != source.device for t in tensors):
        return "its tensors are not all on the CPU or on one GPU"
    if any(tensor.numel() == 0 for tensor in tensors):
        return "it is empty"
    if torch.is_autocast_enabled(source.device.type):
        return "" if recurrent.uses_cudnn(source) else "autocast mixes the types within its steps"
    is_uniform = source.dtype in _TYPES and all(t.dtype is source.dtype for t in tensors)
    return "" if is_uniform else "its tensors are not of one floating type"


def check_draws(module: fx.GraphModule) -> None:
    """For a graph that must draw what eager draws."""
    for node in module.graph.find_nodes(op="call_function", target=run_layers):
        _, source, _, _, _, layers, dropout, train, *_ = node.args
        on_gpu = isinstance(source, fx.Node) and recurrent.uses_cudnn(source.meta["example_value"])
        if on_gpu and train and dropout and layers != 1:
            raise UnplannableError("only cuDNN can draw eager's dropout between recurrent layers")


def run_layers(mode: str, source: Tensor, hidden: Any, weights: list[Tensor], *rest: Any) -> Any:
    """Takes the arguments of the kernel for `mode`.

    On real tensors the graph is running in eager, and calls that kernel. A CPU's dropout stays
    outside it even then, where a replay can give it the masks of forward.
    """
    has_biases, layers, dropout, train, is_bidirectional, is_batch_first = rest
    drops, directions = bool(train and dropout), 2 if is_bidirectional else 1
    if not recurrent.is_fake(source) and (source.is_cuda or not drops):
        return recurrent.KERNELS[mode](source, hidden, weights, *rest)
    states = list(hidden) if mode == "lstm" else [hidden]
    if torch.is_autocast_enabled(source.device.type):
        source, states, weights = _torch.tree_map(_cast_for_cudnn, (source, states, weights))
    source = source.transpose(0, 1) if is_batch_first else source
    depth, each = 1 if drops or is_bidirectional else layers, len(weights) // (layers * directions)
    finals = []
    for layer in range(0, layers, depth):
        if layer and drops:
            source = torch.dropout(source, dropout, True)
        outputs = []
        for direction in range(directions):
            first = layer * directions + direction
            own = [state[first : first + depth] for state in states]
            trained = weights[first * each : (first + depth) * each]
            output, *last = _run_stack(source, own, trained, mode, has_biases, direction == 1)
            outputs.append(output)
            finals.append(last)
        source = _join(outputs, 2)
    output = source.transpose(0, 1) if is_batch_first else source
    return output, *(_join(parts, 0) for parts in zip(*finals, strict=True))


def _cast_for_cudnn(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype is torch.float64 else tensor.to(torch.get_autocast_dtype("cuda"))


def _join(parts: Sequence[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


def _run_stack(
    source: Tensor,
    states: list[Tensor],
    weights: list[Tensor],
    mode: str,
    has_biases: bool,
    reverse: bool,
) -> Any:
    def as_traced(size: Any) -> int:
        return size if isinstance(size, int) else _torch.traced_value(size) or 1

    steps, samples, inputs = map(as_traced, source.shape)
    (layers, _, outputs), hidden = map(as_traced, states[0].shape), as_traced(states[-1].shape[2])
    sizes = layers, inputs, hidden, outputs
    stack = recurrence_costs.Stack(mode, *sizes, source.dtype, source.is_cuda)
    count = sum(as_traced(weight.numel()) for weight in weights)
    stretch = recurrence_costs.choose_stretch(stack, steps, samples, count)
    is_static = isinstance(source.shape[1], int)
    group = recurrence_costs.choose_group(samples, source.is_cuda) if is_static else 1
    settings = recurrences.Settings(mode, has_biases, reverse, stretch, group)
    if not recurrent.is_fake(source):
        output, *finals = settings.run(settings.orient(source), states, weights)
        return settings.orient(output), *finals
    if torch.is_grad_enabled() and any(t.requires_grad for t in (source, *states, *weights)):
        return _Recurrence.apply(settings, source, *states, *weights)
    output, finals, _ = recurrences.FORWARD(source, states, weights, False, *settings)
    return output, *finals


class _Recurrence(torch.autograd.Function):
    """Takes the settings, the source, the states and the weights."""

    @staticmethod
    def forward(ctx: Any, settings: recurrences.Settings, source: Tensor, *rest: Tensor) -> Any:
        count = 2 if settings.mode == "lstm" else 1
        states, weights = rest[:count], rest[count:]
        output, finals, borders = recurrences.FORWARD(source, states, weights, True, *settings)
        ctx.settings = settings
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(source, *borders, *weights)
        return output, *finals

    @staticmethod
    def backward(ctx: Any, of_output: Tensor | None, *of_finals: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise UnplannableError("it differentiates a recurrent layer twice")
        wanted = ctx.needs_input_grad[1:]
        if all(tangent is None for tangent in (of_output, *of_finals)):
            return None, *(None for _ in wanted)
        (source, *rest), count = ctx.saved_tensors, len(of_finals)
        operands = of_output, of_finals, source, rest[:count], rest[count:]
        gradients = iter(recurrences.BACKWARD(*operands, wanted, *ctx.settings))
        return None, *(next(gradients) if is_wanted else None for is_wanted in wanted)


tracer.frame_contexts.append(
    functools.partial(handlers.tracing_recurrent_layers, run_layers, find_obstacle)
)
