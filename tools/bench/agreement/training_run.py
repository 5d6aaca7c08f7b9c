"""One small training run with any mix of features, in eager or under Lowtide."""

import contextlib
import functools
import io
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn, optim
from torch.utils.checkpoint import checkpoint

import lowtide
from bench.harness import allocations
from lowtide._torch.dynamo import without_dynamo

Run = dict[str, Any]  # A value for each of `FEATURES`.

# The first value of each is the plainest.
FEATURES: dict[str, tuple[Any, ...]] = {
    "driver": ("compile", "train_step"),
    "budget": ("auto", "lean", "min", "4MiB"),
    "rows": (8, 2048),
    "optimizer": ("sgd", "adamw", "rmsprop", "own", "clips itself", "clips itself later"),
    "schedule": (None, "warm-up", "cosine"),
    "accumulate": (1, 2),
    "clip": (None, 0.05),
    "scaler": (False, True),
    "offload": (None, ("optimizer",), ("optimizer", "weights")),
    "ranks": (1, 2),
    "checkpoint": (None, "inside", "inside, reentrant", "around", "around, reentrant"),
    "hook": (None, "weights", "activation", "saved tensors"),
    "second loss": (None, "never", "sometimes"),
    "carried": (None, "memory", "batch norm"),
    "graph break": (False, True),
    "dropout": (False, True),
    "shapes": ("fixed", "changing"),
    "freezing": (None, "thaws", "freezes"),
    "kept output": (False, True),
    "evaluation": (False, True),
    "resumes": (False, True),
}
_WIDTH, _UPDATES, _TURN = 64, 4, 2  # At update `_TURN`, a run thaws, freezes or resumes.


def is_possible(run: Run) -> bool:
    """`train_step` refuses some offloads by name, and eager DDP some reentrant checkpoints."""
    is_refused = run["scaler"] or run["optimizer"].startswith("clips")
    if run["offload"] and run["driver"] == "train_step" and is_refused:
        return False
    return not (run["ranks"] == 2 and _has_idle(run) and "reentrant" in (run["checkpoint"] or ""))


def is_predictable(run: Run) -> bool:
    """Whether `lowtide.plan` is told all that decides the run's memory."""
    is_kept = run["kept output"] and run["driver"] == "compile"
    untold = is_kept, run["shapes"] != "fixed", run["hook"] == "saved tensors", run["second loss"]
    is_apart = run["offload"] or run["ranks"] > 1 or (run["checkpoint"] or "").startswith("around")
    return not any(untold) and not is_apart


def _has_idle(run: Run) -> bool:
    return bool(run["second loss"] or run["freezing"])


class Own(optim.Optimizer):
    """From its step `clips_from` on, it clips the gradients by their global norm."""

    def __init__(self, weights: Any, clips_from: float) -> None:
        super().__init__(weights, {"lr": 0.1, "clips_from": clips_from})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        [group] = self.param_groups
        weights = [weight for weight in group["params"] if weight.grad is not None]
        if any(self.state[w].get("count", 0) >= group["clips_from"] for w in weights):
            nn.utils.clip_grad_norm_(weights, 0.02)
        for weight in weights:
            state = self.state[weight]
            state["count"] = state.get("count", 0) + 1
            mean = state.setdefault("mean", torch.zeros_like(weight))
            weight.sub_(mean.lerp_(weight.grad, 0.5), alpha=group["lr"])


_OPTIMIZERS: dict[str, Callable[..., optim.Optimizer]] = {
    "sgd": functools.partial(optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.01),
    "adamw": functools.partial(optim.AdamW, lr=0.01, eps=1e-3),
    "rmsprop": functools.partial(optim.RMSprop, lr=0.001, eps=1e-3),
    "own": functools.partial(Own, clips_from=torch.inf),
    "clips itself": functools.partial(Own, clips_from=0),
    "clips itself later": functools.partial(Own, clips_from=_TURN),
}


