"""Steps that are captured in CUDA graphs.

A graph's replay runs no Python. So the step's inputs are frozen in a pinned block that the graph uploads, the progress
is carried on the device, and the graph ends by downloading its result and the inputs that it used. The host reads
those when somebody looks.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, NoReturn

import numpy as np
import torch

from fusedstep.compiler.fields import PROGRESS, Inputs, Verdict
from fusedstep.engine.buffers import Buffers
from fusedstep.engine.guards.checked import NOT_A_TENSOR
from fusedstep.engine.guards.scan import fingerprint
from fusedstep.engine.record import Recorder
from fusedstep.engine.result import Result
from fusedstep.engine.staging import StagingBlock
from fusedstep.engine.step import Given, OptimizerStep
from fusedstep.options import Settings
from fusedstep.parallel import shards
from fusedstep.state.store import Store
from fusedstep.util import devices

State = Mapping[Any, Any]

WARM_UP = "its state and its kernels must exist first: apply one ordinary step with these tensors and options"
_NOT_ASKED_FOR = "a step with capturable=False", "pass capturable=True to the optimizer"
_SPARE_BLOCKS = 16  # pinned memory cannot be allocated during a capture


def refuse(what: str, why: str) -> NoReturn:
    raise RuntimeError(f"{what} cannot be captured in a CUDA graph: {why}")


def refuse_stepper() -> None:
    if devices.is_capturing():
        refuse("a Stepper", "the host keeps its window and its loss scale; capture the optimizer's own step()")


def without_tensor_rates(param_groups: Sequence[dict[str, Any]], settings: Settings) -> list[dict[str, Any]]:
    """Groups that can be read with no wait. It refuses the options that need the host at each step."""
    if settings.schedule is not None:
        refuse("schedule=", "it is Python; give lr as a CUDA tensor, and set that between replays")
    for name in ("spike_guard", "ema_warmup", "ema_buffers", "norm_group"):
        if getattr(settings, name):
            refuse(f"{name}=", "it needs the host at every step")
    for group in param_groups:
        if not group.get("capturable"):
            refuse(*_NOT_ASKED_FOR)
        for key, value in group.items():
            parts = value if isinstance(value, tuple | list) and key != "params" else [value]
            tensors = [part for part in parts if isinstance(part, torch.Tensor)]
            if key == "lr" and not all(rate.is_cuda for rate in tensors):
                refuse("a rate in a CPU tensor", "a replay would not see it change; put it on the GPU")
            if tensors and key != "lr" and not str(key).endswith("_lr"):  # those are a scheduler's notes
                refuse(f"a tensor as {key}", "only lr may change between replays")
    return [group | {"lr": 0.0} if isinstance(group.get("lr"), torch.Tensor) else group for group in param_groups]


def check_plan(recorder: Recorder) -> None:
    home = recorder.buffers.device
    for tensor in recorder.tensors.checked.values():
        what = f"the step of {tensor.name}"
        if tensor.device.type != "cuda" or (tensor.device != home and home.type == "cuda"):
            refuse(what, f"it is on {tensor.device}, and all parameters must be on one GPU")
        if shards.is_distributed(tensor.param):
            refuse(what, "it is a DTensor, whose norm needs a collective")
    if (host_call := recorder.plan.first_host_call()) is not None:
        refuse("this step", host_call.why)
    if home.type == "cuda" and not recorder.is_capturable:  # that key of the groups is a field of the user's rule
        refuse(*_NOT_ASKED_FOR)


class _Capture:
    """It keeps alive all that its graph reads and writes. Make it when the step is prepared."""

    def __init__(self, step: OptimizerStep, block: StagingBlock, log: torch.Tensor) -> None:
        engine = step.engine
        self._plan = step.plan
        self._inputs = step.recorder.buffers.inputs
        self._context = step.planner.context
        self._rates = engine.groups.rates
        self._is_scaled = step.is_scaled
        self._block = block
        self._log: np.ndarray = log.numpy()
        self._tensors = [step.recorder.tensors.checked[index] for index in step.recorder.tensors.gradients()]
        self._entries = {tensor.param: dict(engine.store.state[tensor.param]) for tensor in self._tensors}
        self._held = [tensor.detach() for tensor in self._written(engine.store.state)]

    @property
    def serial(self) -> float:
        """The number of its last replay, among those of all the optimizer's graphs."""
        return float(self._log[0])

    def _written(self, state: State) -> list[torch.Tensor]:
        return [array for tensor in self._tensors for array in tensor.written(state.get(tensor.param, {}))]

    def is_stale(self, state: State) -> bool:
        """Whether the optimizer now has other weights or state than those that the graph writes."""
        try:
            return fingerprint(self._written(state)) != fingerprint(self._held)
        except NOT_A_TENSOR:
            return True

    def disarm(self) -> None:
        """From now on its replays find no gradients, and write nothing."""
        self._inputs.columns_in(self._block.host_inputs)["present"].fill(0)
        self._tensors = []
        self._entries = {}
        self._held = []

    def restore_state(self, store: Store) -> None:
        """The warm-up may turn out to have been skipped, which takes back the state that it made."""
        for param, entry in self._entries.items():
            if not store.state.get(param):
                store.put(param, entry)

    def commit(self, store: Store) -> Result:
        """Of its last replay."""
        used = self._log[1:].copy()
        inputs = Inputs(*self._inputs.singles.unpack_from(used.data))
        by_group = dict(
            zip(self._context.param_list.groups, self._inputs.columns_in(used)["lr"].tolist(), strict=False)
        )
        rates = [by_group.get(g, rate) for g, rate in enumerate(self._rates)]
        result = Result(self._context, store.progress, inputs, rates, self._block.host_result.tobytes())
        result.is_scaled = self._is_scaled
        result.commit()
        return result


