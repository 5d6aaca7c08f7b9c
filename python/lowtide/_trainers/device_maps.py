"""Gathers a model that `device_map="auto"` has spread over the GPU and the CPU.

That is how TRL loads a model by its name. The modules that did not fit are left with weights on the
meta device, and Accelerate's hooks fill them in for each call.
"""

import importlib
from typing import Any

from torch import nn

_ADVICE = 'load the model on the CPU, as with model_init_kwargs={"device_map": None}'


def undo(model: nn.Module) -> None:
    """Give every module its own weights again, on the CPU or the GPU."""
    for module in [each for each in model.modules() if "hf_device_map" in vars(each)]:
        if "disk" in vars(module)["hf_device_map"].values():
            raise ValueError(
                f"device_map has left a part of this {type(module).__name__} on the disk, and "
                "offload needs all of it in the host's memory"
            )
        _remove_hooks(module)
        del module.hf_device_map
        _start_adapters(model)
    if empty := next((name for name, weight in model.named_parameters() if weight.is_meta), None):
        raise ValueError(f"offload cannot move {empty}, which is on the meta device; {_ADVICE}")


def _remove_hooks(model: nn.Module) -> None:
    """A trainer may have wrapped a forward since, and its wrapper must go on working."""
    accelerate = importlib.import_module("accelerate")
    ties = accelerate.utils.find_tied_parameters(model)
    for module in [each for each in model.modules() if "_hf_hook" in vars(each)]:
        outer, inner = module.forward, vars(module)["_old_forward"]
        accelerate.hooks.remove_hook_from_module(module)
        if getattr(getattr(outer, "func", None), "__module__", None) != "accelerate.hooks":
            vars(module).update(
                forward=outer, _old_forward=inner, _hf_hook=accelerate.hooks.ModelHook()
            )
        elif getattr(inner, "__func__", None) is type(module).forward:
            del module.forward
    accelerate.utils.retie_parameters(model, ties)


def _start_adapters(model: nn.Module) -> None:
    """PEFT puts a new adapter where its layer's weight is, and so loses its first values."""
    layers: list[Any] = [each for each in model.modules() if hasattr(each, "reset_lora_parameters")]
    for name, config in getattr(model, "peft_config", {}).items():
        start = getattr(config, "init_lora_weights", None)
        for layer in layers if start in (True, "gaussian") and not config.inference_mode else ():
            if name in layer.lora_A and layer.lora_A[name].weight.is_meta:
                for half in layer.lora_A, layer.lora_B:
                    half[name].to_empty(device="cpu")
                layer.reset_lora_parameters(name, start)
