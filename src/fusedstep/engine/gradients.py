"""Brings gradients of every kind into one form: local, real and strided, with row indices for the sparse ones."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import compress, count, repeat
from operator import attrgetter, is_not
from typing import Any, NamedTuple, TypeAlias

import torch

from fusedstep.backends.base import Operand
from fusedstep.backends.torch.torch_backend import run_once
from fusedstep.compat import internals
from fusedstep.compiler import passes
from fusedstep.compiler.formats import floats
from fusedstep.compiler.formats.sum_formats import scales_of
from fusedstep.compiler.programs import Array
from fusedstep.engine import sparse
from fusedstep.engine.params import ParamList
from fusedstep.parallel import shards
from fusedstep.state.layout import block_rows, check_weight
from fusedstep.util import wrappers

_grad = attrgetter("grad")
_kind = attrgetter("__class__", "layout", "dtype")
_ORDINARY = {(torch.Tensor, torch.strided, dtype) for dtype in floats.DTYPES}


class StoredSum(NamedTuple):
    """A Stepper's sum of gradients that is no ordinary tensor: it is in 8-bit codes, or in pinned host memory."""

    values: torch.Tensor
    scales: torch.Tensor | None  # of the codes
    device: torch.device  # whose kernels use it

    @staticmethod
    def parts_of(total: Total) -> tuple[torch.Tensor, torch.Tensor | None]:
        return (total.values, total.scales) if isinstance(total, StoredSum) else (total, None)

    @staticmethod
    def shape_of_scales(codes: torch.Tensor) -> tuple[int, ...]:
        return Array(torch.float32, "block").shape(*block_rows(codes))

    def operand(self, index: int) -> Operand:
        values = shards.real(self.values)
        if self.scales is None:
            return Operand.of(index, 1, values.numel(), {passes.SUM: values})
        return Operand.of(index, *block_rows(values), {passes.SUM: values, scales_of(passes.SUM): self.scales})


Total: TypeAlias = torch.Tensor | StoredSum


def as_floats(total: Total) -> torch.Tensor:
    """As an ordinary tensor on its device. Do not write to it."""
    if not isinstance(total, StoredSum):
        return total
    if total.scales is None:
        return shards.wrap(shards.local(total.values).to(total.device), total.values)
    result = torch.empty(shards.local(total.values).shape, dtype=torch.float32, device=total.device)
    operand = total.operand(0)
    run_once(passes.read_sum(torch.int8), operand._replace(arrays=operand.arrays | {passes.RESULT: result}))
    return shards.wrap(result, total.values)


