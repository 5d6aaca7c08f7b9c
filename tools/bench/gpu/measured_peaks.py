"""Compare the peaks that others have measured on real GPUs with Lowtide's prediction for eager.

    tools/run python -m bench.gpu.measured_peaks FOLDER

The folder has the `steps.csv` that `cost_model.py` describes. Its rows with a peak are in bf16,
with a checkpoint on each layer and AdamW with foreach. Its `ranks.csv` has the same steps under
FSDP, with a column `ranks`, and the batch and the peak of one rank.

Those ranks ran transformers 4.45, which put each reentrant checkpoint around FSDP's wrapper. A
frozen layer's input and the gradient of that then stayed until backward ended. Today's libraries
free both. Each expert was also a linear layer, which bitsandbytes packed, and today's stacks stay
unpacked. `lowtide fit` is for today's libraries, and the column "As run" allows for both changes.
The exit status is 1 if that column is over 10% off.
"""

import argparse
import csv
import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import peft
import torch
import transformers as hf

from bench.gpu.measured_steps import CONFIGS
from bench.harness.tables import Table
from lowtide._fit import comparison, eager, hub
from lowtide._fit.recipe import Built, Recipe

MOST_ERROR = 0.10
MODELS = CONFIGS | {
    "mixtral-8x7b": hf.MixtralConfig,
    "llama-2-70b": partial(
        hf.LlamaConfig,
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=80,
        num_attention_heads=64,
        num_key_value_heads=8,
    ),
}


def predict_gib(row: Mapping[str, str]) -> tuple[float, float]:
    """For today's libraries, and for those of the measurement."""
    described = hub.describe(MODELS[row["model"]]())
    quantize = "nf4" if row["tuning"] == "qlora" else None
    with torch.device("meta"):
        model = described.build(torch.bfloat16, 0, quantize)
        if row["tuning"] != "full":
            targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
            adapters = peft.LoraConfig(r=16, lora_dropout=0.1, target_modules=targets)
            model = peft.inject_adapter_in_model(adapters, model)
    recipe = Recipe(described, row["gpu"], int(row["batch"]), int(row["length"]))
    if "ranks" in row:
        recipe = replace(recipe, ranks=int(row["ranks"]), parallel="fsdp")
    recipe._built[0, None, False] = Built(model, None, {})
    optimizer = partial(torch.optim.AdamW, foreach=True)
    vars(recipe)["question"] = replace(recipe.question, optimizer=optimizer)
    total = comparison.compare(recipe, recipe.question.answer())[1].total_bytes
    more = count_retained(recipe) if "ranks" in row and row["tuning"] != "full" else 0
    more -= count_unpacked(recipe) if quantize else 0
    return total / 2**30, (total + more) / 2**30


def count_unpacked(recipe: Recipe) -> int:
    """What packed experts save a rank, in its share and in the two layers that it gathers."""
    stacked, layers = hub.count_stacked_bytes(recipe.module), len(hub.find_layers(recipe.module))
    held, scales = stacked / recipe.ranks + 2 * stacked / layers, stacked / 2 / 64
    return int(held * 3 / 4 - scales)


def count_retained(recipe: Recipe) -> int:
    """What the old libraries add to the peak, which then comes in the first layer's backward."""
    config, layers = recipe.model.config, hub.find_layers(recipe.module)
    [call] = recipe.question.graphs._calls
    step = eager.predict_step(call.compiled, layers)
    in_first_layer = max(step.profile[-(2 * len(step.profile) // 3) // len(layers) :])
    hidden = recipe.batch * recipe.length * config.hidden_size * torch.bfloat16.itemsize
    return int(max(in_first_layer + 2 * (len(layers) - 1) * hidden - step.peak, 0))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder, rows = parser.parse_args().folder, list[dict[str, str]]()
    for name in "steps.csv", "ranks.csv":
        with (folder / name).open() as file:
            rows += csv.DictReader(file)
    rows = [row for row in rows if row["peak_gib"] and row.get("kernels", "eager") == "eager"]
    table = Table(
        "Model", "Tuning", "Ranks", "Batch", "Measured, GiB", "Predicted", "Error", "As run"
    )
    errors = []
    for row in rows:
        (predicted, as_run), measured = predict_gib(row), float(row["peak_gib"])
        errors.append(as_run / measured - 1)
        cells = (row.get(name, 1) for name in ("model", "tuning", "ranks", "batch", "peak_gib"))
        table.add(
            *cells, f"{predicted:.2f}", f"{predicted / measured - 1:+.1%}", f"{errors[-1]:+.1%}"
        )
    table.print()
    return int(max(map(abs, errors)) > MOST_ERROR)


if __name__ == "__main__":
    sys.exit(main())
