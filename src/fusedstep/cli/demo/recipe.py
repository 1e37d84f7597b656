"""How the demo's model is trained. The studies and the pipeline example start from the same."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any

import torch

import fusedstep as fs
from fusedstep.cli.demo.model import transformer
from fusedstep.optimizer import Optimizer

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
STEPS = 1000
CLIP = 1.0
ADAMW: dict[str, Any] = {"lr": 4e-3, "betas": (0.9, 0.999), "weight_decay": 0.1}
# It does not depend on --steps, so a short run is the beginning of a long one, and can be resumed as one.
SCHEDULE = fs.schedules.WarmupCosine(20, STEPS, floor=0.05)


def adamw(model: torch.nn.Module, **keywords: Any) -> fs.AdamW:
    return fs.AdamW(model.named_parameters(), **ADAMW, clip=CLIP, schedule=SCHEDULE, **keywords)


@dataclass(frozen=True)
class Recipe:
    """The options that decide the weights. A resumed run must have the same."""

    precision: str = "fp32"
    optimizer: str | None = None
    seed: int = 0

    def model(self) -> torch.nn.Sequential:
        return transformer(self.seed, PRECISIONS[self.precision])

    def build_optimizer(self, model: torch.nn.Module, stats: bool = False) -> Optimizer:
        wishes: dict[str, Any] = {"seed": self.seed, "stats": stats}
        if self.optimizer is None:
            return adamw(model, **wishes)
        # A spec may set these itself, and BertAdam does not take them all.
        granted = {}
        for key, value in (wishes | {"clip": CLIP}).items():
            with contextlib.suppress(ValueError):
                fs.from_spec(model, self.optimizer, **{key: value})
                granted[key] = value
        return fs.from_spec(model, self.optimizer, **granted)
