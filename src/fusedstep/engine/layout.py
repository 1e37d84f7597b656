"""Which state a parameter needs, and in which formats."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import torch

from fusedstep import programs
from fusedstep.backends.base import Operand
from fusedstep.engine import shards
from fusedstep.engine.options import GroupOptions
from fusedstep.formats import floats, weights
from fusedstep.formats.moments import Float, Int8, MomentFormat
from fusedstep.rule import Kind, Moment

COUNT = "step"
ROW_COUNTS = "row_step"

_SMALL = 4096  # elements: below this, int8 would save next to nothing
_NARROW = 16  # columns: below this, a scale for each row costs about what bf16 does


@dataclass(frozen=True)
class Layout:
    weights: weights.WeightFormat
    moments: tuple[MomentFormat, ...]
    averages: bool
    by_row: bool  # an embedding, or a sparse gradient, or a tensor that has had one

    @classmethod
    def of(cls, param: torch.Tensor, options: GroupOptions, averages: bool, by_row: bool) -> Layout:
        by_row = (by_row or options.is_embedding) and param.dim() > 0
        moments = tuple(
            _moment_format(moment, param, options.state_format, by_row)
            for moment in options.rule.moments()
            if moment.kind is not Kind.PER_TENSOR
        )
        return cls(weights.choose(param.dtype.to_real(), options.master_weights), moments, averages, by_row)

    @cached_property
    def arrays(self) -> list[str]:
        """The keys of the state that kernels read."""
        keys = [*self.weights.arrays(), *(key for moment in self.moments for key in moment.arrays())]
        return [*keys, programs.AVERAGE] if self.averages else keys

    def operand(self, param: torch.Tensor, entry: dict[str, torch.Tensor]) -> Operand:
        weight = shards.real(param)
        arrays = {weights.WEIGHT: weight} | {key: shards.real(entry[key]) for key in self.arrays}
        if self.by_row:
            return Operand(arrays, len(weight), math.prod(weight.shape[1:]), by_row=True)
        if any(isinstance(moment, Int8) for moment in self.moments):
            return Operand(arrays, *block_rows(weight))
        return Operand(arrays, 1, weight.numel())


def block_rows(tensor: torch.Tensor) -> tuple[int, int]:
    """The rows and columns within which int8 blocks lie. A vector is one row."""
    return (len(tensor), math.prod(tensor.shape[1:])) if tensor.dim() > 1 else (1, tensor.numel())


def _moment_format(moment: Moment, param: torch.Tensor, mode: str, by_row: bool) -> MomentFormat:
    """This depends on the whole parameter's shape and not on a shard's, so all ranks agree."""
    full = floats.arithmetic(param.dtype.to_real())
    if mode == "fp32" or moment.exact or full is torch.float64 or param.is_complex():
        return Float(moment.key, moment.kind, full)
    if mode == "int8" and param.numel() < _SMALL:
        return Float(moment.key, moment.kind, full)
    if mode == "bf16" or block_rows(param)[1] < _NARROW or (by_row and param.dim() == 1):
        return Float(moment.key, moment.kind, torch.bfloat16)
    return Int8(moment.key, moment.kind)
