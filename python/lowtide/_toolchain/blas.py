"""What BLAS allocates for matrix products, and keeps from then on."""

import math
import os
import re

import torch

from lowtide._toolchain.targets import Target

# On two threads, MKL keeps nearly 3 MiB after one large product, and more after several shapes.
# oneDNN takes up to 1 MiB for each thread.
_PANEL_BYTES, _PANEL_THREADS = 2**22, 4
_CUBLASLT_KIB = 1024


def retained_bytes(operand_bytes: int, target: Target, cuda_graphs: bool) -> int:
    """For a graph whose largest product has operands of `operand_bytes`."""
    if target.device.type != "cuda" or target.gpu is None or operand_bytes == 0:
        threads = torch.get_num_threads() if target.gpu is None else 1
        return min(operand_bytes, _PANEL_BYTES) * math.ceil(threads / _PANEL_THREADS)
    default = ":4096:8" if target.gpu.architecture >= 90 else ":4096:2:16:8"
    pattern = re.compile(r":(\d+):(\d+)")
    pools = pattern.findall(os.environ.get("CUBLAS_WORKSPACE_CONFIG", "")) or pattern.findall(
        default
    )
    each = sum(int(kib) * int(count) for kib, count in pools) + _CUBLASLT_KIB
    is_cached = torch.__version__ < "2.16" or os.environ.get("TORCH_CUBLAS_WORKSPACE_CACHE") == "1"
    if not is_cached and not cuda_graphs:
        return 1024 * each  # Each product takes one, and gives it back.
    # PyTorch keeps one for each thread and stream. Backward has a thread, and capture a stream.
    return 1024 * each * (4 if cuda_graphs else 2)
