"""Sets aside, for a training step, the kernels that transformers loads from the Hub by default.

Each takes the place of a layer's plain code, such as a norm's or an activation's. It would end the
graph, or at best be a call that cannot be fused or run in tiles.
"""

import inspect
from collections.abc import Iterator, Mapping
from types import MethodType
from typing import Any

from torch import nn

from lowtide._errors import UnplannedWarning, warn_at_user

_OF_PACKING = ("cu_seqlens", "seq_idx", "cu_seq_lens_q")


class HubKernels:
    """Those of a trainer's models. A change between training and evaluation loads them anew."""

    def __init__(self) -> None:
        self._aside: list[tuple[nn.Module, str, Any, Any]] = []
        self._has_warned = False

    def set_aside(self, model: nn.Module, inputs: Mapping[str, Any]) -> None:
        """Those that the user has chosen stay, as do those that keep packed sequences apart."""
        is_chosen = getattr(model, "kernel_config", None) is not None
        is_packed = any(inputs.get(name) is not None for name in _OF_PACKING) or (
            inputs.get("position_ids") is not None and inputs.get("attention_mask") is None
        )
        for layer in _list_layers(model):
            if is_chosen or (is_packed and _may_take_packing(layer)):
                self._warn(layer, "kernel_config chose it" if is_chosen else "the batch is packed")
                continue
            # Accelerate's hooks keep the forward that they wrap under another name.
            name = "_old_forward" if "_old_forward" in vars(layer) else "forward"
            self._aside.append((layer, name, vars(layer)[name], vars(layer).pop("_kernel_repo")))
            del vars(layer)[name]
            if name != "forward":
                vars(layer)[name] = MethodType(type(layer).forward, layer)

    def put_back(self) -> None:
        while self._aside:
            layer, name, kernel, source = self._aside.pop()
            if "_kernel_repo" not in vars(layer):
                vars(layer).update({name: kernel, "_kernel_repo": source})

    def _warn(self, layer: Any, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn_at_user(
                f"The Hub's kernel for {layer.kernel_layer_name} stays, since {reason}. It cannot "
                "run in tiles and may end the graph, so the step may need more memory.",
                UnplannedWarning,
            )


def _list_layers(model: nn.Module) -> Iterator[nn.Module]:
    for module in model.modules():
        for layer in (module, *vars(module).get("_kernel_funcs", {}).values()):
            if "_kernel_repo" in vars(layer):
                yield layer


def _may_take_packing(layer: nn.Module) -> bool:
    parameters = inspect.signature(type(layer).forward).parameters.values()
    return any(each.kind is each.VAR_KEYWORD or each.name in _OF_PACKING for each in parameters)