class Graphs:
    """Those of one optimizer. Nothing tells it that a graph is gone, so it keeps every capture."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        with devices.outside_autograd():
            self._progress = torch.zeros(len(PROGRESS), dtype=torch.float64, device=device)
            self._serial = torch.zeros(1, dtype=torch.float64, device=device)
        self._recorder: Recorder | None = None
        self._spare: list[tuple[StagingBlock, torch.Tensor]] = []  # each with room for a log
        self._captures: list[_Capture] = []
        self._unseen: list[_Capture] = []  # made since the host last looked
        self._committed = 0.0  # the serial number of the last replay that the host knows
        self._news: Result | None = None

    def follow(self, recorder: Recorder) -> None:
        """After an ordinary step of this recorder's plan, which can then be captured."""
        buffers = recorder.buffers
        self._progress.copy_(devices.move(_next_progress(buffers), self.device))
        if len(self._spare) < _SPARE_BLOCKS or recorder is not self._recorder:
            size = len(self._serial) + len(buffers.inputs.tensor)
            with devices.outside_autograd():
                logs = devices.pinned(torch.zeros(_SPARE_BLOCKS, size, dtype=torch.float64, device=devices.CPU))
                self._spare = list(zip(buffers.pool.allocate(_SPARE_BLOCKS), logs, strict=True))
        self._recorder = recorder
        self._news = None

    def follows(self, recorder: Recorder) -> bool:
        return recorder is self._recorder and recorder.buffers.device == self.device

    def capture(self, step: OptimizerStep, given: Given, rates: Sequence[object]) -> None:
        """Runs the plan as an ordinary step does, but for where its inputs come from. `rates` are the groups' own."""
        assert self._recorder is not None
        if not self._spare:
            refuse("this step", f"after {_SPARE_BLOCKS} captures in a row, an ordinary step must come first")
        buffers = self._recorder.buffers
        from_tensors = [*zip(map(buffers.field, PROGRESS), self._progress.split(1), strict=True)]
        from_tensors += _tensor_rates(buffers.field("lr"), [rates[g] for g in step.engine.groups.param_list.groups])
        block, log = self._spare.pop()
        buffers.captured_block = block
        try:
            step.prepare(given, from_tensors)
            capture = _Capture(step, block, log)
            step.plan.run()
            self._progress.copy_(_next_progress(buffers))
            log.copy_(torch.cat([self._serial.add_(1), buffers.inputs.tensor]), non_blocking=True)
        finally:
            buffers.captured_block = None
            self._recorder.tensors.release()
        self._captures.append(capture)
        self._unseen.append(capture)
        step.engine.store.follow_graphs = self._commit

    def _commit(self, store: Store) -> None:
        torch.cuda.synchronize(self.device)  # a replay may be on any stream
        while self._unseen:
            self._unseen.pop().restore_state(store)
        last = max(self._captures, key=attrgetter("serial"))
        if last.serial > self._committed:
            self._committed = last.serial
            self._news = last.commit(store)

    def take_result(self, store: Store) -> Result | None:
        """Of the last replay, if that came after the last result that was taken."""
        if self._captures:
            store.settle()
        news, self._news = self._news, None
        return news

    def disarm_stale(self, store: Store) -> bool:
        """Returns whether any graph writes weights or state that the optimizer no longer has."""
        stale = [capture for capture in self._captures if capture.is_stale(store.state)]
        for capture in stale:
            capture.disarm()
        return bool(stale)


def _next_progress(buffers: Buffers) -> torch.Tensor:
    end = len(Verdict._fields)
    return buffers.result.tensor[end - len(PROGRESS) : end]


def _tensor_rates(column: torch.Tensor, rates: list[object]) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each run of neighbours in the column that share a tensor as their rate, with that tensor."""
    for _, run in groupby(range(len(rates)), lambda index: id(rates[index])):
        indices = list(run)
        if isinstance(rate := rates[indices[0]], torch.Tensor):
            yield column[indices[0] : indices[-1] + 1], rate
