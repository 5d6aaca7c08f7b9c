"""TRL's trainers with their defaults, on padded batches cut from Python's own manual."""

import random
from pydoc_data.topics import topics
from typing import Any

import datasets
import trl

KINDS = ("sft", "dpo", "grpo")


def make_rows(count: int, longest: int) -> list[dict[str, str]]:
    """A prompt and two continuations, which together have up to `longest` characters."""
    text, draw = " ".join(" ".join(topics.values()).split()), random.Random(0)
    text = text.encode("ascii", "ignore").decode()

    def cut(most: int) -> str:
        start = draw.randrange(len(text) - most)
        return text[start : start + draw.randrange(most // 4, most)].strip()

    return [
        {"prompt": cut(longest // 3) + "\n"}
        | {name: cut(2 * longest // 3) for name in ("chosen", "rejected")}
        for _ in range(count)
    ]


def _reward_spaces(completions: list[str], **_: Any) -> list[float]:
    return [text.count(" ") + len(set(text)) / 10 for text in completions]


def make_trainer(kind: str, model: str, folder: str, steps: int, longest: int, **more: Any) -> Any:
    """`more` are settings of its config, or `peft_config`."""
    rows, given = make_rows(8 * steps, longest), {"peft_config": more.pop("peft_config", None)}
    settings = {"max_steps": steps, "logging_steps": 1, "save_strategy": "no", "use_cpu": True}
    settings |= {"report_to": "none", "disable_tqdm": True} | more
    if kind == "sft":
        rows = [{"text": row["prompt"] + row["chosen"]} for row in rows]
    if kind == "grpo":
        rows = [{"prompt": row["prompt"]} for row in rows]
        settings = {"max_completion_length": longest // 8} | settings
        given["reward_funcs"] = _reward_spaces
    config, data = getattr(trl, f"{kind.upper()}Config"), datasets.Dataset.from_list(rows)
    trainer = getattr(trl, f"{kind.upper()}Trainer")
    return trainer(model=model, args=config(folder, **settings), train_dataset=data, **given)


def list_losses(trainer: Any) -> list[float]:
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