class Gradients:
    """Those of one step. `given` has them by their parameter's `id`, in place of `.grad`."""

    _is_normalised = False
    _by_index: dict[int, torch.Tensor] | None = None
    stored: Mapping[int, StoredSum] = {}  # by index: the sums whose values are among `tensors`

    def __init__(self, param_list: ParamList, given: Mapping[int, Total] | None) -> None:
        found: list[Any] = [*map(_grad, param_list.params)] if given is None else [*map(given.get, param_list.by_id)]
        if given is not None and StoredSum in map(type, found):
            self.stored = {index: total for index, total in enumerate(found) if type(total) is StoredSum}
            found = [total.values if type(total) is StoredSum else total for total in found]
        self._param_list = param_list
        self.present = [*map(is_not, found, repeat(None))]  # by the parameter's index
        self.tensors: list[torch.Tensor] = [*compress(found, self.present)] if False in self.present else found
        self.rows: dict[int, torch.Tensor] = {}  # by index, for a sparse gradient: the rows that `tensors` has

    def by_index(self) -> dict[int, torch.Tensor]:
        if self._by_index is None:
            self._by_index = dict(zip(compress(count(), self.present), self.tensors, strict=True))
        return self._by_index

    def copy(self, k: int) -> torch.Tensor:
        """Puts a copy in the place of the k-th gradient, and returns it."""
        self.tensors[k] = self.tensors[k].detach().clone()
        self._by_index = None
        return self.tensors[k]

    def normalise(self) -> None:
        if self._is_normalised:
            return
        are_ordinary = self._param_list.is_plain and set(map(_kind, self.tensors)) <= _ORDINARY
        if not are_ordinary or any(map(internals.is_zero_tensor, self.tensors)):
            self.tensors = [self._normalised(index, gradient) for index, gradient in self.by_index().items()]
            self._by_index = None
        self._is_normalised = True

    def _normalised(self, index: int, gradient: torch.Tensor) -> torch.Tensor:
        name, param = self._param_list.names[index], self._param_list.params[index]
        if index in self.stored:
            return shards.real(shards.local_gradient(name, param, gradient, may_cut=False))
        gradient = shards.local_gradient(name, param, gradient)
        if internals.is_zero_tensor(gradient):
            gradient = torch.zeros(gradient.shape, dtype=gradient.dtype, device=gradient.device)
        if _kind(gradient) in _ORDINARY and not param.dtype.is_complex:
            return gradient
        gradient, weight = gradient.detach(), shards.local(param)
        if weight.layout is not torch.strided or weight.is_nested:
            check_weight(name, param)
        check_pair(name, gradient, weight)
        if gradient.is_mkldnn:
            gradient = gradient.to_dense()
        elif type(gradient) is not torch.Tensor:
            gradient = wrappers.plain(gradient)
        if gradient.layout is not torch.strided:
            if weight.dim() == 0:
                gradient = gradient.to_dense()
            else:
                self.rows[index], gradient = sparse.rows_of(name, gradient)
        return torch.view_as_real(gradient.resolve_conj()) if gradient.is_complex() else gradient


def check_pair(name: str, gradient: torch.Tensor, weight: torch.Tensor, stored: StoredSum | None = None) -> None:
    if gradient.shape != weight.shape:
        raise ValueError(f"{name} has shape {list(weight.shape)}, but its gradient has {list(gradient.shape)}")
    is_number = stored is not None or gradient.dtype.to_real() in floats.DTYPES
    if not is_number or gradient.is_complex() != weight.is_complex():
        raise ValueError(f"the gradient of {name} has dtype {gradient.dtype}, and its parameter {weight.dtype}")
    if (device := (stored or gradient).device) != weight.device:
        raise ValueError(f"{name} is on {weight.device}, but its gradient is on {device}")


def read_pairs(pairs: Iterable[Any], known: Mapping[int, object]) -> dict[int, torch.Tensor]:
    """The gradients in `(gradient, parameter)` or `(gradient, (name, parameter))` pairs, by the parameter's `id`."""
    gradients: dict[int, torch.Tensor] = {}
    for k, pair in enumerate(pairs):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"pair {k} is not a (gradient, parameter) pair")
        gradient, param = pair
        name, param = param if isinstance(param, tuple | list) and len(param) == 2 else (f"pair {k}", param)
        if gradient is None:
            continue
        if not isinstance(gradient, torch.Tensor) or not isinstance(param, torch.Tensor):
            raise TypeError(f"{name}: expected two tensors, got {type(gradient).__name__} and {type(param).__name__}")
        if id(param) not in known:
            raise ValueError(f"{name}: the parameter is not in the optimizer (a pair is gradient first)")
        if gradient.shape != param.shape:
            raise ValueError(f"{name}: the gradient has shape {list(gradient.shape)}, not {list(param.shape)}")
        # A tied weight may be listed under each of its names, and autograd.grad then gives the whole gradient twice.
        first = gradients.setdefault(id(param), gradient)
        if first is not gradient and not torch.allclose(first.to_dense(), gradient.to_dense(), 0, 0, equal_nan=True):
            raise ValueError(f"{name}: the parameter is given twice, with different gradients")
    return {key: gradient.detach() for key, gradient in gradients.items()}
