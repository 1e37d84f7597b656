"""Tensors whose memory is not their values: wrapper subclasses, such as torchao's, and lazily negated views.

They are read and written through `copy_`, the one operation that all of them have.
"""

from __future__ import annotations

import torch

PLAIN = (torch.Tensor, torch.nn.Parameter)


def is_subclass(tensor: torch.Tensor) -> bool:
    """Whether it is of a class that computes its values itself."""
    kind = type(tensor)
    return kind not in PLAIN and kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_opaque(tensor: torch.Tensor) -> bool:
    return is_subclass(tensor) or tensor.is_neg() or tensor.is_conj()


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """The values as a `torch.Tensor` outside autograd: a copy of an opaque tensor, and an alias of any other."""
    if type(tensor) is torch.Tensor and not (tensor.requires_grad or tensor.is_neg() or tensor.is_conj()):
        return tensor
    if is_opaque(tensor):
        with torch.no_grad():
            values = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            values.copy_(tensor)
        return values
    alias = tensor.detach()
    return alias if type(alias) is torch.Tensor else alias.as_subclass(torch.Tensor)


def write_back(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """After a write to `values`, which are `plain(tensor)` or their real view."""
    if is_opaque(tensor):
        with torch.no_grad():
            tensor.copy_(torch.view_as_complex(values) if tensor.is_complex() and not values.is_complex() else values)
