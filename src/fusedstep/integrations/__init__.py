"""Adapters that let a trainer leave clipping, the gradient norm and skips to the fused step."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from fusedstep.integrations.lightning import FusedStepMixin
from fusedstep.integrations.timm import register_with_timm

if TYPE_CHECKING:
    from fusedstep.integrations.huggingface import FusedTrainer

__all__ = ["FusedStepMixin", "FusedTrainer", "register_with_timm"]


def __getattr__(name: str) -> Any:
    if name == "FusedTrainer":  # importing it imports transformers
        from fusedstep.integrations.huggingface import FusedTrainer

        return FusedTrainer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
