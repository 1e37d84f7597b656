"""A small transformer that predicts the next byte.

Each layer widens its weights and computes in fp32, because 16-bit matrix products are 10 to 50 times slower on many
CPUs. The optimizer sees no difference: its weights and gradients have the model's dtype.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor, nn
from torch.nn import functional

BYTES = 256
CONTEXT = 64
WIDTH = 64
HEADS = 2
BLOCKS = 4


class Embedding(nn.Embedding):
    def forward(self, tokens: Tensor) -> Tensor:
        return functional.embedding(tokens, self.weight.float())


class Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight.float())


class Norm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, self.normalized_shape, self.weight.float(), self.bias.float())


@functools.cache
def _turns(length: int, size: int, device: torch.device) -> Tensor:
    angles = torch.outer(torch.arange(length), 1000 ** -(torch.arange(0, size, 2) / size))
    return torch.polar(torch.ones_like(angles), angles).to(device)


def _rotate(x: Tensor) -> Tensor:
    """Rotary positions (arXiv 2104.09864): each pair of features turns by an angle that grows along the text."""
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * _turns(x.shape[-2], x.shape[-1], x.device)).flatten(-2)


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.qkv, self.out = Norm(width), Linear(width, 3 * width), Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (part.transpose(1, 2) for part in self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).unbind(2))
        mixed = functional.scaled_dot_product_attention(_rotate(q), _rotate(k), v, is_causal=True)
        change: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return x + change


class FeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.up, self.down = Norm(width), Linear(width, 4 * width), Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        change: Tensor = self.down(functional.relu(self.up(self.norm(x))))
        return x + change


def transformer(seed: int, dtype: torch.dtype = torch.float32, width: int = WIDTH) -> nn.Sequential:
    """A plain sequence of layers, so that FSDP2 can shard each and a pipeline can cut between any two."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        body = [layer(width) for _ in range(BLOCKS) for layer in (Attention, FeedForward)]
        model = nn.Sequential(Embedding(BYTES, width), *body, nn.Sequential(Norm(width), Linear(width, BYTES)))
    return model.to(dtype)


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """In nats a byte."""
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def next_byte_loss(model: nn.Module, rows: Tensor) -> Tensor:
    return cross_entropy(model(rows[:, :-1]), rows[:, 1:])


@torch.no_grad()
def mean_loss(model: nn.Module, rows: Tensor) -> float:
    return sum(next_byte_loss(model, part).item() * len(part) for part in rows.split(64)) / len(rows)


@torch.no_grad()
def continue_text(model: nn.Module, prompt: list[int], length: int, seed: int, temperature: float = 0.7) -> bytes:
    generator, tokens = torch.Generator().manual_seed(seed), list(prompt)
    for _ in range(length):
        logits = model(torch.tensor([tokens[-CONTEXT:]]))[0, -1]
        tokens.append(int(torch.multinomial((logits / temperature).softmax(0), 1, generator=generator)))
    return bytes(tokens[len(prompt) :])
