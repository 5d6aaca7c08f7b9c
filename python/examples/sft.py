"""Supervised fine-tuning with TRL, and one added line."""

import tempfile

import datasets
import trl

import lowtide
from manual_text import CHAT_MODEL, find_settings, list_sentences, parse_arguments, report

args = parse_arguments(__doc__, CHAT_MODEL)
data = datasets.Dataset.from_dict({"text": list_sentences()})
with tempfile.TemporaryDirectory() as folder:
    config = trl.SFTConfig(folder, **find_settings(args))
    trainer = trl.SFTTrainer(args.model, config, train_dataset=data)
    lowtide.attach(trainer)
    trainer.train()
report()
