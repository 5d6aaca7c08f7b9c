"""Takes over from AOTAutograd once it has traced the joint graph."""

import contextlib
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch._functorch import aot_autograd as aot
from torch._functorch import config as functorch_config
from torch._functorch._aot_autograd import graph_compile, runtime_wrappers
from torch._functorch._aot_autograd.schemas import OutputType
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2
from torch._higher_order_ops.effects import with_effects
from torch._inductor import config as inductor_config
from torch._ops import OpOverload
from torch.fx import Graph, GraphModule, Node
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily
from torch.utils._pytree import tree_leaves

from lowtide._errors import UnplannableError
from lowtide._torch.eager_call import EagerCall
from lowtide._torch.stamps import Stamps, UnforeseenError
from lowtide._torch.subclasses import Boxed, Subclasses
from lowtide._torch.upsampling import keeping_upsampling
from lowtide._torch.withheld import Withheld

AUTO_FUNCTIONALIZED = auto_functionalized_v2


@dataclass
class Joint:
    """Forward and backward as one functional graph, traced on fake tensors.

    It takes the inputs and then a tangent for each of `differentiable`. It returns `num_outputs`
    outputs and then, if there are tangents, a gradient or None for each input.
    """

    module: GraphModule
    num_inputs: int
    num_outputs: int
    differentiable: list[int]
    updated: list[int]  # Inputs that AOTAutograd overwrites with outputs after the call.
    eager: EagerCall | None = None  # Its forward, unless it takes other inputs than Dynamo's graph.

    def find_forward(self) -> set[Node]:
        """Forward is what was traced as such, and whatever that needs."""
        graph = self.module.graph
        outputs = tree_leaves(graph.output_node().args[0])[: self.num_outputs]
        forward = {output for output in outputs if isinstance(output, Node)}
        for node in reversed(graph.nodes):
            tag = node.meta.get("partitioner_tag", "")
            if node in forward or tag.endswith("forward") or not self.differentiable:
                forward.update((node, *node.all_input_nodes))
        return forward


def trace(
    module: GraphModule,
    inputs: Sequence[Any],
    compile_joint: Callable[[Joint], Boxed],
    decompositions: dict[OpOverload, Callable[..., Any]] | None = None,
) -> Callable[..., Any]:
    """Trace with AOTAutograd, and let `compile_joint` take over from the joint graph."""

    def trace_layer(layer: GraphModule, given: Sequence[Any]) -> Joint:
        joints: list[Joint] = []
        _trace(layer, given, lambda joint: joints.append(joint) or list, decompositions)  # type: ignore[func-returns-value]
        return joints[0]

    if any(isinstance(value, list | tuple | dict) for value in inputs):
        raise UnplannableError("it takes a container, as graphs of compiled autograd do")
    stamps = Stamps(module, trace_layer)
    while True:
        with contextlib.suppress(UnforeseenError):
            return _trace(module, inputs, compile_joint, decompositions, stamps)


def _trace(
    module: GraphModule,
    inputs: Sequence[Any],
    compile_joint: Callable[[Joint], Boxed],
    decompositions: dict[OpOverload, Callable[..., Any]] | None,
    stamps: Stamps | None = None,
) -> Callable[..., Any]:
    """AOTAutograd's own second stage would make all of backward one autograd node.

    This stands in for that stage, and keeps its wrappers, which apply mutations of inputs and
    aliases among outputs.
    """
    original = graph_compile.aot_stage2_compile
    outlined, withheld = stamps.outline() if stamps else (module, Withheld(module.graph, ()))

    def marker(gm: GraphModule, example_inputs: Sequence[Any]) -> None:
        raise AssertionError("Lowtide's second stage calls no compiler")

    def second_stage(state: Any, capture: Any, *args: Any, **kwargs: Any) -> Any:
        if marker not in (*args, *kwargs.values()):
            return original(state, capture, *args, **kwargs)
        metadata, config = state.fw_metadata, state.aot_config
        if stamps:
            stamps.check()
        joint, subclasses = _describe(state, capture)
        if stamps:
            stamps.inline(joint, withheld)
        if not subclasses and joint.num_inputs == len(inputs):
            joint.eager = EagerCall(module, metadata, withheld)
        compiled = withheld.take_up(compile_joint(joint))
        compiled = subclasses.wrap(compiled) if subclasses else compiled
        metadata.make_runtime_safe()
        # The function connects its outputs to autograd itself, whatever the grad mode.
        wrapper = runtime_wrappers.RuntimeWrapper([], trace_joint=False, disable_amp=False)

        def boxed(args: list[Any]) -> Sequence[Any]:
            with _without_alias_check():
                return compiled(args)

        boxed._boxed_call = True  # type: ignore[attr-defined]
        function = wrapper.post_compile(boxed, config, runtime_metadata=metadata)
        return runtime_wrappers.post_compile(
            capture.wrappers, function, config, runtime_metadata=metadata
        )

    # A random draw that nothing uses still moves the generator, and this setting keeps it.
    keep_draws = inductor_config.patch(fallback_random=True)
    # Backward runs outside autocast, so a region in full precision keeps it there too.
    casts = functorch_config.backward_pass_autocast
    backward_casts = functorch_config.patch(
        backward_pass_autocast="off" if casts == "same_as_forward" else casts
    )
    with (
        keep_draws,
        backward_casts,
        keeping_upsampling(),
        mock.patch.object(aot, "aot_stage2_compile", second_stage),
    ):
        # Not through Dynamo's `aot_autograd`, after which DDP would call the result on fakes.
        function = aot.aot_module_simplified(
            outlined,
            withheld.show(inputs),
            marker,
            decompositions=decompositions,
            keep_inference_input_mutations=True,
        )
    return withheld.pass_around(function)


