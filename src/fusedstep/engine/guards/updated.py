"""Catches the use of a weight that has been updated inside backward."""

from __future__ import annotations

from typing import Any

import torch

from fusedstep.compat import internals


class Updated(torch.nn.Parameter):
    """A weight's class from its update to the end of backward.

    Autograd notices when it has saved a tensor that has changed since, but not when checkpointing reads one anew.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = torch.nn.Parameter.__torch_function__(func, types, args, kwargs or {})
        if internals.is_recomputing() and _reads_values(func, args, result):
            raise RuntimeError(
                "in_backward=True: activation checkpointing recomputes from a weight that was already updated, as it "
                "is used there without a gradient. Move that use out of the checkpoint, or use in_backward=False."
            )
        return result


def _reads_values(func: Any, args: Any, result: object) -> bool:
    name = getattr(func, "__name__", "")
    if name.startswith("new_") or name.endswith("_like"):
        return False
    if name == "to" or name.endswith("_as"):  # the second argument gives only a dtype or a shape
        return isinstance(args[0], Updated)
    parts = result if isinstance(result, tuple | list) else [result]
    return name in ("item", "tolist", "numpy", "__float__") or any(isinstance(part, torch.Tensor) for part in parts)
