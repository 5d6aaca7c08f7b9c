"""Traces one call of a model on fake tensors, for a device that need not be there.

The call runs under `torch.compile` as a real one would, graph breaks and all. Each graph is
captured, and answers with fake results, so that the code behind it can go on. Those that follow
from the batch alone have known values, which that code may read.
"""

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
from lowtide._torch import aot, autograd, data_sizes, dynamo, single_call, tracer, tracing
from lowtide._trace import fake_run, known_values, sinks
from lowtide._trace.capture import Captured, capture
from lowtide._trace.fake_copy import find_modules


@dataclass
class Traced:
    """What one call has shown."""

    weights: list[Tensor]
    real: dict[int, Tensor]  # By the `id` of a fake, the tensor with values that it stands for.
    fakes: dict[int, Any]  # By the `id` of each original.
    calls: list[tuple[Captured, list[Any]]] = field(default_factory=list)  # With their arguments.
    modules: list[list[str]] = field(default_factory=list)  # The paths that each call runs within.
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
    reads_floats: bool = False,
) -> Traced:
    """`sizes` gives the arguments another batch or length."""

    def step(model: Any, args: Sequence[Any], kwargs: dict[str, Any], loss: Any) -> Any:
        output = model(*args, **kwargs)
        return output if loss is None else loss(output)

    @tracer.adjusted
    def backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        outputs = [
            getattr(node, "meta", {}).get("example_value", node)
            for node in module.graph.output_node().args[0]  # type: ignore[union-attr]
        ]
        module, inputs, weights = single_call.add_weights(module, inputs)
        sinks.add_fused_calls(module)
        try:
            decompositions = operators.list_decompositions()
            with data_sizes.or_tracing_again():
                unwrap = aot.trace(
                    module, inputs, lambda j: _stop(capture(j, is_core)), decompositions
                )
        except UnplannableError as error:
            raise _Stopped(error) from None

        def run(*given: Any) -> Any:
            args = *given, *weights
            try:
                unwrap(*args)
            except _Stopped as stopped:
                if stopped.args[0].device.type == target.device.type:
                    traced.calls.append(stopped.args)
                    running = map(id, tracing.list_running_modules())
                    traced.modules.append([paths[key] for key in running if key in paths])
            answers = zip(values.follow(module, args), _Answer.apply(outputs, *args), strict=True)
            return tuple(blank if known is None else known for known, blank in answers)

        return dynamo.without_dynamo(run)

    once = dynamo.with_own_cache(step)
    with (
        fake_run.faking(target, (*call, loss), autocast, sizes, reads_floats) as (copied, values),
        tracing.forgetting(backend),
        single_call.calling_once(once),
        torch.enable_grad(),
    ):
        traced = Traced(copied.weights, copied.real, copied.fakes)
        modules = find_modules(copied.call)
        paths = {id(part): path for module in modules for path, part in module.named_modules()}
        try:
            compiled = torch.compile(once, backend=backend, dynamic=False)
            traced.eager_bytes = _count_saved(compiled(*copied.call), traced)
        except _Stopped as stopped:
            raise stopped.args[0] from None
        except tracing.NEEDS_VALUES as error:
            frames = traceback.extract_tb(error.__traceback__)
            ours = torch.__path__[0] + "/", known_values.__file__
            own = [frame for frame in frames if not frame.filename.startswith(ours)][-1]
            raise UnplannableError(
                f"what it does depends on a tensor's values at {own.filename}:{own.lineno}, "
                "which only a real step has"
            ) from None
        # A mask may be built from what an earlier graph has made.
        for arg in (arg for _, args in traced.calls[1:] for arg in args if torch.is_tensor(arg)):
            if not arg.is_floating_point() and (value := values.read(arg)) is not None:
                traced.real.setdefault(id(arg), value)
    if not traced.calls:
        raise UnplannableError("PyTorch could trace nothing that it computes with tensors")
    return traced


def _stop(captured: Captured) -> Callable[..., NoReturn]:
    def stop(args: list[Any]) -> NoReturn:
        raise _Stopped(captured, list(args))

    return stop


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
