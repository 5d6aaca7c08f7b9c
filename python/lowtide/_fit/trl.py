"""The steps of TRL's trainers, written so that they can be traced without TRL.

Each scores tokens with a head that never holds all the logits, and makes its loss of those scores
outside the graph. DPO also scores with a reference model, and GRPO generates between its steps.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lowtide._toolchain.targets import Target
from lowtide._torch import tracer
from lowtide._trace import fake_run

TASKS = ("sft", "dpo", "grpo")
MAX_GRAD_NORM = 1.0
_TILE_ROWS, _TILE_COLUMNS = 4096, 32768  # Of the logits that its head holds at one time.
_COMPLETION = 512  # The tokens that GRPO generates.


def choose_autocast(target: Target) -> str:
    """TRL's default is bf16, which an older card lacks."""
    return "fp16" if target.gpu and target.gpu.architecture < 80 else "bf16"


def prepare(model: nn.Module, task: str, is_packed: bool, autocast: str) -> None:
    """Change the model as the trainer does."""
    for weight in model.parameters() if is_packed and autocast == "bf16" else ():
        weight.data = weight.data.bfloat16() if weight.requires_grad else weight.data
    for module in model.modules() if task == "dpo" else ():
        if isinstance(module, nn.Dropout):
            module.p = 0


def count_completion(text_tokens: int) -> int:
    """The rest of a sample of GRPO's is its prompt."""
    return max(min(_COMPLETION, text_tokens // 2), 1)


def step(model: Any, reference: Any, scored: int, **batch: Tensor) -> tuple[Tensor, ...]:
    """The log-probabilities of the last `scored` tokens of each sample."""
    return _score_with_each(model, reference, scored, batch)  # type: ignore[no-any-return]


@torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
def _score_with_each(model: Any, reference: Any, scored: int, batch: dict[str, Tensor]) -> Any:
    """As under `attach`, each call of a model is compiled apart."""
    scores = _score(model, scored, batch)
    if reference is None:
        return (scores,)
    with torch.no_grad():
        return scores, _score(reference, scored, batch)


def _score(model: Any, scored: int, batch: dict[str, Tensor]) -> Tensor:
    hidden = model.base_model(**batch, use_cache=False).last_hidden_state[:, -scored - 1 : -1]
    rows, head = hidden.flatten(0, 1), model.get_output_embeddings()
    targets = batch["input_ids"][:, -scored:].flatten()
    with tracer.tiled_in_eager(_TILE_ROWS * _TILE_COLUMNS):
        logs = F.linear(rows, head.weight, head.bias).float().log_softmax(-1)
        scores = -F.nll_loss(logs, targets, reduction="none")
    return scores.view(-1, scored)


def count_head_bytes(model: Any, rows: int) -> int:
    """What the head's backward holds: a tile, and each gradient in fp32 and in its own type."""
    weight = model.get_output_embeddings().weight
    size, half = weight.element_size(), torch.bfloat16.itemsize
    each = torch.float32.itemsize + (size if weight.dtype is not torch.float32 else 0)
    gradients = rows * weight.shape[1] + (weight.numel() if weight.requires_grad else 0)
    return int(min(rows, _TILE_ROWS) * _TILE_COLUMNS * half + each * gradients)


def count_generation_bytes(
    model: nn.Module,
    prompts: dict[str, Tensor],
    length: int,
    target: Target,
    autocast: torch.dtype | None,
) -> int:
    """The peak of reading the prompts, or the cache of keys and values once it has `length`."""
    ran = fake_run.run(target, _read_prompts, (model, prompts), autocast)
    return max(ran.peak_bytes, ran.held_bytes * length // prompts["input_ids"].shape[1])


def _read_prompts(model: Any, prompts: dict[str, Tensor]) -> Any:
    output = model.eval().base_model(**prompts, use_cache=True)
    return [value for value in output.values() if not isinstance(value, Tensor)]
