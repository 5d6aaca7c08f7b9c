"""Lets a trace follow PEFT's adapters on a bare weight, such as a stack of experts.

In each call, PEFT gives the weight's module a new class that adds the adapter, and takes it away
again. No graph can hold that. In a trace the same sum is simply put in the weight's place.
"""

import contextlib
import functools
import sys
from typing import Any

import torch
from torch import Tensor

from lowtide._patches import report_missing
from lowtide._torch import tracer

_MARK = "_is_traceable"
_NEEDED = ("get_param", "get_base_layer", "get_delta_factors", "get_delta_weight")
_PLAIN_TYPES = torch.float32, torch.float64, torch.float16, torch.bfloat16


def tracing() -> contextlib.AbstractContextManager[None]:
    """To be entered before each frame is traced. Dynamo's guards need the patch to stay."""
    _make_traceable()
    return contextlib.nullcontext()


def _make_traceable() -> None:
    """From now on, if PEFT has been imported. Eager code and other backends see no change."""
    wrapper = getattr(sys.modules.get("peft.tuners.lora.layer"), "ParamWrapper", None)
    if wrapper is None or hasattr(wrapper, _MARK):
        return
    setattr(wrapper, _MARK, True)
    if not all(hasattr(wrapper, name) for name in _NEEDED):
        report_missing("PEFT", "ParamWrapper", "adapters on stacked experts break the graph")
        return
    original = wrapper.forward

    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not tracer.is_tracing() or not _adds_adapters(self) or "adapter_names" in kwargs:
            return original(self, x, *args, **kwargs)
        weights, name = vars(self.get_base_layer())["_parameters"], self.parameter_name
        weight = weights[name]
        weights[name] = _add_adapters(self, weight)
        try:
            return self.base_layer(x, *args, **kwargs)
        finally:
            weights[name] = weight

    wrapper.forward = functools.update_wrapper(forward, original)


def _adds_adapters(layer: Any) -> bool:
    is_plain = layer.parameter_name in vars(layer.get_base_layer())["_parameters"]
    is_on = not layer.disable_adapters and not layer.merged
    return is_plain and is_on and layer.get_param().dtype in _PLAIN_TYPES


def _add_adapters(layer: Any, weight: Tensor) -> Tensor:
    for name in layer.active_adapters:
        if name not in layer.lora_A:
            continue
        if layer.num_experts == 1:
            weight = weight + layer.get_delta_weight(name)
            continue
        left, right, scale = layer.get_delta_factors(name)
        with torch.autocast(weight.device.type, enabled=False):
            weight = torch.baddbmm(weight, left, right, alpha=scale)
    return weight
