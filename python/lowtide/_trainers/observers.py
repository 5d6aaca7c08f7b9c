"""Finds code of the user's that could tell an update during backward from one after it.

From the loss to the optimizer's step, the library's own loop only runs backward and takes the
gradients' norm. Any other code on that stretch may read a weight or a gradient.
"""

import inspect
import sys
from typing import Any

from torch import optim

from lowtide._optimizers.updates import is_original
from lowtide._torch import autograd

_LOOP = ("_inner_training_loop", "_run_epoch", "training_step", "_clip_grad_norm", "_get_grad_norm")
_EVENTS = ("on_pre_optimizer_step", "on_optimizer_step")
# TRL's versions of `training_step` name only these: they time the library's, or enter a context.
_HARMLESS = frozenset(
    """
    super training_step maybe_activation_offload_context time perf_counter _step _metrics append
    _current_train_step_time current_gradient_accumulation_steps
    """.split()  # noqa: SIM905
)


def find_override(trainer: Any) -> str | None:
    """The part of the loop that is not the library's, if there is one."""
    for name in _LOOP:
        own = vars(trainer).get(name)
        while _find_module(own).startswith("lowtide."):
            own = own.__wrapped__
        versions = [vars(kind)[name] for kind in type(trainer).__mro__ if name in vars(kind)]
        is_replaced = own is not None and getattr(own, "__func__", None) not in versions
        if is_replaced or not versions or not all(map(_is_known, versions)):
            return f"the trainer has a {name} of its own"
    for name in ("backward", "clip_grad_norm_"):
        if not is_original(getattr(trainer.accelerator, name), _find_accelerator_class()):
            return f"the accelerator's {name} has been replaced"
    return None


def find_observer(trainer: Any, optimizer: optim.Optimizer) -> str | None:
    """The same for what may change from step to step."""
    base = sys.modules["transformers.trainer_callback"].TrainerCallback
    for callback in trainer.callback_handler.callbacks:
        for name in _EVENTS:
            if getattr(getattr(callback, name, None), "__func__", None) is not getattr(base, name):
                return f"{type(callback).__name__}.{name} may read them"
    trained = {w for group in optimizer.param_groups for w in group["params"] if w.requires_grad}
    if trained != {weight for weight in trainer.model.parameters() if weight.requires_grad}:
        return "the optimizer's weights are not the model's"
    if trainer.args.auto_find_batch_size:
        return "auto_find_batch_size goes on after a step that failed"
    if getattr(trainer.args, "activation_offloading", False) or autograd.find_active_unpack_hook():
        return "a hook takes the saved tensors"
    return None


def _find_module(function: Any) -> str:
    """A wrapper copies the name of its module, so only the code's own globals tell whose it is."""
    return function.__globals__.get("__name__", "") if inspect.isfunction(function) else ""


def _is_known(function: Any) -> bool:
    module = _find_module(function)
    only_wraps = module.startswith("trl.") and _HARMLESS.issuperset(function.__code__.co_names)
    return module == "transformers.trainer" or only_wraps


def _find_accelerator_class() -> type:
    kind: type = sys.modules["accelerate.accelerator"].Accelerator
    return kind
