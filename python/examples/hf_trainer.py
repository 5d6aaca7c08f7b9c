"""Fine-tune with the Hugging Face `Trainer`, which passes its mode as the budget."""

import tempfile

import transformers as hf

import lowtide  # noqa: F401  Until this import, Accelerate refuses the backend's name.
from manual_text import load, parse_arguments, report

args = parse_arguments(__doc__)
model, samples = load(args)
with tempfile.TemporaryDirectory() as folder:
    arguments = hf.TrainingArguments(
        folder,
        torch_compile_backend="lowtide",
        torch_compile_mode="lean",
        per_device_train_batch_size=2,
        max_steps=args.steps,
        logging_steps=5,
        save_strategy="no",
        report_to="none",
    )
    hf.Trainer(model, arguments, train_dataset=samples).train()
report()
