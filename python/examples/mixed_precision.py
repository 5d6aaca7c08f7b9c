"""Train in fp16 under autocast, with a `GradScaler`. On a CPU, fp16 products are slow."""

import torch

from manual_text import load, parse_arguments, report

device = "cuda" if torch.cuda.is_available() else "cpu"
model, samples = load(parse_arguments(__doc__), length=16)
optimizer = torch.optim.AdamW(model.to(device).parameters(), lr=3e-5)
scaler = torch.amp.GradScaler(device)
model = torch.compile(model, backend="lowtide")
for batch in torch.utils.data.DataLoader(samples, batch_size=2):  # type: ignore[arg-type]
    with torch.autocast(device, torch.float16):
        loss = model(**{name: ids.to(device) for name, ids in batch.items()}).loss
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    print(f"loss {loss.item():.3f}, scale {scaler.get_scale():.0f}")
report()