class Model(nn.Module):
    memory: Tensor

    def __init__(self, run: Run, compile: Callable[[Any], Any]) -> None:
        super().__init__()
        self.run, self.calls = run, 0
        self.first, self.middle, self.last = (nn.Linear(_WIDTH, _WIDTH, n == 1) for n in range(3))
        self.head = nn.Linear(_WIDTH, _WIDTH, False) if run["second loss"] else None
        self.norm = nn.BatchNorm1d(_WIDTH) if run["carried"] == "batch norm" else nn.Identity()
        self.register_buffer("memory", torch.zeros(_WIDTH))
        self.planned_block = compile(self.block)

    def block(self, x: Tensor) -> Tensor:
        y = self.middle(x).tanh()
        return x + (nn.functional.dropout(y, 0.2, self.training) if self.run["dropout"] else y)

    @without_dynamo
    def around(self, x: Tensor) -> Any:
        is_reentrant = "reentrant" in self.run["checkpoint"]
        return checkpoint(self.planned_block, x, use_reentrant=is_reentrant)

    @without_dynamo
    def in_eager(self, x: Tensor) -> None:
        self.calls += 1
        if self.run["hook"] == "activation" and x.requires_grad:
            x.register_hook(self.scale)

    def scale(self, gradient: Tensor) -> Tensor:
        """A hook that reads a weight. DDP calls it with None for an idle one, in eager too."""
        if gradient is None and self.run["ranks"] > 1:
            return gradient
        return gradient * (1 + 10 * self.last.weight[0, 0])

    def forward(self, x: Tensor, labelled: Tensor) -> tuple[Tensor, Tensor | None, Any]:
        x, kind = self.norm(self.first(x)), self.run["checkpoint"] or ""
        if self.run["carried"] == "memory":
            x = x + self.memory
            self.memory = x.detach().mean(0)
        if self.run["graph break"] or self.run["hook"] == "activation":
            self.in_eager(x)
        if kind.startswith("inside"):
            x = checkpoint(self.block, x, use_reentrant="reentrant" in kind)
        else:
            x = self.around(x) if kind else self.block(x)
        scores = self.last(x)
        first, kept = (scores - 1).square().mean(), scores if self.run["kept output"] else None
        if self.head is None:
            return first, None, kept
        return first, (self.head(x).square().mean(1) * labelled).sum() / labelled.sum(), kept


@without_dynamo
def _choose_loss(losses: tuple[Tensor, ...], labelled: Tensor) -> Tensor:
    """Without labels, the second loss is 0 / 0."""
    return losses[0] + losses[1] if labelled.any() else losses[0].clone()


def _get_loss(outputs: Any) -> Any:
    return outputs[0]


class Job:
    """All that a script makes before its loop."""

    def __init__(self, run: Run, is_planned: bool) -> None:
        self.run, self.waiting = run, 0
        options = {"budget": run["budget"], "rng": "eager"}
        options |= {"target": "emulated-cuda", "host_budget": "64MiB"} if run["offload"] else {}

        def compile(function: Any) -> Any:
            return (
                torch.compile(function, backend="lowtide", options=options)
                if is_planned
                else function
            )

        self.model = model = Model(run, compile)
        for weight in model.parameters() if run["hook"] == "weights" else ():
            weight.register_hook(model.scale)
        called: Any = model
        if run["ranks"] > 1:
            called = nn.parallel.DistributedDataParallel(
                model, find_unused_parameters=_has_idle(run)
            )
        self.optimizer = optimizer = _OPTIMIZERS[run["optimizer"]](model.parameters())
        self.scaler = torch.amp.GradScaler("cpu", 2.0**10, growth_interval=2, enabled=run["scaler"])
        self.schedule: Any = optim.lr_scheduler.LambdaLR(optimizer, self.find_rate)

        def find_loss(x: Tensor, labelled: Tensor, weight: Tensor) -> Any:
            losses = called(x, labelled)
            loss = _choose_loss(losses, labelled) if run["second loss"] else losses[0]
            return weight * loss, losses[2]

        self.plain, self.find_loss, self.evaluate = find_loss, compile(find_loss), compile(model)
        self.step: Callable[..., Tensor] = self.step_by_hand
        if is_planned and run["driver"] == "train_step":
            more = {"accumulate": run["accumulate"], "max_grad_norm": run["clip"]}
            more |= {"scaler": self.scaler, "offload": run["offload"] or ()}
            self.step = lowtide.train_step(find_loss, optimizer, loss=_get_loss, **options, **more)

    def predict(self, *batch: Tensor) -> lowtide.Plan:
        """For a run on the host."""
        run = self.run
        more = {"accumulate": run["accumulate"], "max_grad_norm": run["clip"]}
        more |= {"budget": run["budget"], "train_step": run["driver"] == "train_step"}
        more |= {"loss": _get_loss, "optimizer": self.optimizer, "device": "cpu", "rng": "eager"}
        return lowtide.plan(self.plain, batch, **more)

    def count_state(self) -> int:
        states = (value for state in self.optimizer.state.values() for value in state.values())
        return sum(value.nbytes for value in states if torch.is_tensor(value))

    def find_rate(self, update: int) -> float:
        rates = {"warm-up": (0, 0.5, 1, 1, 1), "cosine": (1, 0.85, 0.5, 0.15, 0)}
        return rates[self.run["schedule"]][update] if self.run["schedule"] else 1

    def step_by_hand(self, *batch: Tensor) -> Tensor:
        outputs = self.find_loss(*batch)
        loss: Tensor = outputs[0]
        self.scaler.scale(loss / self.run["accumulate"]).backward()
        self.waiting = (self.waiting + 1) % self.run["accumulate"]
        if not self.waiting:
            if self.run["clip"]:
                self.scaler.unscale_(self.optimizer)
                nn.utils.clip_grad_norm_(self.model.parameters(), self.run["clip"])
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()
        return loss.detach()

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda x: [x.detach().clone()], lambda x: x[0]
        )
        with hooks if self.run["hook"] == "saved tensors" else contextlib.nullcontext():
            yield

    def save(self) -> list[Any]:
        owners: tuple[Any, ...] = self.model, self.optimizer, self.scaler, self.schedule
        torch.save([owner.state_dict() for owner in owners], file := io.BytesIO())
        return list(torch.load(io.BytesIO(file.getvalue())))

    def load(self, saved: list[Any]) -> None:
        owners: tuple[Any, ...] = self.model, self.optimizer, self.scaler, self.schedule
        for owner, state in zip(owners, saved, strict=True):
            owner.load_state_dict(state)


