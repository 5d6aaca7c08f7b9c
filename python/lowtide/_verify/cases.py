"""The cases of `lowtide check`. Each returns what it measured, or raises `Mismatch`."""

import copy
import functools
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from lowtide import _backend, _torch
from lowtide._explain.plan import plans
from lowtide._options import Options
from lowtide._run.updates import pinned
from lowtide._toolchain import targets
from lowtide._train import train_step
from lowtide._verify import models
from lowtide._verify.compare import Job, compare

_KERNELS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
}
_LENGTH = 513  # A mask's rows then have an odd stride, and a last piece can have one query.


class Mismatch(Exception):
    """A case gave other results than eager PyTorch."""


@dataclass(frozen=True)
class Cases:
    """For one device. `options` say whether it is emulated."""

    device: torch.device
    options: Options

    def list(self) -> Iterator[tuple[str, Callable[[], str]]]:
        half = str(self._half).removeprefix("torch.")
        yield "kernels, float32", functools.partial(self._check_dense, None)
        yield f"kernels, {half}", functools.partial(self._check_dense, self._half)
        yield "dropout", self._check_dropout
        yield "convolutions in tiles", self._check_convolutions
        yield "an image in strips", self._check_strips
        yield "messages in tiles of edges", self._check_edges
        if self._half is torch.bfloat16:  # PyTorch has no grouped product on older GPUs.
            yield "experts in tiles of rows", functools.partial(self._check_experts, 0)
            yield "adapters on experts", functools.partial(self._check_experts, 4)
        yield "attention with sinks", self._check_sinks
        yield "a loss in tiles", self._check_loss
        yield "scores with and without gradients", self._check_scores
        for name, kernel in _KERNELS.items():
            if self._takes(kernel, is_grouped=False):
                for batch in (1, 2):
                    check = functools.partial(self._check_attention, kernel, batch)
                    yield f"{name} attention in pieces, batch of {batch}", check
        if self._target.gpu:
            yield "operators and torch.save on pinned memory", self._check_pinned
            yield "saved values on the host", self._check_saved_on_host
            yield "offloaded training, saved and resumed", self._check_offload

    @property
    def _target(self) -> targets.Target:
        return targets.for_device(self.device, self.options.target == "emulated-cuda")

    @property
    def _half(self) -> torch.dtype:
        is_old = self.device.type == "cuda" and torch.cuda.get_device_capability(self.device)[0] < 8
        return torch.float16 if is_old else torch.bfloat16

    def _random(self, *sizes: int) -> Tensor:
        return torch.randn(sizes, device=self.device)

    def _verify(self, job: Job, **options: Any) -> str:
        found = compare(job, replace(self.options, **options))
        name, worst = found.list_differences()[0]
        summary = f"error {worst.error:.1e} beside a rounding of {worst.rounding:.1e}"
        if not found.is_planned:
            raise Mismatch("it did not run under a plan")
        if not found.agrees:
            raise Mismatch(f"{name}: {summary}")
        return summary

    def _compile(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        return _backend.compile_function(function, replace(self.options, **options))

    def _check_dense(self, autocast: torch.dtype | None) -> str:
        job = Job(models.Dense().to(self.device), [self._random(301, 72)], {}, autocast=autocast)
        return self._verify(job, budget="auto")

    def _check_dropout(self) -> str:
        """Lowtide's masks are not eager's. Backward must draw the one that forward drew."""

        def drop(x: Tensor) -> Tensor:
            return F.dropout(x, 0.25)

        x = torch.ones(509, 1031, device=self.device, dtype=self._half, requires_grad=True)
        y = self._compile(drop)(x)
        y.backward(torch.ones_like(y))
        dropped = float((y == 0).float().mean())
        if x.grad is None or not torch.equal(x.grad, y) or abs(dropped - 0.25) > 0.005:
            raise Mismatch(f"forward dropped {dropped:.1%} and not 25%, or backward other elements")
        return f"{dropped:.1%} dropped, the same in backward"

    def _check_convolutions(self) -> str:
        model, x = models.make_convolutions().to(self.device), self._random(5, 3, 45, 51)
        job = Job(model, [x], {}, lambda y: y.float().square().mean(), self._half)
        return self._verify(job, budget="min", stream_limit=2**13)

    def _check_strips(self) -> str:
        model, x = models.make_decoder().to(self.device), self._random(1, 3, 101, 34)
        job = Job(model, [x], {}, lambda y: y.square().mean())
        return self._verify(job, budget="min", stream_limit=2**13, stream_held=2**15)

    def _check_edges(self) -> str:
        args = [self._random(50, 16), torch.randint(50, (2, 4001), device=self.device)]
        job = Job(models.Messages().to(self.device), args, {}, lambda y: y.square().mean())
        return self._verify(job, budget="min", stream_limit=2**13, stream_held=2**14)

    def _check_experts(self, rank: int) -> str:
        """The router's logits lie far apart, so that no rounding sends a token elsewhere."""
        model = models.Mixture(rank=rank).to(self.device, self._half)
        with torch.no_grad():
            model.router.weight.copy_(torch.eye(*model.router.weight.shape))
            model.router.bias.zero_()
        x = self._random(1001, 32).argsort(-1).to(self._half) / 16
        job = Job(model, [x], {}, lambda y: y.float().square().mean())
        return self._verify(job, budget="min", stream_limit=2**15)

    def _check_sinks(self) -> str:
        is_token = torch.arange(_LENGTH, device=self.device).repeat(2, 1) >= 30
        args = [self._random(2, _LENGTH, 32), is_token]
        job = Job(models.Sinks().to(self.device), args, {}, autocast=self._half)
        return self._verify(job, budget="min", stream_limit=2**14)

    def _make_text(self) -> tuple[models.Language, Tensor, Tensor]:
        words, labels = torch.randint(models.WORDS, (2, 601), device=self.device)
        labels[:250] = -100
        return models.Language().to(self.device), words, labels

    def _check_loss(self) -> str:
        model, *text = self._make_text()
        return self._verify(
            Job(model, text, {}, autocast=self._half), budget="min", stream_limit=2**18
        )

    def _check_scores(self) -> str:
        """DPO subtracts the two, so one product that rounds otherwise would show in its loss."""
        model, *text = self._make_text()

        def score() -> Tensor:
            return model.score(*text)

        planned = self._compile(score, budget="min", stream_limit=2**18)
        with torch.autocast(self.device.type, self._half):
            trained = planned().detach()
            with torch.no_grad():
                gap = float((planned() - trained).abs().max())
        if not gap <= 1e-5:
            raise Mismatch(f"the log-probabilities differ by {gap:.1e}")
        return f"they differ by {gap:.1e}"

    def _takes(self, kernel: SDPBackend, is_grouped: bool) -> bool:
        sizes = ((1, heads, _LENGTH, models.WIDTH) for heads in (models.HEADS, 2))
        query, key = (self._random(*each).to(self._half).requires_grad_() for each in sizes)
        key = key if is_grouped else query
        with sdpa_kernel(kernel):
            return _torch.choose_attention(query, key, key, 0.0, True, is_grouped) == kernel

    def _check_attention(self, kernel: SDPBackend, batch: int) -> str:
        takes_masks = kernel != SDPBackend.FLASH_ATTENTION or self.device.type == "cpu"
        model = models.Attentions(takes_masks, self._takes(kernel, is_grouped=True)).to(self.device)
        is_token = torch.arange(_LENGTH, device=self.device).repeat(batch, 1) < _LENGTH - 30
        job = Job(model, [self._random(batch, _LENGTH, 32), is_token], {}, autocast=self._half)
        with sdpa_kernel(kernel):
            return self._verify(job, budget="min", stream_limit=2**14)

    def _check_pinned(self) -> str:
        if faults := pinned.Host(self._target).find_faults():
            raise Mismatch("; ".join(f"{use}, it {fault}" for use, fault in faults.items()))
        return "as on the device"

    def _check_saved_on_host(self) -> str:
        model, x = models.make_deep().to(self.device), self._random(2001, 96)
        job = Job(model, [x], {}, lambda y: y.square().mean())
        summary = self._verify(job, budget="min", host_budget=2**26, stream_limit=0)
        if not plans()[-1].host_bytes:
            raise Mismatch("the plan moved nothing to the host")
        return summary

    def _check_offload(self) -> str:
        model, x = models.make_deep().to(self.device), self._random(201, 96)
        start, twin = nn.utils.parameters_to_vector(model.parameters()), copy.deepcopy(model)
        optimizer, other = (torch.optim.AdamW(m.parameters(), eps=1e-4) for m in (model, twin))
        options: dict[str, Any] = {"host_budget": "64MiB", "target": self.options.target}
        step = train_step(twin, other, loss=torch.sum, offload=("optimizer", "weights"), **options)
        for _ in range(3):
            model(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            step(x)
            torch.save((twin.state_dict(), other.state_dict()), file := io.BytesIO())
            weights, state = torch.load(io.BytesIO(file.getvalue()))
            twin.load_state_dict(weights)
            other.load_state_dict(state)
        want, got = (nn.utils.parameters_to_vector(m.parameters()).detach() for m in (model, twin))
        error = float((got - want).norm() / (want - start.detach()).norm())
        if not error < 1e-2:
            raise Mismatch(f"after three steps, the update is off by {error:.1e}")
        return f"the update is off by {error:.1e}"
