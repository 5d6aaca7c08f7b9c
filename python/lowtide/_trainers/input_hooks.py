"""Keeps a model's hooks the same from step to step, so that it is not compiled anew each time.

TRL turns checkpointing off and on again in every step. Each time, transformers hangs one more copy
of the same hook on the embedding, and Dynamo guards on their number. A copy changes nothing.
"""

import functools
import sys
from typing import Any

from lowtide._patches import report_missing

_MARK = "_drops_copies"


def drop_copies() -> None:
    """From now on, if transformers has been imported."""
    models = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    original = getattr(models, "enable_input_require_grads", None)
    if models is None or hasattr(original, _MARK):
        return
    if original is None:
        report_missing("transformers", "enable_input_require_grads", "a model may compile often")
        return

    @functools.wraps(original)
    def enable(model: Any) -> None:
        original(model)
        for handle in getattr(model, "_require_grads_hooks", ()):
            hooks = handle.hooks_dict_ref()
            codes = [getattr(hook, "__code__", None) for hook in hooks.values()]
            if codes.count(hooks[handle.id].__code__) > 1:
                handle.remove()

    setattr(enable, _MARK, True)
    models.enable_input_require_grads = enable
