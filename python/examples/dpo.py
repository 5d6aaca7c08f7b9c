"""Direct preference optimization with TRL: a sentence's own end is preferred to another's."""

import itertools
import tempfile

import datasets
import trl

import lowtide
from manual_text import CHAT_MODEL, find_settings, list_sentences, parse_arguments, report

args = parse_arguments(__doc__, CHAT_MODEL)
rows = [
    {"prompt": text[:20] + "\n", "chosen": text[20:].strip(), "rejected": other[20:].strip()}
    for text, other in itertools.pairwise(list_sentences())
]
with tempfile.TemporaryDirectory() as folder:
    config = trl.DPOConfig(folder, **find_settings(args))
    trainer = trl.DPOTrainer(
        args.model, args=config, train_dataset=datasets.Dataset.from_list(rows)
    )
    lowtide.attach(trainer)
    trainer.train()
report()
