"""Give Lowtide the memory of a version that is cut by hand, and compare their times on the CPU.

    tools/run python -m bench.memory.by_hand [JOB ...]

The exit status is 1 if Lowtide holds more, or is much slower.
"""

import argparse
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import lowtide
from bench.harness import allocations, clock
from bench.harness.tables import Table

MIB = 2**20
MOST_SLOWDOWN = 1.2


class Job(NamedTuple):
    """One loss in two forms. That by hand runs its own backward."""

    model: nn.Module
    loss: Callable[[], Tensor]
    by_hand: Callable[[], object]


def again(function: Callable[..., Any], *args: Any) -> Any:
    return checkpoint(function, *args, use_reentrant=False)


def samples() -> Job:
    """A contrastive encoder with dropout, in pieces of samples."""
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 4}
    config = hf.BertConfig(vocab_size=1000, num_hidden_layers=3, **sizes)
    bert, texts = hf.BertModel(config, False).train(), torch.randint(1, 1000, (2, 512, 64)).unbind()

    def embed(ids: Tensor) -> Tensor:
        return F.normalize(bert(input_ids=ids).last_hidden_state.mean(1))

    def score(queries: Tensor, documents: Tensor) -> Tensor:
        return F.cross_entropy(20 * queries @ documents.T, torch.arange(len(queries)))

    def by_hand() -> None:
        score(*(torch.cat([again(embed, part) for part in t.split(16)]) for t in texts)).backward()

    return Job(bert, lambda: score(*map(embed, texts)), by_hand)


def edges() -> Job:
    """Three rounds of messages, in pieces of edges."""
    layers = (nn.Sequential(nn.Linear(128, 64), nn.SiLU(), nn.Linear(64, 64)) for _ in range(3))
    model, features = nn.ModuleList(layers), torch.randn(8000, 64)
    sources, targets = torch.randint(8000, (2, 400_000))

    def send(net: nn.Module, x: Tensor, source: Tensor, target: Tensor) -> Tensor:
        messages = net(torch.cat([x.index_select(0, target), x.index_select(0, source)], 1))
        return torch.zeros_like(x).scatter_add(0, target[:, None].expand_as(messages), messages)

    def in_pieces(net: nn.Module, x: Tensor, *ends: Tensor) -> Any:
        pieces = zip(*(end.chunk(64) for end in ends), strict=True)
        return sum(again(send, net, x, *piece) for piece in pieces)

    def loss(step: Callable[..., Tensor] = send) -> Tensor:
        x = features
        for net in model:
            x = F.silu(step(net, x, sources, targets))
        return x.square().mean()

    return Job(model, loss, lambda: loss(in_pieces).backward())


def space() -> Job:
    """A decoder of one image, in strips with two latent rows around each."""
    model = nn.ModuleList(nn.Conv2d(32, 32 if n < 6 else 3, 3, padding=1) for n in range(7))
    latents, image = torch.randn(1, 32, 256, 256), torch.randn(1, 3, 1024, 1024)

    def act(x: Tensor) -> Tensor:
        return F.silu(x * torch.rsqrt(x.square().mean(1, keepdim=True) + 1e-6))

    def decode(z: Tensor) -> Any:
        x = F.interpolate(z, scale_factor=4.0)
        for first in (0, 2, 4):
            x = x + model[first + 1](act(model[first](act(x))))
        return model[6](act(x))

    def strip(low: int, high: int) -> Any:
        start = max(low - 2, 0)
        made = decode(latents[:, :, start : high + 2])[:, :, 4 * (low - start) : 4 * (high - start)]
        return (made - image[:, :, 4 * low : 4 * high]).square().sum()

    def by_hand() -> None:
        torch.stack([again(strip, low, low + 8) for low in range(0, 256, 8)]).sum().backward()

    return Job(model, lambda: (decode(latents) - image).square().sum(), by_hand)


