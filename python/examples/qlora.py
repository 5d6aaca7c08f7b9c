"""QLoRA with TRL: adapters on 4-bit weights, of which one at a time is unpacked."""

import tempfile

import datasets
import peft
import transformers as hf
import trl

import lowtide
from manual_text import CHAT_MODEL, find_settings, list_sentences, parse_arguments, report

args = parse_arguments(__doc__, CHAT_MODEL)
packing = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
model = hf.AutoModelForCausalLM.from_pretrained(args.model, quantization_config=packing)
adapters = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
data = datasets.Dataset.from_dict({"text": list_sentences()})
with tempfile.TemporaryDirectory() as folder:
    config = trl.SFTConfig(folder, **find_settings(args))
    trainer = trl.SFTTrainer(model, config, train_dataset=data, peft_config=adapters)
    lowtide.attach(trainer)
    trainer.train()
report()
