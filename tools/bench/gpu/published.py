"""Hold `lowtide fit` to runs on the dry GPU, for architectures at their published sizes.

    tools/run python -m bench.gpu.published [ARCHITECTURE ...] [--layers N]

Each trains two steps with a fused AdamW, in bf16: in eager, with the library's checkpoints,
and under Lowtide at `auto`. The cells are the prediction over what the run allocates. The exit
status is 1 if one is off by more than 3%.
"""

import argparse
import contextlib
import gc
import json
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch

from bench.harness import dry_gpu
from bench.harness.configs import PUBLISHED
from bench.harness.tables import Table
from lowtide._fit import hub
from lowtide._fit.recipe import Recipe

MOST_ERROR, AMPLE = 0.03, 2**41
SIZES = {"tokens": (2, 2048), "samples": (8, 160_000), None: (64, 1)}  # The batch and the length.


def read(name: str, layers: int | None) -> hub.Model:
    config = PUBLISHED[name]()
    text = config.get_text_config()
    if layers and getattr(text, "num_hidden_layers", 0) > layers and not hasattr(text, "depths"):
        text.num_hidden_layers = layers
    return hub.describe(config)


def measure(model: Any, find_loss: Callable[[], torch.Tensor]) -> int:
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step() -> None:
        find_loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    gc.collect()
    return dry_gpu.measure(step)[0]


def compare(name: str, layers: int | None) -> dict[str, Any]:
    described = read(name, layers)
    batch, length = SIZES[described.unit]
    length = min(length, (described.longest or 2 * length) // 2)
    recipe = Recipe(described, f"{AMPLE}", batch, length)
    rows = {row.name: row.total_bytes for row in recipe.compare(recipe.question.answer())}
    del recipe
    torch.compiler.reset()
    with torch.device("cuda"):
        model: Any = described.build(torch.bfloat16, 0, None)
        inputs = described.make_batch(batch, length, torch.bfloat16)

    def find_loss() -> torch.Tensor:
        return described.loss(model(**inputs))

    ran = {"Lowtide, auto": measure(model, torch.compile(find_loss, backend="lowtide"))}
    ran["Eager"] = measure(model, find_loss)
    with contextlib.suppress(ValueError):  # Some have no checkpoints.
        model.gradient_checkpointing_enable()
        ran["Eager, a checkpoint on each layer"] = measure(model, find_loss)
    weights = sum(weight.numel() for weight in model.parameters())
    return {"weights": weights, "ratios": [rows[k] / ran[k] for k in ran if k in rows]}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", nargs="*", help=f"by default, {', '.join(PUBLISHED)}")
    parser.add_argument("--layers", type=int, help="at most so many, for a quicker run")
    parser.add_argument("--worker", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker is None:
        if unknown := set(args.architectures) - PUBLISHED.keys():
            parser.error(f"there is no {unknown.pop()}; choose from {', '.join(PUBLISHED)}")
        question = [args.architectures or list(PUBLISHED), args.layers]
        return dry_gpu.run(80, "bench.gpu.published", question)

    table = Table("Architecture", "Weights, billions", "Lowtide", "Eager", "With checkpoints")
    holds = True
    for name in args.worker[0]:
        torch.compiler.reset()
        gc.collect()
        try:
            with dry_gpu.capacity(AMPLE), warnings.catch_warnings(action="ignore"):
                found = compare(name, args.worker[1])
        except Exception as error:
            table.add(name, f"{type(error).__name__}: {str(error)[:300]!r}", "", "", "")
            holds = False
            continue
        cells = [*(f"{ratio:.3f}" for ratio in found["ratios"]), ""][:3]
        table.add(name, f"{found['weights'] / 1e9:.2f}", *cells)
        holds &= all(abs(ratio - 1) <= MOST_ERROR for ratio in found["ratios"])
    table.print()
    return int(not holds)


if __name__ == "__main__":
    sys.exit(main())
