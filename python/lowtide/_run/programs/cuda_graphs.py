"""Records stretches of a program as CUDA graphs, through PyTorch's own capture.

PyTorch's capture keeps whatever a library allocates while it is recorded, in a pool apart. Those
are only temporaries here, so all the recordings of a stream share one pool.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

Action = Callable[[], None]
Recorder = Callable[[Action], Action]


@dataclass
class _Studio:
    """Where one stream's work is recorded, since the default stream cannot be captured.

    Each stream has its own, because graphs that share a pool or a cuBLAS workspace must not run at
    the same time.
    """

    stream: torch.cuda.Stream = field(default_factory=torch.cuda.Stream)
    first: torch.cuda.CUDAGraph | None = None  # A pool lasts only as long as one of its graphs.


_studios: dict[torch.cuda.Stream, _Studio] = {}
_lock = threading.Lock()


def find_recorder(device: torch.device) -> Recorder | None:
    return _record if device.type == "cuda" else None


def _record(work: Action) -> Action:
    with _lock:
        current, graph = torch.cuda.current_stream(), torch.cuda.CUDAGraph()
        if current not in _studios:
            _studios[current] = _Studio()
        studio = _studios[current]
        # Beginning a capture writes the generator's state on the side stream.
        studio.stream.wait_stream(current)
        with torch.cuda.stream(studio.stream):
            # Other threads, such as a data loader's, go on calling CUDA meanwhile.
            pool = studio.first.pool() if studio.first else None
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        current.wait_stream(studio.stream)
        studio.first = studio.first or graph
    return graph.replay
