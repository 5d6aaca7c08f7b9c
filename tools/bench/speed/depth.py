"""How the time to the first step grows with a decoder's depth, with a cold cache.

    tools/run python -m bench.speed.depth [train_step | attach ...] [--layers 4 28]

Each figure is from a process of its own, after its imports. The processor's rates are measured
beforehand. The exit status is 1 if a target is missed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

from bench.harness.tables import Table

MOST_RATIO = 1.5
VOCABULARY, BATCH, LENGTH = 8192, 2, 128


def make_model(layers: int) -> Any:
    import transformers

    config = transformers.Qwen3Config(
        vocab_size=VOCABULARY,
        hidden_size=256,
        intermediate_size=768,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
    )
    return transformers.AutoModelForCausalLM.from_config(config).train()


def prepare_train_step(model: Any) -> Callable[[], object]:
    import torch

    import lowtide

    step = lowtide.train_step(model, torch.optim.AdamW(model.parameters()))
    tokens = torch.randint(VOCABULARY, (BATCH, LENGTH))
    return lambda: step(input_ids=tokens, labels=tokens)


def prepare_attach(model: Any) -> Callable[[], object]:
    import datasets
    import tokenizers
    import transformers
    import trl

    import lowtide

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "a": 1}, "a"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<pad>"
    )
    settings = trl.SFTConfig(
        output_dir=os.environ["LOWTIDE_CACHE_DIR"],
        use_cpu=True,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
        max_steps=1,
        per_device_train_batch_size=BATCH,
    )
    data = datasets.Dataset.from_dict({"input_ids": [[1] * LENGTH] * BATCH})
    trainer = trl.SFTTrainer(model, settings, train_dataset=data, processing_class=tokenizer)
    return lowtide.attach(trainer).train  # type: ignore[no-any-return]


WAYS = {"train_step": prepare_train_step, "attach": prepare_attach}


def time_first_step(way: str, layers: int) -> float:
    from lowtide._toolchain import calibration

    step = WAYS[way](make_model(layers))
    calibration.host_rates()
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def measure(way: str, layers: int) -> float:
    command = [sys.executable, "-m", "bench.speed.depth", way, "--worker", "--layers", str(layers)]
    with tempfile.TemporaryDirectory() as cache:
        output = subprocess.check_output(command, env=os.environ | {"LOWTIDE_CACHE_DIR": cache})
    return float(output.split()[-1])


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("ways", nargs="*", help=f"by default, {' and '.join(WAYS)}")
    parser.add_argument("--layers", type=int, nargs="+", default=[4, 28])
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.ways) - WAYS.keys():
        parser.error(f"there is no {unknown.pop()}; choose from {', '.join(WAYS)}")
    if args.worker:
        print(time_first_step(args.ways[0], args.layers[0]))
        return 0
    table, ratios = Table("Under", *(f"{n} layers, s" for n in args.layers), "Ratio"), []
    for way in args.ways or WAYS:
        seconds = [measure(way, layers) for layers in args.layers]
        ratios.append(seconds[-1] / seconds[0])
        table.add(way, *(f"{each:.1f}" for each in seconds), f"{ratios[-1]:.2f}")
    table.print()
    return int(max(ratios) > MOST_RATIO)


if __name__ == "__main__":
    sys.exit(main())
