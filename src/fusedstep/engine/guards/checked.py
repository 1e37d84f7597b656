"""What was checked of one parameter, its gradient and its state, and the programs that update it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from itertools import compress
from typing import Any

import torch

from fusedstep.backends.base import Operand, is_addressable, is_dense
from fusedstep.compiler import passes
from fusedstep.compiler.fields import Constants
from fusedstep.compiler.formats import floats
from fusedstep.compiler.formats.sum_formats import scales_of
from fusedstep.compiler.formats.weights import WEIGHT
from fusedstep.compiler.programs import GRADIENT
from fusedstep.engine import sparse
from fusedstep.engine.gradients import Gradients, StoredSum, check_pair
from fusedstep.engine.guards import scan
from fusedstep.engine.guards.scan import Look
from fusedstep.options import GroupOptions, Settings
from fusedstep.parallel import shards
from fusedstep.parallel.placement import Placement
from fusedstep.state.convert import Entry
from fusedstep.state.layout import Layout, block_rows, check_matrices, check_weight
from fusedstep.state.live import prepare
from fusedstep.util import devices, overlap, wrappers

NOT_A_TENSOR = (KeyError, TypeError, AttributeError, RuntimeError)
"""What a comparison raises if something that is no dense tensor has been put in the place of one."""

_NO_LOOK = bytes(8)  # which no tensor matches
_SCALES = scales_of(GRADIENT)


def _look_of(gradient: torch.Tensor, is_sparse: bool) -> Look:
    """A sparse gradient's rows are contiguous, and their number may change."""
    return Look(gradient.dtype, gradient.device, gradient.shape[1:], None, False) if is_sparse else Look.of(gradient)