def experts() -> Job:
    """Experts in a Python loop, with a checkpoint on each block."""
    model, tokens = nn.ModuleList(), torch.randn(4096, 64)
    for _ in range(4):
        nets = (nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)) for _ in range(8))
        model.append(nn.ModuleList([nn.Linear(64, 8), nn.ModuleList(nets)]))

    def route(block: Any, x: Tensor) -> Tensor:
        (weights, choices), total = block[0](x).softmax(-1).topk(2), x
        for number, expert in enumerate(block[1]):
            rows, places = torch.where(choices == number)
            total = total.index_add(0, rows, expert(x[rows]) * weights[rows, places, None])
        return total

    def loss(is_checkpointed: bool = False) -> Tensor:
        x = tokens
        for block in model:
            x = again(route, block, x) if is_checkpointed else route(block, x)
        return x.square().mean()

    return Job(model, loss, lambda: loss(is_checkpointed=True).backward())


def time() -> Job:
    """An LSTM over 1,000 steps, in stretches of 50."""
    model = nn.ModuleList([nn.LSTM(64, 64, 3, batch_first=True), nn.Linear(64, 8)])
    sequence = torch.randn(16, 1000, 64)

    def stretch(x: Tensor, state: Any) -> tuple[Tensor, Any]:
        made, state = model[0](x, state)
        return model[1](made).square().sum(), state

    def by_hand() -> None:
        terms, state = [], None
        for part in sequence.split(50, 1):
            term, state = again(stretch, part, state)
            terms.append(term)
        torch.stack(terms).sum().backward()

    return Job(model, lambda: stretch(sequence, None)[0], by_hand)


def derivatives() -> Job:
    """The residual of Burgers' equation, with a backward for each piece of the points."""
    hidden = (m for n in (2, 128, 128, 128, 128) for m in (nn.Linear(n, 128), nn.Tanh()))
    net, points = nn.Sequential(*hidden, nn.Linear(128, 1)), torch.rand(16384, 2).requires_grad_()

    def residual(x: Tensor) -> Any:
        u = net(x)
        (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
        (bend,) = torch.autograd.grad(slope[:, 0].sum(), x, create_graph=True)
        return (slope[:, 1] + u[:, 0] * slope[:, 0] - 0.01 * bend[:, 0]).square().sum()

    def by_hand() -> None:
        for part in points.detach().chunk(32):
            residual(part.requires_grad_()).backward()

    return Job(net, lambda: residual(points), by_hand)


JOBS = {job.__name__: job for job in (samples, edges, space, experts, time, derivatives)}


def measure(model: nn.Module, action: Callable[[], object]) -> tuple[int, float]:
    def step() -> None:
        action()
        model.zero_grad()

    step()
    return allocations.peak(allocations.record(step)), clock.seconds(step, tries=3)


def compare(job: Job) -> list[tuple[int, float]]:
    """Eager, by hand, and planned. A budget also counts what the libraries hold beside a plan."""
    found = [measure(job.model, lambda: job.loss().backward()), measure(job.model, job.by_hand)]
    budget = found[1][0] + lowtide.plan(job.loss, device="cpu").library_bytes
    planned = torch.compile(job.loss, backend="lowtide", options={"budget": budget})
    return [*found, measure(job.model, lambda: planned().backward())]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*")
    names = parser.parse_args().jobs or JOBS
    if unknown := set(names) - JOBS.keys():
        parser.error(f"there is no {unknown.pop()}; choose from {', '.join(JOBS)}")
    columns = "Eager, MiB", "By hand", "Lowtide", "Time over by hand", "Time over eager"
    table, holds = Table("Job", *columns), True
    for name in names:
        torch.manual_seed(0)
        eager, hand, ours = compare(JOBS[name]())
        peaks = (f"{peak / MIB:,.1f}" for peak, _ in (eager, hand, ours))
        table.add(name, *peaks, f"{ours[1] / hand[1]:.2f}", f"{ours[1] / eager[1]:.2f}")
        holds &= ours[0] <= hand[0] and ours[1] <= MOST_SLOWDOWN * hand[1]
    table.print()
    return int(not holds)


if __name__ == "__main__":
    sys.exit(main())
