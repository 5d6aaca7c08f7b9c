"""Traces one call of a model on fake tensors, for a device that need not be there.

The call runs under `torch.compile` as a real one would, graph breaks and all. Each graph is
captured, and answers with fake results, so that the code behind it can go on.
"""

import contextlib
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor, fx, nn

from lowtide import _torch
from lowtide._errors import UnplannableError
from lowtide._ops import operators
from lowtide._toolchain import targets
from lowtide._torch import aot, autograd, data_sizes, dynamo, tracer, tracing
from lowtide._trace import absent_gpu, deepen, stacks
from lowtide._trace.capture import Captured, capture
from lowtide._trace.fake_copy import fake_copy, find_modules

_HIGHEST_DRAW = 1 - 2**-24


@dataclass
class Traced:
    """What one call has shown."""

    weights: list[Tensor]
    real: dict[int, Tensor]  # By the `id` of a fake, the tensor with values that it stands for.
    fakes: dict[int, Any]  # By the `id` of each original.
    calls: list[tuple[Captured, list[Any]]] = field(default_factory=list)  # With their arguments.
    eager_bytes: int = 0  # What the operators outside the graphs save for backward.


class _Stopped(BaseException):
    """Carries a result out through PyTorch's wrappers, which would catch an error."""


def trace(
    target: targets.Target,
    call: tuple[Any, Sequence[Any], dict[str, Any]],
    loss: Callable[[Any], Tensor] | None,
    autocast: torch.dtype | None,
    sizes: dict[int, int],
    is_core: Callable[[_torch.OpOverload], bool],
    shortens: bool = False,
) -> Traced:
    """`sizes` gives the arguments another batch or length.

    If it `shortens`, only a few of the layers that repeat are traced. A model may raise anything
    when it misses the others.
    """

    def step(model: Any, args: Sequence[Any], kwargs: dict[str, Any], loss: Any) -> Any:
        output = model(*args, **kwargs)
        return output if loss is None else loss(output)

    @tracer.adjusted
    def backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        outputs = _describe_outputs(module)
        try:
            decompositions = operators.list_decompositions()
            with data_sizes.or_tracing_again():
                unwrap = aot.trace(
                    module, inputs, lambda j: _stop(capture(j, is_core)), decompositions
                )
        except UnplannableError as error:
            raise _Stopped(error) from None

        def run(*args: Any) -> Any:
            try:
                unwrap(*args)
            except _Stopped as stopped:
                if stopped.args[0].device.type == target.device.type:
                    traced.calls.append(stopped.args)
            return _Answer.apply(outputs, *args)

        return dynamo.without_dynamo(run)

    with (
        absent_gpu.following(target.gpu) if target.gpu else contextlib.nullcontext(),
        tracing.FakeTensorMode(allow_non_fake_inputs=True),
        tracing.forgetting(backend),
        torch.enable_grad(),
        torch.autocast(target.device.type, autocast, enabled=autocast is not None),
    ):
        copied = fake_copy((*call, loss), target.device, sizes)
        traced = Traced(copied.weights, copied.real, copied.fakes)
        modules = find_modules(copied.call) if shortens else []
        shortened = [stack for module in modules for stack in stacks.shorten(module)]
        try:
            compiled = torch.compile(dynamo.with_own_cache(step), backend=backend, dynamic=False)
            traced.eager_bytes = _count_saved(compiled(*copied.call), traced)
        except _Stopped as stopped:
            raise stopped.args[0] from None
        except tracing.NEEDS_VALUES as error:
            frames = traceback.extract_tb(error.__traceback__)
            own = [f for f in frames if not f.filename.startswith(torch.__path__[0] + "/")][-1]
            raise UnplannableError(
                f"what it does depends on a tensor's values at {own.filename}:{own.lineno}, "
                "which only a real step has"
            ) from None
    if not traced.calls:
        raise UnplannableError("PyTorch could trace nothing that it computes with tensors")
    for stack in shortened:
        users = [i for i, each in enumerate(traced.calls) if deepen.find_rounds(*each, stack)]
        if len(users) > 1 or (not users and len(traced.calls) > 1):
            raise deepen.IrregularError
        for index in users:
            traced.calls[index] = deepen.deepen(*traced.calls[index], stack)
    return traced


def _stop(captured: Captured) -> Callable[..., NoReturn]:
    def stop(args: list[Any]) -> NoReturn:
        raise _Stopped(captured, list(args))

    return stop


def _describe_outputs(module: fx.GraphModule) -> list[Any]:
    """An example of each output, or its value where the host alone can work that out."""
    nodes = module.graph.output_node().args[0]
    examples = [getattr(node, "meta", {}).get("example_value", node) for node in nodes]  # type: ignore[union-attr]
    for index, example in enumerate(examples):
        if isinstance(example, Tensor) and example.is_cpu and example.dim() == 0:
            with contextlib.suppress(LookupError), _torch.without_modes():
                examples[index] = [_evaluate(nodes[index]).item(), example.dtype]  # type: ignore[index, arg-type]
    return examples


def _evaluate(node: fx.Node) -> Any:
    """A number drawn at random is as high as can be, so that no layer is skipped by chance."""
    if node.op not in ("call_function", "call_method") or node.meta["example_value"].dim():
        raise LookupError
    args, kwargs = fx.map_arg((node.args, node.kwargs), _evaluate)
    if node.target is torch.rand:
        return torch.tensor(_HIGHEST_DRAW, device="cpu")
    function = getattr(Tensor, node.target) if isinstance(node.target, str) else node.target
    return function(*args, **kwargs)


class _Answer(torch.autograd.Function):
    """Stands for a graph in autograd's own, and saves nothing."""

    @staticmethod
    def forward(ctx: Any, examples: list[Any], *args: Any) -> tuple[Any, ...]:
        results = tuple(map(_imitate, examples))
        pairs = zip(results, examples, strict=True)
        constant = (
            r for r, e in pairs if torch.is_tensor(r) and not getattr(e, "requires_grad", 0)
        )
        ctx.mark_non_differentiable(*constant)
        return results


def _imitate(example: Any) -> Any:
    if isinstance(example, list):
        return torch.tensor(example[0], dtype=example[1], device="cpu")
    if not isinstance(example, Tensor):
        return example
    # A size that depends on data is taken at its bound.
    sizes, strides = (
        [n if isinstance(n, int) else _torch.declared_bound(n) or 0 for n in numbers]
        for numbers in (example.shape, example.stride())
    )
    return torch.empty_strided(sizes, strides, dtype=example.dtype, device=example.device)


def _count_saved(outputs: Any, traced: Traced) -> int:
    """The bytes that eager operators hold, less those that are inputs of the graphs anyway."""
    known = [*traced.weights, *(arg for _, args in traced.calls for arg in args)]
    counted = {_torch.StorageWeakRef(t.untyped_storage()) for t in filter(torch.is_tensor, known)}
    total = 0
    for root in filter(torch.is_tensor, _torch.tree_leaves(outputs)):
        for saved, hook in (
            each for node in autograd.walk(root) for each in autograd.list_saved(node)
        ):
            if hook is not None:
                place = (
                    f" at {tracer.breaks[-1].file}:{tracer.breaks[-1].line}"
                    if tracer.breaks
                    else ""
                )
                raise UnplannableError(f"a graph break{place} leaves a checkpoint to eager PyTorch")
            if isinstance(saved, Tensor) and not isinstance(saved, nn.Parameter):
                storage = _torch.StorageWeakRef(saved.untyped_storage())
                total += 0 if storage in counted else saved.untyped_storage().nbytes()
                counted.add(storage)
    return total
