"""Fine-tune BERT to tell praise from complaints, in eager PyTorch and under Lowtide.

Both runs start from the same weights and draw the same dropout masks, so their losses should agree.
"""

import argparse
import copy
import itertools
import os
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers as hf

import lowtide

MODEL = "google-bert/bert-base-cased"
LENGTH = 128
MIB = 2**20

# Written and labelled by a model: 1 is praise and 0 is a complaint.
REVIEWS = [
    ("The kettle boils in a minute and has not dripped once.", 1),
    ("The zip broke on the second day and the shop would not take it back.", 0),
    ("Our room looked over the harbour, and breakfast was a delight.", 1),
    ("We waited an hour for soup that arrived cold.", 0),
    ("A patient, funny guide made the long climb feel short.", 1),
    ("The battery is flat by noon even if I never touch the screen.", 0),
    ("Every recipe in this book has worked the first time.", 1),
    ("Half of the screws were missing and the holes did not line up.", 0),
]


@dataclass
class Run:
    losses: list[float]
    seconds: float
    peak_bytes: int


def load() -> tuple[Any, dict[str, torch.Tensor]]:
    """Return the model and one batch."""
    texts, labels = zip(*REVIEWS, strict=True)
    try:
        tokenizer = hf.AutoTokenizer.from_pretrained(MODEL)
        model = hf.BertForSequenceClassification.from_pretrained(MODEL)
        batch = dict(
            tokenizer(list(texts), padding="max_length", max_length=LENGTH, return_tensors="pt")
        )
    except Exception as error:  # The hub's client raises many kinds.
        print(f"Could not fetch {MODEL} ({type(error).__name__}), so the weights are random.")
        model = hf.BertForSequenceClassification(hf.BertConfig(vocab_size=28996))
        ids = torch.zeros(len(texts), LENGTH, dtype=torch.long)
        for row, words in enumerate(map(str.split, texts)):
            ids[row, : len(words)] = torch.tensor(
                [1 + zlib.crc32(w.encode()) % 28995 for w in words]
            )
        batch = {"input_ids": ids, "attention_mask": (ids != 0).long()}
    return model.train(), batch | {"labels": torch.tensor(labels)}


def measure_peak(action: Callable[[], object]) -> int:
    """The most bytes that PyTorch's allocator holds for `action`."""
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        action()
    assert profile.profiler is not None
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return int(max(itertools.accumulate(event.nbytes() for event in events)))


def train(model: Any, batch: dict[str, torch.Tensor], steps: int) -> Run:
    torch.manual_seed(1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-5, fused=True)
    losses, times = [], []
    for _ in range(steps):
        start = time.perf_counter()
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter() - start)
        losses.append(loss.item())
    return Run(losses, min(times), measure_peak(lambda: model(**batch).loss.backward()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument(
        "--budget", default="auto", help="auto, lean, min, or a size such as 600MiB"
    )
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be at least 2, since the first step compiles")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler that counts memory is chatty.
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    torch.manual_seed(0)
    model, batch = load()
    print(
        f"{MODEL}, {len(REVIEWS)} sentences of {LENGTH} tokens, AdamW, budget {args.budget}",
        flush=True,
    )

    options = {"budget": args.budget, "rng": "eager"}
    try:
        planned = train(
            torch.compile(copy.deepcopy(model), backend="lowtide", options=options),
            batch,
            args.steps,
        )
    except (lowtide.BudgetError, ValueError) as error:
        parser.exit(1, f"{error}\n")
    eager = train(model, batch, args.steps)

    # The measurement sees only PyTorch's allocator.
    predicted = max(plan.peak_bytes - plan.library_bytes for plan in lowtide.plans())
    gradients = sum(weight.nbytes for weight in model.parameters())
    print(f"\n{'':<28}{'eager':>10}{'lowtide':>10}")
    for step, pair in enumerate(zip(eager.losses, planned.losses, strict=True), 1):
        print(f"{f'loss at step {step}':<28}{pair[0]:>10.4f}{pair[1]:>10.4f}")
    print(f"{'predicted peak (MiB)':<28}{'':>10}{predicted / MIB:>10.0f}")
    peaks = "".join(f"{run.peak_bytes / MIB:>10.0f}" for run in (eager, planned))
    print(f"{'measured peak (MiB)':<28}{peaks}")
    print(f"{'step time (s)':<28}{eager.seconds:>10.2f}{planned.seconds:>10.2f}")
    print("\nPeaks are on top of the weights and the optimizer's state.")
    print(f"They include {gradients / MIB:.0f} MiB of gradients.")


if __name__ == "__main__":
    main()
