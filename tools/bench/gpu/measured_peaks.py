"""Compare the peaks that others have measured on real GPUs with Lowtide's prediction for eager.

    tools/run python -m bench.gpu.measured_peaks FOLDER

The folder has the `steps.csv` that `cost_model.py` describes. Its rows with a peak are in bf16,
with a checkpoint on each layer and AdamW with foreach. The exit status is 1 if one is over 8% off.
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

from bench.gpu.measured_steps import CONFIGS
from bench.harness.tables import Table
from lowtide._fit import hub
from lowtide._fit.recipe import Recipe

MOST_ERROR = 0.08


def predict_gib(row: Mapping[str, str]) -> float:
    described = hub.describe(CONFIGS[row["model"]]())
    quantize = "nf4" if row["tuning"] == "qlora" else None
    with torch.device("meta"):
        model = described.build(torch.bfloat16, 0, quantize)
        if row["tuning"] != "full":
            targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
            adapters = peft.LoraConfig(r=16, lora_dropout=0.1, target_modules=targets)
            model = peft.inject_adapter_in_model(adapters, model)
    recipe = Recipe(described, row["gpu"], int(row["batch"]), int(row["length"]))
    recipe._built[0, None] = model, {}
    optimizer = partial(torch.optim.AdamW, foreach=True)
    vars(recipe)["question"] = replace(recipe.question, optimizer=optimizer)
    return recipe.compare(recipe.question.answer())[1].total_bytes / 2**30


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    with (parser.parse_args().folder / "steps.csv").open() as file:
        rows = [r for r in csv.DictReader(file) if r["peak_gib"] and r["kernels"] == "eager"]
    table = Table("Model", "Tuning", "Batch", "Measured, GiB", "Predicted", "Error")
    errors = []
    for row in rows:
        predicted = predict_gib(row)
        errors.append(predicted / float(row["peak_gib"]) - 1)
        cells = (row[name] for name in ("model", "tuning", "batch", "peak_gib"))
        table.add(*cells, f"{predicted:.2f}", f"{errors[-1]:+.1%}")
    table.print()
    return int(max(map(abs, errors)) > MOST_ERROR)


if __name__ == "__main__":
    sys.exit(main())
