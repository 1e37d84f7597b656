"""A short cut for steady steps on a CPU: the guards, the kernels and autograd's versions in one native call.

On a small model a step's time is Python's. So once a plan of CPU kernels alone has run twice with nothing changed, one
hash is taken of all that it depends on: the parameter groups but for their learning rates, the state, the weights and
the gradients' looks. A later step only writes its inputs, and the native call runs the same kernels if that hash is
the same. Otherwise nothing has happened, and the step takes the ordinary way.

No signal handler can run inside a native call, so none needs holding back. One that runs just before or after it finds
this step in the store's queue: any look at the store then cancels the call, or commits its result.
"""

from __future__ import annotations

import ctypes
import math
import sys
from array import array
from collections.abc import Callable
from functools import partial
from itertools import count
from operator import attrgetter
from typing import Any

import torch

from fusedstep.backends.numba import threads
from fusedstep.engine.gradients import Gradients
from fusedstep.engine.guards import scan
from fusedstep.engine.planner import Planner
from fusedstep.engine.result import Result
from fusedstep.engine.step import inputs_of, scheduled
from fusedstep.state.store import Store

_NO_HASH = 2  # a survey gives an odd number, or 0
_RATE_KEY = sys.intern("lr")
_grad = attrgetter("grad")


class _Job(ctypes.Structure):
    """What guards/replay.ll is given."""

    _fields_ = (
        ("ticket", ctypes.c_int64),  # the number of the attempt that may run, or 0
        ("last_run", ctypes.c_int64),  # the ticket that last did
        ("hash", ctypes.c_int64),
        ("rate_key", ctypes.c_void_p),
        ("room", ctypes.c_void_p),  # for a hash of each tensor
        ("capacity", ctypes.c_int64),
        ("locator", ctypes.c_void_p),
        ("kernels", ctypes.c_void_p),  # the function that runs `launches`
        ("launches", ctypes.c_void_p),
        ("applied", ctypes.c_void_p),  # that field of the result
    )


class Replay:
    @classmethod
    def of(cls, planner: Planner, store: Store, param_groups: list[dict[str, Any]]) -> Replay | None:
        """After an ordinary step from `.grad`. None unless its plan, its tensors and its options allow it."""
        settings, param_list = planner.context.settings, planner.context.param_list
        kernels = threads.as_one_call(planner.recorder.plan.items)
        if kernels is None or settings.spike_guard is not None or settings.ema_buffers is not None:
            return None
        if type(param_groups) is not list or any(type(group) is not dict for group in param_groups):
            return None
        gradients = Gradients(param_list, None)
        found = planner.check_natively(store.state, gradients)
        if found is None or False in gradients.present:
            return None
        written, locator = found
        replay = cls(planner, store, param_groups, kernels, locator, len(written))
        seen: list[torch.Tensor] = []
        replay._job.hash = scan.native().survey(replay._pointer, param_groups, store.state, gradients.tensors, seen)
        # A tensor of the user's among the groups or the state would be taken for one that the step writes.
        return replay if replay._job.hash and sorted(map(id, seen)) == sorted(map(id, written)) else None

    def __init__(
        self,
        planner: Planner,
        store: Store,
        param_groups: list[dict[str, Any]],
        kernels: threads.NativeCall,
        locator: scan.Locator,
        tensor_count: int,
    ) -> None:
        self._planner = planner
        self._context = planner.context
        self._buffers = planner.recorder.buffers
        self._store = store
        self._groups = param_groups
        self._tickets = count(1)
        self._threads = torch.get_num_threads()
        room = array("q", bytes(8 * tensor_count))
        self._job = _Job(
            rate_key=id(_RATE_KEY),
            room=room.buffer_info()[0],
            capacity=tensor_count,
            locator=locator.job_address,
            kernels=kernels.address,
            launches=kernels.job,
            applied=self._buffers.field("applied").data_ptr(),
        )
        self._pointer = ctypes.addressof(self._job)
        self._call = partial(scan.native().replay, self._pointer, param_groups)
        # The hash is of objects' addresses, so no other object may get one of them. State is known by its memory too.
        values = [value for group in param_groups for value in group.values()]
        items = [item for value in values if type(value) is list for item in value]
        keys = [
            key for mapping in (*param_groups, *store.state.values()) if isinstance(mapping, dict) for key in mapping
        ]
        self._kept = room, locator, kernels, [*param_groups], values, items, keys, [*store.state]

    @property
    def has_paid_off(self) -> bool:
        """Whether it has saved more time than it took to make."""
        return bool(self._job.last_run > 16)

    def cancel(self) -> None:
        """For good, and even if a signal handler does so in the middle of `run`."""
        self._job.hash = _NO_HASH

    def run(self, param_groups: list[dict[str, Any]], conclude: Callable[[Result], None]) -> bool:
        """Takes the step, and gives `conclude` its result. False if anything has changed, and then it does nothing."""
        if param_groups is not self._groups or len(param_groups) != len(self._context.options):
            return False
        if torch.get_num_threads() != self._threads:
            return False
        store, job, context = self._store, self._job, self._context
        state, record = store.state, store.progress
        ticket, has_run = next(self._tickets), False

        def commit() -> None:
            nonlocal has_run
            job.ticket = 0
            if job.last_run == ticket and not has_run:
                torch.clear_autocast_cache()
                conclude(Result(context, record, inputs, rates, self._buffers.take_result()))
                has_run = True

        job.ticket = ticket
        store.pending.append(commit)
        rates = []
        for group in param_groups:
            rate = group.get("lr")
            if type(rate) is not float or not 0 <= rate < math.inf:
                break
            rates.append(rate)
        else:
            inputs = inputs_of(context.settings, record, may_be_template=False)
            if context.settings.schedule is not None:
                rates = scheduled(rates, param_groups, context.settings, record)
            self._planner.write_rates(rates)
            self._buffers.write(inputs)
            self._call(state, [*map(_grad, context.param_list.params)], [])
        commit()
        store.pending.clear()
        return has_run
