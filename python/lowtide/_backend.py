"""The entry point of `torch.compile(..., backend="lowtide")`."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch.fx import GraphModule

from lowtide._emit.lowerings import has_lowering
from lowtide._errors import UnplannableError, UnplannedWarning
from lowtide._explain.plan import Plan, record_plan
from lowtide._ops import operators, recorded
from lowtide._options import Options
from lowtide._run.step import Step
from lowtide._run.terms import Caller
from lowtide._toolchain import targets
from lowtide._torch import aot, data_sizes, distributed, dynamo, glue, size_loops, tracer
from lowtide._torch.copies.calls import copying_layers
from lowtide._torch.derivatives import TracedDerivatives
from lowtide._trace import recurrent_layers, sinks
from lowtide._trace.capture import capture
from lowtide._trainers import adapters, input_hooks, output_hooks

_RECOMPILE_LIMIT = (
    "PyTorch has compiled this function as often as torch._dynamo.config.recompile_limit allows, "
    "so any further variant runs in eager, outside the budget. For changing shapes, leave out "
    "dynamic=False; otherwise raise that limit. TORCH_LOGS=recompiles says what changed."
)

tracer.frame_contexts += [adapters.tracing, output_hooks.tracing, glue.leaving_glue]
tracer.frame_contexts.append(functools.partial(size_loops.enclosing_loops, recorded.enclose))
tracer.frame_contexts.append(copying_layers)


@tracer.adjusted
def backend(
    module: GraphModule,
    inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    **others: Any,
) -> Callable[..., Any]:
    """Trace the joint graph. It is planned and compiled when it is first called.

    Dynamo wraps whatever a backend raises in an error of its own. So `ValueError` and `BudgetError`
    are left for the call, from where they reach the user as they are.
    """
    if "mode" in others:  # It is all that some trainers can pass to a backend.
        others["budget"] = others.pop("mode")
    try:
        chosen = Options.parse({**(options or {}), **others})
    except ValueError as error:
        return _refusal(str(error))
    return compile_module(module, inputs, options=chosen)


def compile_function(
    function: Callable[..., Any], options: Options, caller: Caller | None = None
) -> Callable[..., Any]:
    """`torch.compile`, for a caller that knows more of the step than the backend is told."""
    chosen = functools.partial(compile_module, options=options, caller=caller)
    return torch.compile(dynamo.with_own_cache(function), backend=tracer.adjusted(chosen))


def compile_module(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    options: Options,
    caller: Caller | None = None,
) -> Callable[..., Any]:
    input_hooks.drop_copies()
    reasons: set[str] = set()
    is_part = dynamo.ends_at_graph_break(module) or distributed.is_in_ddp()
    grad_mode, derivatives = torch.is_grad_enabled(), TracedDerivatives(module)
    warnings_due = [_RECOMPILE_LIMIT] if dynamo.is_last_recompile() else []

    def note(error: UnplannableError) -> None:
        if str(error) not in reasons:
            reasons.add(str(error))
            record_plan(Plan(budget=options.budget, unplanned_reason=str(error)))

    def prepare(joint: aot.Joint) -> Step:
        captured = capture(joint, has_lowering)
        target = targets.for_device(captured.device, options.target == "emulated-cuda")
        return Step(
            captured,
            options,
            target,
            caller,
            is_part=is_part,
            grad_mode=grad_mode,
            eager=joint.eager,
        )

    sinks.add_fused_calls(module)
    try:
        if options.rng == "eager":
            recurrent_layers.check_draws(module)
        with data_sizes.or_tracing_again():
            planned = aot.trace(module, inputs, prepare, operators.list_decompositions())
    except UnplannableError as error:
        note(error)
        return module.forward
    except RuntimeError as error:
        if not derivatives or dynamo.is_restart(error):
            raise
        # Eager takes a further derivative only if backward comes to it, and tracing always does.
        cause = str(error).partition("\n")[0]
        note(UnplannableError(f"its derivative cannot be traced: {cause}"))
        return module.forward

    def run(*args: Any) -> Any:
        while warnings_due:
            warnings.warn(warnings_due.pop(), UnplannedWarning, stacklevel=2)
        try:
            derivatives.check(args)
            return planned(*args)
        except UnplannableError as error:
            note(error)
        return module.forward(*args)

    return dynamo.without_dynamo(run)


def _refusal(message: str) -> Callable[..., NoReturn]:
    def refuse(*_: object) -> NoReturn:
        raise ValueError(message)

    return refuse
