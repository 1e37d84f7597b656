"""Which state a parameter needs, and in which formats."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from fusedstep.backends.base import Operand
from fusedstep.compiler import passes
from fusedstep.compiler.formats import floats, weights
from fusedstep.compiler.formats.moments import Float, Int4, Int8, Kind, MomentFormat
from fusedstep.compiler.passes import AVERAGE, COUNT, ROW_COUNTS
from fusedstep.compiler.rule import Moment, Rule, sides_of
from fusedstep.compiler.values import BLOCK
from fusedstep.options import GroupOptions
from fusedstep.parallel import shards
from fusedstep.parallel.placement import Placement
from fusedstep.util import overlap, wrappers

_SMALL = 4096  # elements: below this, int8 would save next to nothing
_NARROW = 16  # columns: below this, a scale for each row costs about what bf16 does


@dataclass(frozen=True)
class Layout:
    weights: weights.WeightFormat
    moments: tuple[MomentFormat, ...]
    cells: tuple[str, ...]
    averages: bool
    by_row: bool  # an embedding, or a sparse gradient, or a tensor whose rows have been counted before
    counts_rows: bool
    lines: tuple[tuple[str, tuple[int, ...]], ...] = ()  # moments by row or column, with their shapes; never sharded
    signed_cells: tuple[str, ...] = ()
    channels_last: bool = False  # its int8 blocks follow that order, as its memory does
    shaped: tuple[tuple[str, tuple[int, ...]], ...] = ()  # moments with shapes of their own; sharded if the weight is
    view: tuple[int, ...] = ()  # of a tensor that has such moments, as (*batch, rows, columns)

    @classmethod
    def of(cls, param: torch.Tensor, options: GroupOptions, averages: bool, is_sparse: bool, entry: Any) -> Layout:
        rule, has_counts = options.static.rule, isinstance(entry, Mapping) and entry.get(ROW_COUNTS) is not None
        by_row = (is_sparse or has_counts or options.is_embedding) and param.dim() > 0
        is_divided = any(moment.kind is not Kind.SIGNED for moment in rule.moments() if moment.per == "element")
        moments = tuple(
            dataclasses.replace(_moment_format(moment, param, options.state_format, by_row), is_divided=is_divided)
            for moment in rule.moments()
            if moment.per == "element"
        )
        format = weights.choose(param.dtype.to_real(), options.master_weights)
        counts_rows = by_row and (has_counts or passes.needs(rule).counts_rows)
        cells = passes.cell_keys(rule)
        signed = tuple(moment.key for moment in rule.moments() if moment.key in cells and moment.kind is Kind.SIGNED)
        needs = passes.needs(rule)
        has_blocks = Int8 in map(type, moments) and not (by_row or needs.matrices or needs.counts_elements)
        rest = _lines(rule, param), signed, has_blocks and _is_channels_last(param)
        return cls(format, moments, (COUNT, *cells), averages, by_row, counts_rows, *rest, *_shaped(rule, param))

    @cached_property
    def keys(self) -> list[str]:
        """Of all the state that a step reads and writes."""
        keys = [*self.cells, *self.weights.arrays(), *(key for moment in self.moments for key in moment.arrays())]
        return (
            keys
            + [key for key, _ in (*self.lines, *self.shaped)]
            + [AVERAGE] * self.averages
            + [ROW_COUNTS] * self.counts_rows
        )

    def operand(self, param_index: int, param: torch.Tensor, entry: Mapping[str, torch.Tensor]) -> Operand:
        weight = shards.real(param)
        arrays = {weights.WEIGHT: weight} | {key: shards.real(entry[key]) for key in self.keys}
        rows, columns = (len(weight), math.prod(weight.shape[1:])) if self.by_row else block_rows(weight)
        return Operand.of(param_index, rows, columns, channels_moved(arrays) if self.channels_last else arrays)


def _is_channels_last(param: torch.Tensor) -> bool:
    weight = shards.local(param)
    if weight.dim() not in (4, 5) or wrappers.is_opaque(weight) or not shards.keeps_rows_whole(param):
        return False
    return weight.movedim(1, -1).is_contiguous() and not weight.is_contiguous()


def channels_moved(arrays: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Views in which a channels-last weight, and each array of its shape, is in row-major order."""
    return {key: array.movedim(1, -1) if array.dim() > 3 else array for key, array in arrays.items()}


