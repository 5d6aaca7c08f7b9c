"""Train LoRA adapters with PEFT. The frozen weights get no gradients, and save nothing for them."""

import peft
import torch

from manual_text import load, parse_arguments, report

model, samples = load(parse_arguments(__doc__))
config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_dropout=0.05)
model = peft.get_peft_model(model, config)
optimizer = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], lr=1e-3)
model = torch.compile(model, backend="lowtide", options={"budget": "lean"})
for batch in torch.utils.data.DataLoader(samples, batch_size=2):  # type: ignore[arg-type]
    loss = model(**batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"loss {loss.item():.3f}")
report()