def _without_alias_check() -> contextlib.AbstractContextManager[Any]:
    """AOTAutograd runs a first call under a mode that looks for aliases among results.

    The executor copies any such result anyway. Under a mode it would take other kernels.
    """
    is_on = isinstance(
        _get_current_dispatch_mode(), runtime_wrappers._AnalyzeCustomOpInputOutputMode
    )
    return _pop_mode_temporarily() if is_on else contextlib.nullcontext()


def _describe(state: Any, capture: Any) -> tuple[Joint, Subclasses | None]:
    metadata, module = state.fw_metadata, capture.graph_module
    if getattr(metadata, "act_input_paths", None):
        raise UnplannableError("an input is the result of a collective that nothing has waited for")
    if metadata.indices_of_inputs_that_requires_grad_with_mutations_in_bw:
        raise UnplannableError("backward changes an input")
    # Turns Python floats that Dynamo left symbolic into tensors, or has it trace again without.
    getattr(graph_compile, "_apply_tensorify_python_scalars", operator.truth)(module)
    if metadata.tokens or metadata.num_backward_tokens:
        _remove_tokens(module.graph)

    updated = [metadata.input_info[index] for index in metadata.mutated_inp_runtime_indices]
    fresh = (OutputType.non_alias, OutputType.unsafe_view_alias, OutputType.custom_function_view)
    mask = [info.mutates_data and info.requires_grad for info in updated]
    mask += [
        info.output_type in fresh
        and issubclass(info.raw_type, torch.Tensor)
        and getattr(info, "requires_grad_for_backward", info.requires_grad)
        for info in metadata.output_info
    ]
    mask += [True] * metadata.num_intermediate_bases
    mask = [wanted and state.needs_autograd for wanted in mask]
    if flat := capture.maybe_subclass_meta:
        subclasses = Subclasses(metadata, flat, module.graph, mask)
        counts = subclasses.num_inputs, subclasses.num_outputs
        changed = list(flat.fw_metadata.mutated_inp_runtime_indices)
        return Joint(module, *counts, subclasses.differentiable, changed), subclasses
    differentiable = [index for index, wanted in enumerate(mask) if wanted]
    num_inputs = len(module.graph.find_nodes(op="placeholder")) - len(differentiable)
    changed = list(metadata.mutated_inp_runtime_indices)
    return Joint(module, num_inputs, len(mask), differentiable, changed), None


def _remove_tokens(graph: Graph) -> None:
    """PyTorch orders effects by tokens. A plan keeps such calls in order without them.

    A check at most raises, so it becomes a plain call, and its step may still run twice.
    """
    calls = graph.find_nodes(op="call_function", target=with_effects)
    made = [user for call in calls for user in call.users]
    tokens = {call.args[0] for call in calls} | {user for user in made if user.args[1] == 0}
    output = graph.output_node()
    output.args = ([value for value in tree_leaves(output.args[0]) if value not in tokens],)
    for call in calls:
        if call.args[1] is torch.ops.aten._linalg_check_errors.default:
            call.target, call.args, call.meta["val"] = call.args[1], call.args[2:], None
            tokens.update(call.users)
        else:
            call.args, call.meta["val"] = (None, *call.args[1:]), (None, *call.meta["val"][1:])
    if not calls or any(token.users for token in tokens):
        raise UnplannableError("it has side effects inside a higher-order operator")
    for token in tokens:
        graph.erase_node(token)


def unwrap_mutation(node: Node) -> tuple[OpOverload, dict[str, Any]] | None:
    """The operator inside `AUTO_FUNCTIONALIZED` and its arguments, if it changes whole tensors."""
    op: Any = node.args[0]
    if not isinstance(op, OpOverload):
        return None
    given: dict[str, Any] = dict(node.kwargs)
    bases = list(given["_all_bases"])
    changed = [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
    # Any further key says that an argument is a list, or a view of its base.
    indices = [given.pop(f"_{name}_base_index", None) for name in changed]
    is_view = any(key.startswith(f"_{name}_") for name in changed for key in given)
    if is_view or indices != list(range(len(bases))):
        return None
    return op, given | dict(zip(changed, bases, strict=True))
