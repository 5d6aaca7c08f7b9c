"""The kernels of `nn.LSTM`, `nn.GRU` and `nn.RNN`, and how to call them within an operator."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

__all__ = ["is_fake"]

KERNELS: dict[str, Any] = {
    "lstm": torch.lstm,
    "gru": torch.gru,
    "rnn_tanh": torch.rnn_tanh,
    "rnn_relu": torch.rnn_relu,
}


def uses_cudnn(source: Tensor) -> bool:
    """For a GPU that is absent too."""
    return source.is_cuda and bool(torch.backends.cudnn.enabled)


def flatten_weights(
    mode: str, weights: Sequence[Tensor], layers: int, hidden: int, projected: int
) -> list[Tensor]:
    """Copies in one buffer, as cuDNN wants them. It would otherwise copy and warn in each call."""
    from torch.backends.cudnn import rnn

    aliases = [weight.data for weight in weights]
    if torch.cudnn_is_acceptable(weights[0]) and torch._use_cudnn_rnn_flatten_weight():
        code = rnn.get_cudnn_mode(mode.upper())
        sizes = weights[0].shape[1], code, hidden, projected, layers
        torch._cudnn_rnn_flatten_weight(aliases, len(weights) // layers, *sizes, False, False)
    return aliases


@contextlib.contextmanager
def with_autograd() -> Iterator[None]:
    """An operator's own code runs below autograd, where `enable_grad` alone records nothing."""
    view_key = torch._C.DispatchKey.ADInplaceOrView
    with torch.inference_mode(False), torch._C._SetExcludeDispatchKeyGuard(view_key, False):
        yield
