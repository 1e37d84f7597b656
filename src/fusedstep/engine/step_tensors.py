"""The tensors of the step in hand, for the items that cannot be bound to addresses once and for all."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from fusedstep.backends.base import Operand
from fusedstep.engine.gradients import Gradients
from fusedstep.engine.guards.checked import CheckedTensor


class StepTensors:
    """It keeps them alive while kernels use them, and none between steps."""

    def __init__(self, checked: Mapping[int, CheckedTensor]) -> None:
        self.checked = checked
        self.release()

    def hold(self, state: Mapping[Any, Any], gradients: Gradients, written: list[torch.Tensor]) -> None:
        self._state = state
        self._gradients: Gradients | None = gradients
        self._operands: dict[tuple[int, bool], Operand] = {}
        self.written = written

    def release(self) -> None:
        self._state = {}
        self._gradients = None
        self._operands = {}
        self.written = []

    def gradients(self) -> dict[int, torch.Tensor]:
        """By their parameter's index."""
        assert self._gradients is not None
        return self._gradients.by_index()

    def rows(self) -> dict[int, torch.Tensor]:
        """Of the sparse gradients, by their parameter's index."""
        assert self._gradients is not None
        return self._gradients.rows

    def entry(self, index: int) -> Mapping[Any, Any]:
        """The state of one parameter."""
        entry: Mapping[Any, Any] = self._state.get(self.checked[index].param, {})
        return entry

    def operands(self, indices: Mapping[int, object], whole: bool = False) -> list[Operand]:
        """This is a `LiveOperands`. An operand stays one object for the step, so a row program can add to it."""
        assert self._gradients is not None
        gradients, operands = self.gradients(), []
        for index in filter(indices.__contains__, gradients):
            rows = None if whole else self._gradients.rows.get(index)
            key = index, rows is None
            if key not in self._operands:
                stored = self._gradients.stored.get(index)
                self._operands[key] = self.checked[index].live(self.entry(index), gradients[index], rows, stored)
            operands.append(self._operands[key])
        return operands
