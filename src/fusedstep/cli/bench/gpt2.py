"""GPT-2 (Radford et al., 2019): its shapes, and a model that has them."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import nn

Shapes = list[tuple[int, ...]]


@dataclass(frozen=True)
class Architecture:
    layers: int
    width: int
    vocabulary: int = 50257
    context: int = 1024

    @property
    def shapes(self) -> Shapes:
        d = self.width
        norm: Shapes = [(d,), (d,)]
        attention: Shapes = [(3 * d, d), (3 * d,), (d, d), (d,)]
        perceptron: Shapes = [(4 * d, d), (4 * d,), (d, 4 * d), (d,)]
        return [(self.vocabulary, d), (self.context, d), *(attention + perceptron + 2 * norm) * self.layers, *norm]

    @property
    def hidden(self) -> Shapes:
        """The matrices that Muon takes."""
        return [shape for shape in self.shapes[2:] if len(shape) == 2]


SMALL = Architecture(12, 768)
XL = Architecture(48, 1600)
TINY = Architecture(1, 64, vocabulary=512, context=32)


class Model(nn.Module):
    def __init__(self, size: Architecture, dtype: torch.dtype) -> None:
        super().__init__()
        d = size.width
        self.tokens = nn.Parameter(torch.empty(size.vocabulary, d, dtype=dtype).normal_(std=0.02))
        self.positions = nn.Parameter(torch.empty(size.context, d, dtype=dtype).normal_(std=0.02))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(d, d // 64, 4 * d, 0.0, "gelu", batch_first=True, norm_first=True, dtype=dtype)
            for _ in range(size.layers)
        )
        self.norm = nn.LayerNorm(d, dtype=dtype)

    def forward(self, length: int, batch: int = 1) -> torch.Tensor:
        """The loss on sequences of random tokens."""
        text = torch.randint(len(self.tokens), (batch, length + 1), device=self.tokens.device)
        x = nn.functional.embedding(text[:, :-1], self.tokens) + self.positions[:length]
        mask = nn.Transformer.generate_square_subsequent_mask(length, x.device, x.dtype)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        logits = nn.functional.linear(self.norm(x), self.tokens)
        return nn.functional.cross_entropy(logits.flatten(0, 1).float(), text[:, 1:].flatten())
