"""TRL's trainers with their defaults, on padded batches cut from Python's own manual."""

import importlib
import random
from pydoc_data.topics import topics
from typing import Any

import datasets
import transformers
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
    """`more` are settings of its config, `peft_config`, a `teacher`, or `derive` for a subclass."""
    rows: list[dict[str, Any]] = make_rows(8 * steps, longest)
    given = {"peft_config": more.pop("peft_config", None)}
    derive = more.pop("derive", lambda trainer: trainer)
    settings = {"max_steps": steps, "logging_steps": 1, "save_strategy": "no", "use_cpu": True}
    settings |= {"report_to": "none", "disable_tqdm": True} | more
    if kind == "sft":
        rows = [{"text": row["prompt"] + row["chosen"]} for row in rows]
    if kind == "kto":
        rows = [
            {"prompt": row["prompt"], "completion": row["chosen"], "label": index % 2 == 0}
            for index, row in enumerate(rows)
        ]
    if kind == "gkd":
        roles = {"user": "prompt", "assistant": "chosen"}.items()
        rows = [{"messages": [{"role": r, "content": row[n]} for r, n in roles]} for row in rows]
        settings = {"max_new_tokens": longest // 8} | settings
        given["processing_class"] = transformers.AutoTokenizer.from_pretrained(model)
    if kind in ("gkd", "distillation"):
        given["teacher_model"] = settings.pop("teacher", model)
    if kind in ("grpo", "rloo", "distillation"):
        rows = [{"prompt": row["prompt"]} for row in rows]
        settings = {"max_completion_length": longest // 8} | settings
    if kind in ("grpo", "rloo"):
        given["reward_funcs"] = _reward_spaces
    name = kind.title() if kind in ("reward", "distillation") else kind.upper()
    package = importlib.import_module("trl.experimental.gkd") if kind == "gkd" else trl
    config, data = getattr(package, f"{name}Config"), datasets.Dataset.from_list(rows)
    trainer = derive(getattr(package, f"{name}Trainer"))
    return trainer(model=model, args=config(folder, **settings), train_dataset=data, **given)


def list_losses(trainer: Any) -> list[float]:
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
