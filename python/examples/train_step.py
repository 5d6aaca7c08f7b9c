"""Fine-tune a pretrained language model with `lowtide.train_step`, beside the eager loop.

The text is from Python's own manual. Both runs have dropout off, so their losses should agree.
"""

import argparse
import copy
import sys
from pydoc_data.topics import topics

import torch
import transformers as hf

import lowtide

MIB = 2**20


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--length", type=int, default=32, help="tokens in each of two sequences")
    parser.add_argument("--budget", default="lean")
    args = parser.parse_args()
    hf.logging.set_verbosity_error()
    tokens = hf.AutoTokenizer.from_pretrained(args.model)(
        " ".join(topics.values())[:50_000], return_tensors="pt"
    )
    windows = tokens.input_ids[0].unfold(0, args.length, 1)
    model = hf.AutoModelForCausalLM.from_pretrained(args.model, use_cache=False).eval()
    twin = copy.deepcopy(model)
    optimizers = [torch.optim.AdamW(m.parameters(), lr=3e-5, fused=True) for m in (model, twin)]
    schedulers = [torch.optim.lr_scheduler.CosineAnnealingLR(o, args.steps) for o in optimizers]
    step = lowtide.train_step(twin, optimizers[1], budget=args.budget)

    torch.manual_seed(0)
    worst = 0.0
    print(f"{'step':>5}{'eager':>10}{'lowtide':>10}")
    for number in range(1, args.steps + 1):
        ids = windows[torch.randint(len(windows), (2,))]
        eager = model(input_ids=ids, labels=ids).loss
        eager.backward()
        optimizers[0].step()
        optimizers[0].zero_grad()
        planned = step(input_ids=ids, labels=ids)
        for scheduler in schedulers:
            scheduler.step()
        worst = max(worst, abs(planned.item() / eager.item() - 1))
        if number == 1 or number % 20 == 0:
            print(f"{number:>5}{eager.item():>10.4f}{planned.item():>10.4f}", flush=True)
    weights = sum(weight.nbytes for weight in model.parameters())
    print(f"The losses differ by at most {worst:.1e} of eager's.")
    print(f"The step peaks at {lowtide.plans()[-1].peak_bytes / MIB:.0f} MiB, where", end=" ")
    print(f"the gradients alone would take {weights / MIB:.0f}.")
    return int(worst > 1e-2)


if __name__ == "__main__":
    sys.exit(main())
