"""Looks at the autograd graph behind a loss."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch


def nodes(loss: torch.Tensor) -> Iterator[Any]:
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            yield node
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]


def leaves(loss: torch.Tensor) -> list[torch.Tensor]:
    return [node.variable for node in nodes(loss) if hasattr(node, "variable")]


def hides_leaves(node: Any) -> bool:
    """Reentrant activation checkpointing runs a backward of its own, whose graph does not exist yet."""
    return "CheckpointFunction" in type(node).__name__
