"""Fine-tune with Lightning. Compile the network inside the module, and leave logging outside."""

import lightning
import torch

from manual_text import load, parse_arguments, report


class Tuner(lightning.LightningModule):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = torch.compile(model, backend="lowtide", options={"budget": "lean"})

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        loss: torch.Tensor = self.model(**batch).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-5, fused=True)


model, samples = load(parse_arguments(__doc__))
trainer = lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False)
trainer.fit(Tuner(model), torch.utils.data.DataLoader(samples, batch_size=2))  # type: ignore[arg-type]
report()