def _lines(rule: Rule, param: torch.Tensor) -> tuple[tuple[str, tuple[int, ...]], ...]:
    *batch, rows, columns = rule.matrices(tuple(param.shape))
    shapes = {"row": (*batch, rows, 1), "column": (*batch, 1, columns)}
    return tuple((moment.key, shapes[moment.per]) for moment in rule.moments() if moment.per in shapes)


def _shaped(rule: Rule, param: torch.Tensor) -> tuple[tuple[tuple[str, tuple[int, ...]], ...], tuple[int, ...]]:
    view = *batch, rows, columns = tuple(rule.matrices(tuple(param.shape)))
    shaped = tuple((each.key, (*batch, *sides_of(each.shape, rows, columns))) for each in rule.moments() if each.shape)
    return shaped, view if shaped else ()


def block_rows(tensor: torch.Tensor) -> tuple[int, int]:
    """The rows and columns within which int8 blocks lie. A vector is one row."""
    return (len(tensor), math.prod(tensor.shape[1:])) if tensor.dim() > 1 else (1, tensor.numel())


def _moment_format(moment: Moment, param: torch.Tensor, mode: str, by_row: bool) -> MomentFormat:
    """This depends on the whole parameter's shape and not on a shard's, so all ranks agree."""
    full = floats.arithmetic(param.dtype.to_real())
    if mode == "fp32" or moment.exact or full is torch.float64 or param.is_complex():
        return Float(moment.key, moment.kind, full)
    if mode != "bf16" and param.numel() < _SMALL:
        return Float(moment.key, moment.kind, full)
    if mode == "bf16" or block_rows(param)[1] < _NARROW or (by_row and param.dim() == 1):
        return Float(moment.key, moment.kind, torch.bfloat16)
    # Nibbles come in whole blocks along whole rows, in the order of the indices.
    columns = block_rows(param)[1]
    is_plain = param.dim() > 1 and shards.keeps_rows_whole(param) and not _is_channels_last(param)
    if mode == "int4" and is_plain and -columns % BLOCK < columns:
        return Int4(moment.key, moment.kind)
    return Int8(moment.key, moment.kind)


def sum_dtype(param: torch.Tensor, gradient: torch.dtype, mode: str) -> torch.dtype:
    """In which a Stepper sums this parameter's gradients under `sum_format=mode`."""
    full = floats.arithmetic(gradient)
    if mode == "fp32" or full is not torch.float32 or (mode == "int8" and param.numel() < _SMALL):
        return full
    has_blocks = param.dim() > 1 and block_rows(param)[1] >= _NARROW and param.is_contiguous()
    return torch.int8 if mode == "int8" and has_blocks else torch.bfloat16


def check_matrices(name: str, param: torch.Tensor, rule: Rule) -> None:
    try:
        if param.is_complex():
            raise ValueError("it is complex")
        shape = rule.matrices(tuple(param.shape))
        if math.prod(shape) != param.numel() or len(shape) < 2:
            raise ValueError(f"its shape {list(param.shape)} cannot be seen as {list(shape)}")
        if (
            shards.is_distributed(param)
            and (own := Placement.of(param)).part_shape(own.own) != shards.local(param).shape
        ):
            raise ValueError(f"its shard has shape {list(shards.local(param).shape)}, unlike what its placements say")
    except ValueError as error:
        raise ValueError(f"{name} cannot be updated as a matrix: {error}") from None


def check_weight(name: str, param: torch.Tensor) -> None:
    if torch.nn.parameter.is_lazy(param):
        raise ValueError(f"{name} belongs to a lazy module, and has no value before that module's first forward")
    weight = shards.local(param)
    if weight.dtype not in (*floats.DTYPES, torch.complex64, torch.complex128):
        raise ValueError(f"{name} has dtype {weight.dtype}, which cannot be trained")
    if weight.layout is not torch.strided or weight.is_nested:
        raise ValueError(f"{name} has layout {weight.layout}; only dense parameters can be trained")
    if weight.is_inference():
        raise ValueError(f"{name} was made in inference mode, so it cannot be trained: clone it")
    if not wrappers.is_subclass(weight):
        overlap.check_storage(name, weight)
