"""Lets a trace follow transformers' first request for router logits or hidden states.

The library collects those through hooks, which it installs under a lock when it first needs them.
That would break the graph there for good, and TRL asks every mixture for its router logits.
"""

import contextlib
import functools
import sys
from typing import Any

from lowtide._patches import report_missing
from lowtide._torch import beforehand, tracer

_MODULE, _FUNCTION = "transformers.utils.output_capturing", "maybe_install_capturing_hooks"
_FLAG = "_output_capturing_hooks_installed"


def tracing() -> contextlib.AbstractContextManager[None]:
    """To be entered before each frame is traced. Dynamo's guards need the patch to stay."""
    if module := sys.modules.get(_MODULE):
        _patch(module)
    return contextlib.nullcontext()


@functools.cache
def _patch(module: Any) -> None:
    if (original := getattr(module, _FUNCTION, None)) is None:
        report_missing("transformers", _FUNCTION, "asking for router logits may break the graph")
        return

    @beforehand.run_while_tracing
    def install_now(model: Any) -> bool:
        before = _count_hooks(model)
        original(model)
        return _count_hooks(model) > before

    def install(model: Any) -> None:
        if tracer.is_tracing() and not getattr(model, _FLAG, False):
            install_now(model)
        original(model)

    setattr(module, _FUNCTION, install)


def _count_hooks(model: Any) -> int:
    return sum(len(vars(module)["_forward_hooks"]) for module in model.modules())
