"""Double the length of decoders that need a mask, on the dry GPU, and follow the step's peak.

    tools/run python -m bench.gpu.lengths [KIND ...] [--sm 80] [--lengths 16384 ...] [--symbolic]

The exit status is 1 if doubling the length more than doubles the peak.
"""

import argparse
import itertools
import json
import sys
import warnings

import torch
import transformers as hf

import lowtide
from bench.harness import dry_gpu
from bench.harness.tables import Table

KINDS = ("padded", "packed", "sliding")
DOCUMENT, WINDOW, MIB = 1000, 1024, 2**20


def make_decoder(kind: str, layers: int, width: int) -> torch.nn.Module:
    config = hf.MistralConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        num_key_value_heads=max(width // 256, 1),
        sliding_window=WINDOW if kind == "sliding" else None,
        use_cache=False,
    )
    model: torch.nn.Module = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model.train()


def make_inputs(kind: str, batch: int, length: int) -> dict[str, torch.Tensor]:
    ids, positions = torch.randint(32000, (batch, length)), torch.arange(length).repeat(batch, 1)
    more = {
        "padded": {"attention_mask": (positions >= 7).long()},
        "packed": {"position_ids": positions % DOCUMENT},
    }
    return {"input_ids": ids, "labels": ids, **more.get(kind, {})}


def measure(kind: str, lengths: list[int], batch: int, layers: int, is_symbolic: bool) -> list[int]:
    """What forward and backward allocate at each length."""
    warnings.simplefilter("error", lowtide.UnplannedWarning)
    dry_gpu.answer_reads(b"\4")  # The mask hides the later keys, and some others.
    torch.set_default_device("cuda")
    model = make_decoder(kind, layers, 1024)

    def measure_at(length: int) -> int:
        torch.compiler.reset()
        inputs = make_inputs(kind, batch, length)
        for tensor in inputs.values() if is_symbolic else ():
            torch._dynamo.maybe_mark_dynamic(tensor, 1)
        loss = torch.compile(
            lambda: model(**inputs).loss, backend="lowtide", options={"budget": "lean"}
        )
        loss().backward()
        model.zero_grad()
        before = torch.cuda.memory_allocated()
        return dry_gpu.measure(lambda: loss().backward())[0] - before

    return [measure_at(length) for length in lengths]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help=f"by default, {', '.join(KINDS)}")
    parser.add_argument("--sm", type=int, default=80)
    parser.add_argument("--lengths", type=int, nargs="+", default=[2**n for n in range(14, 18)])
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--symbolic", action="store_true")
    parser.add_argument("--worker", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        print(json.dumps(measure(*args.worker)))
        return 0
    if unknown := set(args.kinds) - set(KINDS):
        parser.error(f"there is no {unknown.pop()}; choose from {', '.join(KINDS)}")

    table = Table("Mask", *(f"{length:,}" for length in args.lengths))
    holds = True
    for kind in args.kinds or KINDS:
        question = [kind, args.lengths, args.batch, args.layers, args.symbolic]
        peaks = dry_gpu.ask(args.sm, "bench.gpu.lengths", question)
        table.add(kind, *(f"{peak / MIB:,.0f}" for peak in peaks))
        per_token = [peak / length for peak, length in zip(peaks, args.lengths, strict=True)]
        holds &= all(later <= earlier for earlier, later in itertools.pairwise(per_token))
    table.print()
    return int(not holds)


if __name__ == "__main__":
    sys.exit(main())
