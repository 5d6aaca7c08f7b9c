"""Hold `lowtide fit` to runs on the dry GPU, for architectures at their published sizes.

    tools/run python -m bench.gpu.published [ARCHITECTURE ...] [--layers N]

Each trains two steps with a fused AdamW, in bf16: in eager, with the library's checkpoints,
and under Lowtide at `auto`. The predictions are made in another process, which sees no GPU. The
cells are the prediction over what the run allocates. The exit status is 1 if one is off by over 3%.
"""

import argparse
import contextlib
import gc
import json
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch

from bench.harness import dry_gpu
from bench.harness.configs import PUBLISHED
from bench.harness.tables import Table
from lowtide._fit import comparison, hub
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


def find_sizes(described: hub.Model) -> tuple[int, int]:
    batch, length = SIZES[described.unit]
    return batch, min(length, (described.longest or 2 * length) // 2)


def predict(described: hub.Model) -> dict[str, int]:
    recipe = Recipe(described, f"{AMPLE}", *find_sizes(described))
    rows = comparison.compare(recipe, recipe.question.answer())
    weights = sum(weight.numel() for weight in recipe.module.parameters())
    return {row.name: row.total_bytes for row in rows} | {"weights": weights}


def train(described: hub.Model) -> dict[str, int]:
    with torch.device("cuda"):
        model: Any = described.build(torch.bfloat16, 0, None)
        inputs = described.make_batch(*find_sizes(described), torch.bfloat16)

    def find_loss() -> torch.Tensor:
        return described.loss(model(**inputs))

    ran = {"Lowtide, auto": measure(model, torch.compile(find_loss, backend="lowtide"))}
    ran["Eager"] = measure(model, find_loss)
    with contextlib.suppress(ValueError):  # Some have no checkpoints.
        model.gradient_checkpointing_enable()
        ran["Eager, a checkpoint on each layer"] = measure(model, find_loss)
    return ran


def attempt(action: Callable[[hub.Model], dict[str, int]], name: str, layers: int | None) -> Any:
    """Its figures, or the text of its error."""
    torch.compiler.reset()
    gc.collect()
    try:
        with warnings.catch_warnings(action="ignore"):
            return action(read(name, layers))
    except Exception as error:
        return f"{type(error).__name__}: {str(error)[:300]!r}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", nargs="*", help=f"by default, {', '.join(PUBLISHED)}")
    parser.add_argument("--layers", type=int, help="at most so many, for a quicker run")
    parser.add_argument("--worker", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        with dry_gpu.capacity(AMPLE):
            print(
                json.dumps({name: attempt(train, name, args.worker[1]) for name in args.worker[0]})
            )
        return 0
    if unknown := set(args.architectures) - PUBLISHED.keys():
        parser.error(f"there is no {unknown.pop()}; choose from {', '.join(PUBLISHED)}")
    question = [args.architectures or list(PUBLISHED), args.layers]
    runs = dry_gpu.ask(80, "bench.gpu.published", question)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

    table = Table("Architecture", "Weights, billions", "Lowtide", "Eager", "With checkpoints")
    holds = True
    for name, ran in runs.items():
        found = ran if isinstance(ran, str) else attempt(predict, name, args.layers)
        if isinstance(found, str):
            table.add(name, found, "", "", "")
            holds = False
            continue
        ratios = [found[way] / size for way, size in ran.items() if way in found]
        table.add(name, f"{found['weights'] / 1e9:.2f}", *[*(f"{r:.3f}" for r in ratios), ""][:3])
        holds &= all(abs(ratio - 1) <= MOST_ERROR for ratio in ratios)
    table.print()
    return int(not holds)


if __name__ == "__main__":
    sys.exit(main())
