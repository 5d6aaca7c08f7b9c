"""Runs a model's one-time setup for real while Dynamo traces it, and not in the graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import symbolic_convert
from torch._dynamo.exc import RestartAnalysis


def run_while_tracing(set_up: Callable[[Any], bool]) -> Callable[[Any], None]:
    """`set_up` takes a module, and says whether it changed it. The trace then starts again."""

    @torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
    def run(module: Any) -> None:
        if set_up(module):
            symbolic_convert.tls.current_tx.speculation_log.clear()  # It will take another path.
            raise RestartAnalysis(restart_reason="A module was set up")

    return run  # type: ignore[no-any-return]
