"""A LightningModule that learns to guess the next byte of Python's language reference."""

import argparse
from pydoc_data.topics import topics

import lightning
import torch
from torch import nn

import fusedstep as fs
from fusedstep.integrations import FusedStepMixin


class NextByte(FusedStepMixin, lightning.LightningModule):
    def __init__(self, context, width):
        super().__init__()
        self.net = nn.Sequential(
            nn.Embedding(256, 16), nn.Flatten(), nn.Linear(context * 16, width), nn.GELU(), nn.Linear(width, 256)
        )

    def training_step(self, batch, batch_idx):
        loss = nn.functional.cross_entropy(self.net(batch[:, :-1]), batch[:, -1])
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        optimizer = fs.AdamW(self.parameters(), lr=1e-2)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=self.trainer.max_steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--output", default="runs/lightning")
    parser.add_argument("--tiny", action="store_true", help="a much smaller model")
    args = parser.parse_args()

    lightning.seed_everything(0)
    windows = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode())).unfold(0, 9, 1)
    # The mixin hands gradient_clip_val to the fused step.
    trainer = lightning.Trainer(max_steps=args.steps, gradient_clip_val=1.0, devices=1, default_root_dir=args.output)
    model = NextByte(context=8, width=16 if args.tiny else 128)
    trainer.fit(model, torch.utils.data.DataLoader(windows, batch_size=128, shuffle=True))
    print({name: round(value.item(), 3) for name, value in trainer.callback_metrics.items()})
