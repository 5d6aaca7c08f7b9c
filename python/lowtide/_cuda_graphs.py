"""Records stretches of a program as CUDA graphs, through PyTorch's own capture.

PyTorch's capture keeps whatever a library allocates while it is recorded, in a pool of its own.
"""

import threading
from collections.abc import Callable

import torch

Action = Callable[[], None]
Recorder = Callable[[Action], Action]

# The default stream cannot be captured. Each stream has its own stand-in, because graphs that are
# recorded on one stream share its cuBLAS workspace, and so must not run at the same time.
_side_streams: dict[torch.cuda.Stream, torch.cuda.Stream] = {}
_lock = threading.Lock()


def find_recorder(device: torch.device) -> Recorder | None:
    return _record if device.type == "cuda" else None


def _record(work: Action) -> Action:
    with _lock:
        current, graph = torch.cuda.current_stream(), torch.cuda.CUDAGraph()
        if current not in _side_streams:
            _side_streams[current] = torch.cuda.Stream()
        # Beginning a capture writes the generator's state on the side stream.
        _side_streams[current].wait_stream(current)
        with torch.cuda.stream(_side_streams[current]):
            # Other threads, such as a data loader's, go on calling CUDA meanwhile.
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        current.wait_stream(_side_streams[current])
    return graph.replay
