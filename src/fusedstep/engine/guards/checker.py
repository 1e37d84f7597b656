"""Checks the tensors that join a plan, and readies their state."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from fusedstep.compiler import passes
from fusedstep.engine.gradients import Gradients
from fusedstep.engine.guards import scan
from fusedstep.engine.guards.checked import CheckedTensor
from fusedstep.options import GroupOptions, Settings
from fusedstep.state.blank import BlankState
from fusedstep.state.convert import Entry

_KINDS = 256  # of tensors that it remembers


class Checker:
    """A model has few kinds of tensor. One that has no state yet, and looks like an earlier one, is checked as that."""

    def __init__(self, settings: Settings, home: torch.device) -> None:
        self._settings = settings
        self._home = home
        self._kinds: dict[object, tuple[CheckedTensor, BlankState]] = {}

    def check(
        self,
        index: int,
        name: str,
        param: torch.Tensor,
        gradients: Gradients,
        source: Any,
        options: GroupOptions,
    ) -> tuple[CheckedTensor, Entry]:
        """The tensor, and its state as a step needs it. `source`, the state as it is, stays unchanged."""
        gradient = gradients.by_index()[index]
        is_new = type(source) is dict and not source and index not in gradients.rows and index not in gradients.stored
        looks = scan.looks([param, gradient]) if is_new and _are_aligned(param, gradient) else None
        if looks is not None and (known := self._kinds.get((options, looks))) is not None:
            entry = known[1].make(param)
            return known[0].twin(index, name, param, entry), entry
        tensor = CheckedTensor(index, name, param, gradients)
        entry = tensor.bind_state(source, gradient, options, self._settings, self._home)
        if looks is not None and len(self._kinds) < _KINDS and tensor.layout is not None:
            blank = BlankState.like(entry, param, tensor.layout, options.for_param(name, param))
            if blank is not None:
                self._kinds[options, looks] = tensor, blank
        return tensor, entry


def _are_aligned(param: torch.Tensor, gradient: torch.Tensor) -> bool:
    """Whether kernels can take the two depends on their looks, and on this."""
    if type(param) not in (torch.Tensor, torch.nn.Parameter) or param.layout is not torch.strided:
        return False
    return not (param.data_ptr() % param.itemsize or gradient.data_ptr() % gradient.itemsize)


def with_own_count(entry: Any, taken: set[int | None]) -> Any:
    """Parameters that were given one count between them each get their own, as each advances it."""
    count = entry.get(passes.COUNT) if entry and isinstance(entry, Mapping) else None
    if type(count) is not torch.Tensor or count.layout is not torch.strided:
        return entry
    if count.data_ptr() in taken:
        return {**entry, passes.COUNT: count.clone()}
    taken.add(count.data_ptr())
    return entry
