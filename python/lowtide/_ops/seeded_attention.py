"""A GPU's fused attention with dropout, as operators that can run again and by samples.

One call notes the generator's state and moves it on, just as the kernel would. Forward runs the
kernel from that state and then puts the generator back, so it has no effect. Each sample's mask has
its own stretch of the random sequence, so a piece only starts further on, and gets the mask
that eager gives it. The lengths of those stretches are in the kernels' sources: `Dropout` in flash
attention's dropout.h, and `dropout_rng_offset` in efficient attention's gemm_kernel_utils.h.
"""

import contextlib
import ctypes
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from lowtide._ir.graph import Node
from lowtide._ir.sizes import Size, normal
from lowtide._ops import tiled_attention

aten = torch.ops.aten

KERNELS = ("flash", "efficient")
_ALIGNMENT = 4  # Of the generator's offset.
_WARP = 32


def count_draws(kernel: str, query: Sequence[Size], key: Sequence[Size]) -> Size:
    """How far one sample moves the generator, given the sizes of the operands."""
    return normal(query[1] * (_WARP if kernel == "flash" else query[2] * key[2]))


def has_piece(node: Node) -> bool:
    if node.op not in PIECES:
        return False
    kernel = next(kernel for kernel in KERNELS if kernel in node.op.name())
    draws = count_draws(kernel, node.argument("query").sizes, node.argument("key").sizes)
    return bool(draws % _ALIGNMENT == 0)


def _get_state(device: torch.device) -> Tensor:
    """The seed and the offset, on the host."""
    return torch.cuda.get_rng_state(device).view(torch.int64)


def _set_state(state: Tensor, skipped: int, device: torch.device) -> None:
    moved = state.clone()
    moved[1] += -(-skipped // _ALIGNMENT) * _ALIGNMENT
    torch.cuda.set_rng_state(moved.view(torch.uint8), device)


def _find_capture() -> int:
    """Within the capture of a CUDA graph, the generator's offset counts from that graph's start."""
    if not torch.cuda.is_current_stream_capturing():
        return 0
    # PyTorch 2.11 cannot say which capture it is in.
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    status, capture = ctypes.c_int(), ctypes.c_int64()
    ask = ctypes.CDLL("libcuda.so.1").cuStreamGetCaptureInfo_v2
    if error := ask(stream, ctypes.byref(status), ctypes.byref(capture), None, None, None):
        raise RuntimeError(f"cuStreamGetCaptureInfo failed with CUDA error {error}")
    return capture.value


def _draw(
    kernel: str, count: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The state for forward, and as backward's kernel takes it. A call on one query gives that."""
    state, tiny = _get_state(device), [torch.zeros(1, 1, 1, 8, dtype=dtype, device=device)] * 3
    op = getattr(aten, f"_scaled_dot_product_{kernel}_attention").default
    if kernel == "flash":
        for_backward = op(*tiny, 0.5)[6].view(torch.int64)
    else:
        for_backward = torch.stack(op(*tiny, None, True, 0.5)[2:])
    _set_state(state, count, device)
    return torch.tensor([*state.tolist(), _find_capture()], device="cpu"), for_backward


@contextlib.contextmanager
def _drawing_from(state: Tensor, skipped: int, device: torch.device) -> Iterator[None]:
    if state[2] != _find_capture():
        raise RuntimeError(
            "Lowtide cannot draw attention's dropout again in another CUDA graph than forward's. "
            'Capture forward and backward together, or pass rng="eager".'
        )
    before = _get_state(device)
    _set_state(state[:2], skipped, device)
    try:
        yield
    finally:
        _set_state(before, 0, device)


def _run(kernel: str, is_backward: bool, *args: Any) -> tuple[Tensor, ...]:
    """The last arguments are the probability, the state and the first sample."""
    *given, dropout, state, first = args
    query, key = given[is_backward : is_backward + 2]
    skipped = first * count_draws(kernel, query.shape, key.shape)
    if not is_backward:
        with _drawing_from(state, skipped, query.device) if dropout else contextlib.nullcontext():
            return tiled_attention.run_forward(kernel, *given, dropout=dropout)
    moved = state.clone()
    moved[1:].add_(skipped)
    states = [moved.view(torch.uint64)] * 2 if kernel == "flash" else moved.unbind()
    return tiled_attention.run_backward(
        kernel, *given, dropout=dropout, states=states if dropout else ()
    )


def compare_pieces(kernel: str, dtype: torch.dtype, device: torch.device) -> list[list[Tensor]]:
    """The result and gradients of a small call: by samples, and by PyTorch's own operator."""
    *operands, tangent = torch.randn(4, 2, 64, 2, 64, dtype=dtype, device=device).transpose(2, 3)
    drawn, dropout = _draw(kernel, 0, dtype, device), 0.5
    op = getattr(aten, f"_scaled_dot_product_{kernel}_attention").default
    more = () if kernel == "flash" else (None, True)
    result, statistics, *rest = op(*operands, *more, dropout)
    settings, states = (False, None, False), rest[4:6] if kernel == "flash" else rest
    saved = *operands, None, result, statistics[..., :64].contiguous(), *settings
    whole = tiled_attention.run_backward(kernel, tangent, *saved, dropout=dropout, states=states)
    pieces = []
    for sample in range(2):
        given = [*(tensor[sample : sample + 1] for tensor in operands), None]
        made = _run(kernel, False, *given, *settings, dropout, drawn[0], sample)
        given = [tangent[sample : sample + 1], *given, *made, *settings]
        pieces.append([made[0], *_run(kernel, True, *given, dropout, drawn[1], sample)])
    return [[torch.cat(parts) for parts in zip(*pieces, strict=True)], [result, *whole]]


def _define(kernel: str, is_backward: bool) -> Any:
    name, run = f"{kernel}_attention_dropout", functools.partial(_run, kernel, is_backward)
    operands, results = tiled_attention.OPERANDS, "Tensor, Tensor"
    if is_backward:
        operands = f"Tensor grad_out, {operands}, Tensor out, Tensor logsumexp"
        name, results = f"{name}_backward", "Tensor, Tensor, Tensor"
    formals = f"{operands}, {tiled_attention.SETTINGS}, float dropout_p, Tensor state"
    torch.library.define(f"lowtide::{name}", f"({formals}) -> ({results})")
    torch.library.impl(f"lowtide::{name}", "default", lambda *args: run(*args, 0))
    torch.library.define(f"lowtide::{name}_piece", f"({formals}, int first) -> ({results})")
    torch.library.impl(f"lowtide::{name}_piece", "default", run)
    return getattr(torch.ops.lowtide, name)


torch.library.define(
    "lowtide::draw_state",
    "(str kernel, SymInt count, ScalarType dtype, Device device) -> (Tensor, Tensor)",
    tags=torch.Tag.nondeterministic_seeded,
)
torch.library.impl("lowtide::draw_state", "default", _draw)
DRAW = torch.ops.lowtide.draw_state.default

FORWARDS = {kernel: _define(kernel, is_backward=False) for kernel in KERNELS}
BACKWARDS = {kernel: _define(kernel, is_backward=True) for kernel in KERNELS}
PIECES = {
    packet.default: f"{packet.default.name()}_piece"
    for packet in (*FORWARDS.values(), *BACKWARDS.values())
}
