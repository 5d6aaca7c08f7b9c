"""What each rank runs for test_distributed.py: trainers with and without `attach`.

The arguments are a folder for the findings, and the jobs as JSON: see `Job`.
"""

import itertools
import json
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

import accelerate
import peft
import torch
import torch.distributed as dist
import transformers as hf
from torch.distributed.tensor import DTensor

import lowtide
from bench.harness.trainers import list_losses, make_trainer


class Job(NamedTuple):
    model: str  # A folder with the model and its tokenizer.
    kind: str = "sft"
    settings: dict[str, Any] | None = None
    budgets: tuple[str, str] = ("lean", "min")  # By rank.
    steps: int = 4
    longest: int = 384
    lora: bool = False
    resumes: bool = False


def allow_fsdp_on_a_cpu():
    """Accelerate shards only on accelerators, though nothing that it then does needs one."""
    state, begin = accelerate.state.AcceleratorState, accelerate.state.AcceleratorState.__init__

    def initialize(self, *args, fsdp_plugin=None, **kwargs):
        begin(self, *args, **kwargs)
        if fsdp_plugin := fsdp_plugin or vars(self).get("fsdp_plugin"):
            self.distributed_type, self.fsdp_plugin = accelerate.DistributedType.FSDP, fsdp_plugin
            if self.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(self.mixed_precision)

    state.__init__ = initialize


class Observer(hf.TrainerCallback):
    """Of each step: the most bytes that it allocates, and its collectives in order."""

    def __init__(self):
        self.peaks, self.collectives = [], []

    def on_step_begin(self, args, state, control, **_):
        self._profile = torch.profiler.profile(profile_memory=True)
        if state.global_step >= state.max_steps - 2:  # Tracing under the profiler is slow.
            self._profile.start()

    def on_pre_optimizer_step(self, args, state, control, **_):
        if state.global_step < state.max_steps - 2:
            return
        self._profile.stop()
        events = sorted(self._profile.profiler.kineto_results.events(), key=lambda e: e.start_ns())
        changes = (event.nbytes() for event in events if event.name() == "[memory]")
        self.peaks.append(max(itertools.accumulate(changes, initial=0)))
        self.collectives.append([e.name() for e in events if e.name().startswith("c10d::")])


def train(job, folder, attaches, checkpoint=None):
    accelerate.state.AcceleratorState._reset_state()
    os.environ.pop("ACCELERATE_USE_FSDP", None)  # An earlier trainer leaves it there.
    torch.manual_seed(0)
    settings = {"ddp_backend": "gloo", "adam_epsilon": 0.1, "learning_rate": 0.02}
    settings |= job.settings or {}
    if job.lora:
        settings["peft_config"] = peft.LoraConfig(target_modules="all-linear")
    if job.resumes:
        settings |= {"save_strategy": "steps", "save_steps": job.steps // 2}
    trainer = make_trainer(job.kind, job.model, str(folder), job.steps, job.longest, **settings)
    if job.resumes:
        trainer.eval_dataset = trainer.train_dataset.select(range(4))
        trainer.args.eval_strategy, trainer.args.eval_steps = "steps", job.steps // 2
    if attaches:
        lowtide.attach(trainer, budget=job.budgets[dist.get_rank()])
    trainer.add_callback(observer := Observer())
    trainer.train(resume_from_checkpoint=checkpoint)
    weights = (w.full_tensor() if isinstance(w, DTensor) else w for w in trainer.model.parameters())
    return torch.cat([weight.detach().float().flatten() for weight in weights]), {
        "losses": list_losses(trainer),
        "evaluations": [e["eval_loss"] for e in trainer.state.log_history if "eval_loss" in e],
        "wrapper": type(trainer.model_wrapped).__name__,
        "peak": max(observer.peaks),
        "collectives": observer.collectives,
    }


def compare(job, folder):
    torch.compiler.reset()
    earlier = len(lowtide.plans())
    want, eager = train(job, folder / "eager", attaches=False)
    got, planned = train(job, folder / "planned", attaches=True)
    plans = lowtide.plans()[earlier:]
    found = {"eager": eager, "planned": planned, "shares": [plan.planned_share for plan in plans]}
    found["error"] = (got - want).abs().max().item()
    if job.resumes:
        checkpoint = folder / "planned" / f"checkpoint-{job.steps // 2}"
        resumed, _ = train(job, folder / "resumed", True, str(checkpoint))
        found["error"] = max(found["error"], (resumed - want).abs().max().item())
    return found


if __name__ == "__main__":
    dist.init_process_group("gloo")
    allow_fsdp_on_a_cpu()
    output, jobs = Path(sys.argv[1]), json.loads(sys.argv[2])
    found = {}
    for name, job in jobs.items():
        found[name] = compare(Job(**job), output / name)
        (output / f"{dist.get_rank()}.json").write_text(json.dumps(found))
    dist.destroy_process_group()
