"""One small problem for every trainer, and a float64 oracle of its training that uses no fusedstep."""

import math
from typing import NamedTuple

import torch
from torch import nn

STEPS = 6
LR = 0.05
LIMIT = 0.1  # below every gradient norm of the run


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 8), nn.Linear(8, 2)
        generator = torch.Generator().manual_seed(1)
        for param in self.parameters():
            nn.init.normal_(param, std=0.5, generator=generator)

    def forward(self, x, labels):
        guess = self.second(self.first(x.to(self.second.weight.dtype)).tanh())
        return {"loss": (guess - labels).square().mean()}


def batches(bad=(), count=STEPS):
    """The batches at the places `bad` give NaN gradients. Sizes vary, so that Adam can tell if they were clipped."""
    generator = torch.Generator().manual_seed(2)
    return [
        {
            "x": torch.randn(4, 4, generator=generator),
            "labels": torch.randn(4, 2, generator=generator) * (math.nan if k in bad else 1 + 3 * (k % 3)),
        }
        for k in range(count)
    ]


def rows(data):
    return [{"x": x, "labels": labels} for batch in data for x, labels in zip(*batch.values(), strict=True)]


def decay(step):
    """Trainer's default schedule."""
    return 1 - step / STEPS


def by_norm(limit):
    return lambda params: nn.utils.clip_grad_norm_(params, limit)


class Run(NamedTuple):
    weights: torch.Tensor
    norms: list
    rates: list


def weights(model):
    return torch.cat([param.detach().double().flatten() for param in model.parameters()])


def oracle(data, clip=None, schedule=None, make=None, model=None):
    """torch's plain loop in float64. A batch with a NaN is passed over, and the schedule waits."""
    model = (model or Net()).double()
    optimizer = (make or (lambda params: torch.optim.AdamW(params, LR, weight_decay=0)))(model.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule or (lambda step: 1))
    norms, rates = [], []
    for batch in data:
        optimizer.zero_grad()
        model(**batch)["loss"].backward()
        norms.append(torch.cat([param.grad.flatten() for param in model.parameters()]).norm().item())
        rates.append(optimizer.param_groups[0]["lr"])
        if math.isfinite(norms[-1]):
            if clip is not None:
                clip(list(model.parameters()))
            optimizer.step()
            scheduler.step()
    return Run(weights(model), norms, rates)


def schedule_free(steps):
    """A model at schedule-free AdamW's average, by the paper's three sequences at a constant rate."""
    model = Net().double()
    x, z, v = weights(model), weights(model), 0
    for t, batch in enumerate(batches()[:steps], 1):
        nn.utils.vector_to_parameters(0.9 * x + 0.1 * z, model.parameters())
        g = torch.cat([part.flatten() for part in torch.autograd.grad(model(**batch)["loss"], model.parameters())])
        v = 0.999 * v + 0.001 * g * g
        z = z - LR * g / ((v / (1 - 0.999**t)).sqrt() + 1e-8)
        x = x + (z - x) / t
    nn.utils.vector_to_parameters(x, model.parameters())
    return model


def assert_reaches(model, expected):
    torch.testing.assert_close(weights(model), expected, rtol=0, atol=2e-6)
