"""Print the seconds that Lowtide adds to PyTorch's tracing in a workload's first step.

That is the time to read the traced graph, find or compile its programs, and load them.
"""

import sys
import time
from typing import Any

from bench.harness.contenders import training_step
from bench.harness.workloads import WORKLOADS
from lowtide import _backend
from lowtide._run.programs.compiled import Compiled
from lowtide._run.programs.family import Programs
from lowtide._run.programs.prologue import Prologue
from lowtide._run.step import Step


class Stopwatch:
    """Adds up the time inside some functions, which may call each other."""

    seconds, depth = 0.0, 0

    def watch(self, owner: object, name: str) -> None:
        function = getattr(owner, name)

        def timed(*args: Any, **kwargs: Any) -> Any:
            self.depth += 1
            start = time.perf_counter()
            result = function(*args, **kwargs)
            self.depth -= 1
            if not self.depth:
                self.seconds += time.perf_counter() - start
            return result

        setattr(owner, name, timed)


def main(workload: str) -> None:
    stopwatch = Stopwatch()
    stopwatch.watch(_backend, "capture")
    stopwatch.watch(Step, "__init__")
    stopwatch.watch(Prologue, "read")
    stopwatch.watch(Programs, "find")
    stopwatch.watch(Compiled, "load")
    training_step(WORKLOADS[workload](False), "lowtide", loss_only=False)()
    print(f"{stopwatch.seconds:.2f}")


if __name__ == "__main__":
    main(sys.argv[1])
