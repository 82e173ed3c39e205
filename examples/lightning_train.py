"""Teach a small network to tell the arms of a spiral apart, with Lightning, on any accelerator.

python examples/lightning_train.py --accelerator xpu --devices 2
"""

import argparse
import math
import sys

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from anydevice.accelerators.lightning import Trainer

ARMS = 3


def spiral(points: int, seed: int) -> TensorDataset:
    generator = torch.Generator().manual_seed(seed)
    arm, radius = torch.randint(ARMS, (points,), generator=generator), torch.rand(points, generator=generator)
    angle = arm * 2 * math.pi / ARMS + 4 * radius + 0.2 * torch.randn(points, generator=generator)
    return TensorDataset(3 * radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1), arm)


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Linear(64, ARMS))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("accuracy", (self.layers(batch[0]).argmax(1) == batch[1]).float().mean(), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.03)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--accelerator", default="auto", help="auto, cuda, xpu, mps, directml or cpu")
    parser.add_argument("--devices", default="auto", help='a count, indices such as "0,2", or auto')
    parser.add_argument("--precision", default="mixed", help="mixed for the fastest, 32-true, 16-mixed, ...")
    parser.add_argument("--strategy", default="auto", help="auto, ddp or ddp_spawn")
    parser.add_argument("--epochs", dest="max_epochs", type=int, default=5)
    try:
        trainer = Trainer(**vars(parser.parse_args()), logger=False, enable_checkpointing=False)
    except (ValueError, RuntimeError) as error:
        sys.exit(str(error))
    torch.manual_seed(0)
    trainer.fit(Classifier(), DataLoader(spiral(2048, 0), 64), DataLoader(spiral(1024, 1), 256))
    if trainer.is_global_zero:
        accuracy = trainer.callback_metrics["accuracy"].item()
        print(f"held-out accuracy on {trainer.strategy.root_device}: {accuracy:.3f}")


if __name__ == "__main__":
    main()
