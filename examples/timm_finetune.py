"""Fine-tunes a ResNet from timm, with layer-wise decay, to tell horizontal stripes from vertical ones."""

import argparse

import timm
import timm.optim
import timm.scheduler
import torch

from fusedstep.integrations import register_with_timm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--tiny", action="store_true", help="a small random model, with no download")
args = parser.parse_args()

torch.manual_seed(0)
name = "test_resnet" if args.tiny else "resnet18.a1_in1k"
model = timm.create_model(name, pretrained=not args.tiny, num_classes=2)


def stripes(count=16, size=32):
    labels, rows = torch.randint(2, (count,)), torch.randn(count, 3, size, 1).expand(-1, -1, -1, size)
    return torch.where(labels.view(-1, 1, 1, 1) == 1, rows, rows.mT) + torch.randn(rows.shape) / 2, labels


register_with_timm()
optimizer = timm.optim.create_optimizer_v2(model, "fsadamw", lr=5e-3, weight_decay=0.05, layer_decay=0.9, clip=1.0)
scheduler = timm.scheduler.CosineLRScheduler(optimizer, t_initial=args.steps, t_in_epochs=False)

for step in range(1, args.steps + 1):
    images, labels = stripes()
    loss = torch.nn.functional.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step_update(optimizer.report.step)  # the count of applied updates, so a skip holds the schedule
    if step in (1, args.steps):
        print(f"step {step}: loss {loss.item():.3f}")
