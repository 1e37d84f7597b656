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