class Outcome(NamedTuple):
    results: dict[str, Any]  # Everything that the run leaves behind.
    peaks: list[int]  # Of each call, without the state that the optimizer makes in it.
    predict: Callable[[], lowtide.Plan]  # For the last call.


def train(run: Run, seed: int, rank: int, is_planned: bool) -> Outcome:
    torch.manual_seed(seed)
    job, losses, peaks = Job(run, is_planned), [], []
    start = {name: weight.detach().clone() for name, weight in job.model.named_parameters()}
    data = torch.Generator().manual_seed(2 * seed + rank)
    for update in range(_UPDATES):
        if run["resumes"] and update == _TURN:
            saved, job = job.save(), Job(run, is_planned)
            job.load(saved)
        is_frozen = run["freezing"] == ("thaws" if update < _TURN else "freezes")
        job.model.middle.weight.requires_grad_(not is_frozen)
        for call in range(run["accumulate"]):
            rows = run["rows"] + (3 * update + call) % 5 * (run["shapes"] == "changing")
            has_labels = run["second loss"] == "sometimes" and (update + call + seed) % 2 == 0
            x, labelled = torch.randn(rows, _WIDTH, generator=data), torch.ones(rows) * has_labels
            overflows = run["scaler"] and update == 1
            batch = x, labelled, torch.tensor(torch.inf if overflows else 1.0)
            state = job.count_state()
            with job.hooked(), allocations.recording() as events:
                losses.append(job.step(*batch))
            peaks.append(allocations.peak(events) - (job.count_state() - state))
        job.schedule.step()
        if run["evaluation"]:
            job.model.eval()
            with torch.no_grad():
                losses.append(job.evaluate(torch.ones(4, _WIDTH), torch.ones(4))[0])
            job.model.train()
    weights, optimizer, scaler, _ = job.save()
    results = {
        "losses": torch.stack(losses),
        "updates": {name: weights.pop(name) - before for name, before in start.items()},
        "buffers": dict(weights),
        "optimizer": {k: v for k, v in optimizer["state"].items() if v},
        "scale": scaler.get("scale"),
        "calls": job.model.calls,
        "gradients left": [weight.grad is not None for weight in job.model.parameters()],
        "random state": torch.rand(()),
    }
    return Outcome(results, peaks, functools.partial(job.predict, *batch))
