"""Makes a sample's call as eager PyTorch would, so that other forms can be compared with it."""

from dataclasses import replace
from typing import Any

import torch

from lowtide._ir.graph import Node
from lowtide._ops import attention, attention_layouts, operators, samples, trials
from lowtide._ops.samples import Sample
from lowtide._torch import OpOverload, schema, tree_map

aten = torch.ops.aten

# What backward calls the results of forward that have another name, or none.
_RESULTS = {"output": "out", "log_sumexp": "logsumexp", "": "indices"}
_RESULTS |= {"rng_state": "philox_seed", "unused": "philox_offset"}
_FOR_TRAINING = {"compute_log_sumexp": True, "grad_input_mask": [True, True, True, False]}


def run(sample: Sample) -> tuple[Sample, list[Any]]:
    """The results, and the sample with what a real forward gives a backward in place of noise."""
    node, op = sample.node, _find_own_operator(sample.node)
    if node.hides_later_keys:
        sample = _hide_later_keys(sample)
    names = (formal.name for formal in schema(node.op).arguments)
    given = dict(zip(names, sample.list_arguments(), strict=True))
    if not attention.is_attention(node):
        given = tree_map(lambda x: x.contiguous() if torch.is_tensor(x) else x, given)
    elif op is not node.op:
        mask = given["attn_bias"]
        given |= _FOR_TRAINING | {"dropout_p": 0.0}
        given |= {"attn_bias": attention_layouts.align_rows(mask)} if given["aligns_bias"] else {}
    forward = getattr(aten, op.name().split("::")[1].removesuffix("_backward"), None)
    if op.name().endswith("_backward") and torch.Tag.pointwise not in op.tags and forward:
        made = _run_forward(forward.default, given)
        given |= made
        saved = {name: node.argument(name) for name in made if node.argument(name) in sample.values}
        trimmed = made | ({"logsumexp": _trim(made["logsumexp"], given)} if "out" in saved else {})
        found = {tensor: samples.make_like(tensor, trimmed[name]) for name, tensor in saved.items()}
        sizes = {"bias_sizes": [made["grad_output"].shape[1]]} if given.get("bias_sizes") else {}
        sample = Sample(replace(node, args=node.args_with(sizes)), sample.values | found)
        given |= sizes
    results = _call(op, given)
    if node.op.overloadpacket in attention.FORWARDS:
        results[1] = _trim(results[1], given)
    return sample, results


def _find_own_operator(node: Node) -> OpOverload:
    """PyTorch's, for one of Lowtide's operators of attention."""
    if node.op.namespace == "aten":
        return node.op
    op: OpOverload = getattr(aten, f"_scaled_dot_product_{node.op.name().split('::')[1]}").default
    return op


def _hide_later_keys(sample: Sample) -> Sample:
    mask = attention.find_mask(sample.node)[1]
    value = sample.values[mask]
    later = torch.ones(value.shape[-2:], dtype=torch.bool, device=value.device).triu(1)
    hidden = samples.make_like(mask, value.masked_fill(later, -torch.inf))
    return replace(sample, values=sample.values | {mask: hidden})


def _call(op: OpOverload, given: dict[str, Any]) -> list[Any]:
    return trials.call(op, list(operators.arrange(op, given)))


def _run_forward(op: OpOverload, given: dict[str, Any]) -> dict[str, Any]:
    """By the names of backward's arguments: the results, and a random gradient for the first."""
    results = _call(op, given)
    names = (_RESULTS.get(formal.name, formal.name) for formal in schema(op).returns)
    first, generator = results[0], torch.Generator().manual_seed(1)
    noise = torch.randn(first.shape, generator=generator, device="cpu")
    tangent = torch.empty_like(first).copy_(noise)
    tangents = dict.fromkeys(("grad_out", "grad_out_", "grad_output"), tangent)
    return dict(zip(names, results, strict=True)) | tangents


def _trim(statistics: torch.Tensor, given: dict[str, Any]) -> torch.Tensor:
    """Lowtide's operators pass on one for each query, and no padding."""
    return statistics.flatten(2)[..., : given["query"].shape[2]]
