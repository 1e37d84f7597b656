"""One tensor's part of a plan: what was checked of it, and the programs that update it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch

from fusedstep.backends import choice
from fusedstep.backends.base import Operand, is_dense
from fusedstep.compiler import passes
from fusedstep.compiler.formats import floats
from fusedstep.compiler.formats.weights import WEIGHT
from fusedstep.compiler.programs import GRADIENT
from fusedstep.compiler.rule import Rule
from fusedstep.engine.gradients import check_pair
from fusedstep.engine.guards.scan import Look, fingerprint
from fusedstep.options import GroupOptions, Settings
from fusedstep.parallel import shards
from fusedstep.state.convert import Entry
from fusedstep.state.layout import Layout, check_weight
from fusedstep.state.live import prepare
from fusedstep.util import devices, overlap, wrappers


def look_of(gradient: torch.Tensor, is_sparse: bool) -> Look:
    """A sparse gradient's rows are contiguous, and their number may change."""
    return Look(gradient.dtype, gradient.device, gradient.shape[1:], None, False) if is_sparse else Look.of(gradient)


class Slot:
    """It holds no state, so state that is deleted or moved to another device frees its memory at once.

    Making one checks the tensor and its gradient. `adopt` then completes it, unless the optimizer only measures.
    """

    def __init__(self, index: int, name: str, param: torch.Tensor, gradient: torch.Tensor, is_sparse: bool) -> None:
        check_weight(name, param)
        weight = shards.real(param)
        if not is_sparse:  # or it was checked when it was cut into rows
            check_pair(name, gradient, weight)
        overlap.check_storage(f"the gradient of {name}", gradient)
        self.index, self.name, self.param, self.device, self.is_sparse = index, name, param, weight.device, is_sparse
        self.is_opaque = wrappers.is_opaque(shards.local(param))  # each step then works on a copy, and writes it back
        self.gradient = look_of(gradient, is_sparse)
        self.ceiling = torch.finfo(floats.arithmetic(weight.dtype)).max  # for the gradient's elements
        self.first_element = shards.first_element(param)
        self.size = param.numel() * (2 if param.is_complex() else 1)  # on all ranks
        self.matrices, self.has_scratch = (1, 1, self.size), False
        self.layout: Layout | None = None
        self.recipe: passes.Recipe | None = None
        self.keys: list[object] = []  # of the state, the user's own included
        self.operand = Operand(index, 1, weight.numel(), {}, {})
        self.spans: list[tuple[int, int]] = []
        self.on_kernels = is_dense(gradient) and not gradient.is_neg() and not is_sparse
        self._seen = fingerprint(self.watched({}))

    def adopt(
        self,
        source: Mapping[str, Any],
        gradient: torch.Tensor,
        options: GroupOptions,
        settings: Settings,
        home: torch.device,
    ) -> Entry:
        """Returns the state as the step needs it, with its cells on `home`. It leaves `source` as it is."""
        name, param, options = self.name, self.param, options.for_param(self.name, self.param)
        static, needs = options.static, passes.needs(options.static.rule)
        if needs.matrices:
            self._check_matrices(static.rule)
        if self.is_sparse and (needs.whole_tensor or not static.rule.sparse):
            raise ValueError(f"the gradient of {name} is sparse, which this optimizer does not take")
        averages = settings.ema is not None
        layout, entry = prepare(name, param, source, options, averages, self.is_sparse, home, gradient)
        self.layout = layout
        if layout.by_row and not shards.keeps_rows_whole(param):
            raise ValueError(f"{name} is updated row by row, so it can be sharded along dimension 0 only")
        recipe = self.recipe = passes.Recipe(
            rule=static.rule,
            weights=layout.weights,
            moments=layout.moments,
            gradient=gradient.dtype,
            count=entry[passes.COUNT].dtype,
            sums=devices.sum_type(self.device, layout.weights.dtype),
            maximize=static.maximize,
            clamps=settings.clipping.clamps,
            averages=layout.averages,
            stats=settings.stats,
            sparse=self.is_sparse,
            counts_rows=layout.counts_rows,
            moves_touched_rows=layout.by_row and static.is_embedding,
        )
        self.rounds = passes.update(recipe)
        *batch, rows, columns = static.rule.matrices(tuple(param.shape))
        self.matrices, self.has_scratch = (math.prod(batch), rows, columns), needs.matrices
        if needs.squares:
            self.ceiling = 0.99 * self.ceiling**0.5
        operand = layout.operand(self.index, param, entry)
        for label, array in self.labelled(entry):
            overlap.check_elements(label, array)
        programs = [each.program for each in self.rounds if each.program]
        gradient = self._walked(gradient)
        self.on_kernels = all(choice.takes(program, operand, gradient, self.is_sparse) for program in programs)
        self.on_kernels &= not self.is_opaque
        self.keys, self.operand = list(entry), operand.bare()
        lasting = [array for key, array in operand.arrays.items() if not (key == WEIGHT and self.is_opaque)]
        self.spans = [overlap.span(array) for array in lasting if array.numel()]
        self._seen = fingerprint(self.watched(entry))
        return entry

    def _check_matrices(self, rule: Rule) -> None:
        try:
            if self.param.is_complex():
                raise ValueError("it is complex")
            if math.prod(shape := rule.matrices(tuple(self.param.shape))) != self.param.numel() or len(shape) < 2:
                raise ValueError(f"its shape {list(self.param.shape)} cannot be seen as {list(shape)}")
            shards.row_group(self.param)
        except ValueError as error:
            raise ValueError(f"{self.name} cannot be updated as a matrix: {error}") from None

    def _walked(self, gradient: torch.Tensor) -> torch.Tensor:
        """With its dimensions in the order of the operand's."""
        return gradient.movedim(1, -1) if self.layout and self.layout.channels_last else gradient

    def watched(self, entry: Mapping[Any, Any]) -> list[torch.Tensor]:
        """The weight and the state that a step reads and writes."""
        return [
            shards.local(self.param),
            *(shards.local(entry[key]) for key in (self.layout.keys if self.layout else ())),
        ]

    def labelled(self, entry: Mapping[Any, Any]) -> list[tuple[str, torch.Tensor]]:
        arrays = self.layout.operand(self.index, self.param, entry).arrays if self.layout else {}
        return [(self.name if key == WEIGHT else f"{key!r} of {self.name}", array) for key, array in arrays.items()]

    def holds(self, entry: Any, gradient: torch.Tensor | None, is_sparse: bool) -> bool:
        """Whether all is still as it was when it was checked."""
        try:
            if gradient is not None and look_of(gradient, is_sparse) != self.gradient:
                return False
            if self.layout and list(entry) != self.keys:
                return False
            return fingerprint(self.watched(entry)) == self._seen
        except (TypeError, AttributeError, RuntimeError):  # something that is no dense tensor has been put there
            return False

    def live(self, entry: Mapping[Any, Any], gradient: torch.Tensor, rows: torch.Tensor | None) -> Operand:
        """With this step's tensors, for a launch that cannot be kept."""
        operand = self.layout.operand(self.index, self.param, entry) if self.layout else self.operand
        operand = operand._replace(arrays=operand.arrays | {GRADIENT: self._walked(gradient.detach())})
        if rows is None:
            return operand
        return operand._replace(rows=len(rows), columns=gradient.shape[1:].numel(), row_index=rows)
