"""A plain training loop: a bf16 model learns to guess the next byte of Python's language reference."""

import argparse
from pydoc_data.topics import topics

import torch
from torch import nn

import fusedstep as fs

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--tiny", action="store_true", help="a much smaller model")
args = parser.parse_args()

torch.manual_seed(0)
context, width = 8, 16 if args.tiny else 128
windows = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode())).unfold(0, context + 1, 1)
model = nn.Sequential(
    nn.Embedding(256, 16), nn.Flatten(), nn.Linear(context * 16, width), nn.GELU(), nn.Linear(width, 256)
).bfloat16()

# The step clips, keeps exact fp32 masters of the bf16 weights, and skips a batch whose gradient is not finite.
optimizer = fs.AdamW(model.named_parameters(), lr=1e-2, clip=1.0)

for step in range(1, args.steps + 1):
    batch = windows[torch.randint(len(windows), (128,))]
    loss = nn.functional.cross_entropy(model(batch[:, :-1]).float(), batch[:, -1])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 50 == 0 or step in (1, args.steps):
        print(f"step {step}: loss {loss.item():.3f}, gradient norm {optimizer.report.grad_norm:.3f}")