class CheckedTensor:
    """It holds no state, so state that is deleted or moved to another device frees its memory at once.

    Making one checks the weight and its gradient. `bind_state` then completes it, unless the optimizer only measures.
    """

    def __init__(self, index: int, name: str, param: torch.Tensor, gradients: Gradients) -> None:
        gradient, is_sparse, stored = gradients.by_index()[index], index in gradients.rows, gradients.stored.get(index)
        check_weight(name, param)
        weight = shards.real(param)
        if not is_sparse:  # or it was checked when it was cut into rows
            check_pair(name, gradient, weight, stored)
        overlap.check_storage(f"the gradient of {name}", gradient)
        self.index = index
        self.name = name
        self.param = param
        self.device = weight.device
        self.is_sparse = is_sparse
        self.is_opaque = wrappers.is_opaque(shards.local(param))  # each step then works on a copy, and writes it back
        self.on_kernels = is_dense(gradient) and not gradient.is_neg() and not is_sparse
        self.gradient = _look_of(gradient, is_sparse)
        size = param.numel() * (2 if param.is_complex() else 1)
        ceiling = torch.finfo(floats.arithmetic(weight.dtype)).max
        self.constants = Constants(index, shards.first_element(param), ceiling, max(size, 1), 1, max(size, 1))
        self._scales = {_SCALES: stored.scales.data_ptr()} if stored and stored.scales is not None else {}
        rows, columns = block_rows(weight) if self._scales else (1, weight.numel())
        self.operand = Operand(index, rows, columns, {}, self._scales)
        self.layout: Layout | None = None
        self.recipe: passes.Recipe | None = None
        self.spans: list[tuple[int, int]] = []  # of the memory that a step writes

        # What the guards compare.
        self.keys: list[object] = []  # of the state, in its order, the user's own included
        self.is_ours: list[bool] = []  # for each of those keys, whether a step reads it
        self.weight_seen = scan.fingerprint([shards.local(param)])
        self.state_seen = b""
        self.gradient_seen = _NO_LOOK if is_sparse or stored else scan.looks([gradient]) or _NO_LOOK

    def expects(self, gradients: Gradients) -> bool:
        """Whether its gradient among these is like the one that was checked. Kernels keep the address of scales."""
        stored = gradients.stored.get(self.index)
        if stored and stored.scales is not None and stored.scales.data_ptr() != self._scales.get(_SCALES):
            return False
        return _look_of(gradients.by_index()[self.index], self.index in gradients.rows) == self.gradient

    def bind_state(
        self,
        source: Mapping[str, Any],
        gradient: torch.Tensor,
        options: GroupOptions,
        settings: Settings,
        home: torch.device,
    ) -> Entry:
        """Returns the state as the step needs it, with its cells on `home`. It leaves `source` as it is."""
        name, param = self.name, self.param
        options = options.for_param(name, param)
        static = options.static
        needs = passes.needs(static.rule)
        if needs.matrices:
            check_matrices(name, param, static.rule)
        if self.is_sparse and (needs.whole_tensor or not static.rule.sparse):
            raise ValueError(f"the gradient of {name} is sparse, which this optimizer does not take")
        late = [each.key for each in static.rule.moments() if each.per == "element" and isinstance(each.initial, str)]
        if self.is_sparse and late:
            raise ValueError(
                f"the gradient of {name} is sparse, so rows that come later would miss {late[0]!r}'s start"
            )
        layout, entry = prepare(name, param, source, options, settings.ema is not None, self.is_sparse, home, gradient)
        self.layout = layout
        if self._scales and layout.channels_last:
            raise ValueError(f"{name} became channels_last after its int8 sum was made: make a new Stepper")
        if layout.by_row and not shards.keeps_rows_whole(param):
            raise ValueError(f"{name} is updated row by row, so it can be sharded along dimension 0 only")
        if needs.counts_elements and shards.is_distributed(param) and not Placement.of(param).is_one_range():
            raise ValueError(
                f"the rule of {name} goes by an element's index, as Prodigy's slice_p and random draws do, so the "
                f"tensor can be sharded by ranges of rows only, not as {param.placements}"  # type: ignore[attr-defined]
            )
        self.recipe = passes.Recipe(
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
        self.rounds = passes.update(self.recipe)
        *_, rows, columns = static.rule.matrices(tuple(param.shape))
        ceiling = 0.99 * math.sqrt(self.constants.ceiling) if needs.squares else self.constants.ceiling
        self.constants = self.constants._replace(ceiling=ceiling, rows=max(rows, 1), columns=max(columns, 1))

        operand = layout.operand(self.index, param, entry)
        for label, array in self.labelled(entry):
            overlap.check_elements(label, array)
        programs = [each.program for each in self.rounds if each.program]
        gradient = self._walked(gradient)
        is_taken = all(is_addressable(program, operand, gradient, self.is_sparse) for program in programs)
        self.on_kernels = is_taken and not self.is_opaque
        self.operand = operand._replace(arrays={}, addresses=operand.addresses | self._scales)
        lasting = {key: array for key, array in operand.arrays.items() if not (key == WEIGHT and self.is_opaque)}
        self._extents = {key: overlap.extent(array) for key, array in lasting.items() if array.numel()}
        self.keys = list(entry)
        self.is_ours = [key in layout.keys for key in entry]
        self._note_memory(self.written(entry))
        return entry

    def twin(self, index: int, name: str, param: torch.Tensor, entry: Entry) -> CheckedTensor:
        """For an ordinary tensor whose weight, gradient and new state look just as this one's did."""
        twin = object.__new__(CheckedTensor)
        vars(twin).update(vars(self), index=index, name=name, param=param)
        addresses = dict(zip(entry, map(torch.Tensor.data_ptr, entry.values()), strict=True))
        addresses[WEIGHT] = param.data_ptr()
        twin.operand = Operand(index, self.operand.rows, self.operand.columns, {}, addresses)
        twin.constants = Constants(index, *self.constants[1:])
        twin._note_memory([param, *entry.values()])
        return twin

    def _note_memory(self, written: list[torch.Tensor]) -> None:
        addresses, seen = self.operand.addresses, scan.fingerprint(written)
        self.spans = [(addresses[key], addresses[key] + extent) for key, extent in self._extents.items()]
        self.weight_seen = seen[: len(self.weight_seen)]
        self.state_seen = seen[len(self.weight_seen) :]

    def _walked(self, gradient: torch.Tensor) -> torch.Tensor:
        """With its dimensions in the order of the operand's."""
        return gradient.movedim(1, -1) if self.layout and self.layout.channels_last else gradient

    def written(self, entry: Mapping[Any, Any]) -> list[torch.Tensor]:
        """The weight and the state that a step reads and writes."""
        return shards.all_local([self.param, *(entry[key] for key in compress(self.keys, self.is_ours))])

    def labelled(self, entry: Mapping[Any, Any]) -> list[tuple[str, torch.Tensor]]:
        arrays = self.layout.operand(self.index, self.param, entry).arrays if self.layout else {}
        return [(self.name if key == WEIGHT else f"{key!r} of {self.name}", array) for key, array in arrays.items()]

    def holds(self, entry: Any) -> bool:
        """Whether the weight and the state are still as they were when they were checked."""
        try:
            if self.layout and list(entry) != self.keys:
                return False
            return scan.fingerprint(self.written(entry)) == self.weight_seen + self.state_seen
        except NOT_A_TENSOR:
            return False

    def live(
        self, entry: Mapping[Any, Any], gradient: torch.Tensor, rows: torch.Tensor | None, stored: StoredSum | None
    ) -> Operand:
        """With this step's tensors, for an item that is bound anew at each step."""
        operand = self.layout.operand(self.index, self.param, entry) if self.layout else self.operand
        if rows is not None and rows.is_cuda:
            rows, gradient = sparse.distinct(self.name, rows, gradient, shards.local(self.param).shape)
        operand = operand._replace(arrays=operand.arrays | {GRADIENT: self._walked(gradient.detach())})
        if stored and stored.scales is not None:
            operand.arrays[_SCALES] = stored.scales
            operand.addresses.update(self._scales)
        if rows is None:
            return operand
        return operand._replace(rows=len(rows), columns=gradient.shape[1:].numel(), row_index=rows)
