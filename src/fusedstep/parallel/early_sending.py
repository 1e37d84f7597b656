"""Sends a window under DDP a bucket at a time, so that the traffic can start during the window's closing backward.

One sending is a *round*: the ranks join their weights, send all buckets in a fixed order through the wrapper's
communication hook, and tell each other how it ended. A round is the same with a backward and without one, so a rank
that flushes meets one that optimizes. It sends copies. If a backward raises, all ranks finish the round and discard it,
and every window is still whole.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from fusedstep.backends.base import is_dense
from fusedstep.compat import internals
from fusedstep.parallel.reducer import Reducer
from fusedstep.parallel.replicas import Contribution, Joined
from fusedstep.util import autograd_graph, devices


class _Parcel:
    """One of DDP's buckets."""

    def __init__(self, reducer: Reducer, bucket: Any) -> None:
        self.reducer = reducer
        self.bucket = bucket
        self.params: list[torch.Tensor] = bucket.parameters()
        self._kept: tuple[torch.Tensor, int] | None = None  # and the number of its users while it is only ours

    def memory(self) -> torch.Tensor:
        """For one round. A CPU reuses the last one's if it is free, as page faults would hold up the backward."""
        first = self.params[0]
        if self._kept is not None:
            flat, alone = self._kept
            if (flat.dtype, flat.device, internals.users_of_memory(flat)) == (first.dtype, first.device, alone):
                return flat.detach()
        flat = torch.empty(sum(map(torch.numel, self.params)), dtype=first.dtype, device=first.device)
        self._kept = (flat, internals.users_of_memory(flat)) if flat.is_cpu else None
        return flat.detach()


class SendingOrder:
    """The buckets in the order in which they are sent, and what earlier rounds have shown of the model."""

    def __init__(self, reducers: Sequence[Reducer]) -> None:
        self._reducers = reducers
        self.params = [param for reducer in reducers for param in reducer.trained()]
        self.parcels: list[_Parcel] = []
        self.is_sorted = False  # by the order in which gradients arrive; until then, against that of the parameters
        self.seeks_unused = True  # in the graph, since one that is waited for holds up all later buckets
        self.repeats: bool | None = None  # whether a parameter gets several gradients in one backward

    def fits(self) -> bool:
        """False once a parameter has been frozen or thawed."""
        return [id(param) for reducer in self._reducers for param in reducer.trained()] == [*map(id, self.params)]

    def lay_out(self, turns: Sequence[float]) -> None:
        turn_of = dict(zip(map(id, self.params), turns, strict=True))
        self.parcels = [
            _Parcel(reducer, bucket)
            for reducer in self._reducers
            for bucket in reducer.make_buckets(sorted(reducer.trained(), key=lambda param: turn_of[id(param)]))
        ]


class Sending:
    """It begins with the first bucket that is ready, so a backward that raises earlier involves no other rank."""

    def __init__(
        self, schedule: SendingOrder, group: dist.ProcessGroup, join: Callable[[], Joined], own: Contribution
    ) -> None:
        if not schedule.parcels:
            schedule.lay_out(range(len(schedule.params), 0, -1))
        self._schedule = schedule
        self._group = group
        self._join = join
        self._own = own
        self._lock = threading.RLock()  # autograd has a thread for each GPU
        self._turns: dict[int, int] = {}  # from 1, in the order in which the gradients arrived
        self._waiting = [{*map(id, parcel.params)} for parcel in schedule.parcels]
        self._parcel_of = {key: k for k, keys in enumerate(self._waiting) for key in keys}
        self._sent: list[tuple[torch.Tensor, torch.futures.Future[Any]]] = []
        self._present: set[int] = set()
        self._is_early = False  # buckets may go before the backward has ended
        self._is_stale = False  # a gradient has changed after it was sent
        self._has_repeated = False
        self._joined: Joined | None = None

    @property
    def has_begun(self) -> bool:
        return self._joined is not None

    @contextlib.contextmanager
    def following(self, loss: torch.Tensor) -> Iterator[None]:
        """Around the backward from this loss. Enter it after all other hooks on the gradients are in place."""
        schedule = self._schedule
        self._is_early = not schedule.repeats
        if schedule.seeks_unused:
            nodes = list(autograd_graph.nodes(loss))
            if any(map(autograd_graph.hides_leaves, nodes)):
                self._is_early = schedule.repeats is False
            else:
                used = {id(getattr(node, "variable", None)) for node in nodes}
                self._waiting = [keys & used for keys in self._waiting]
        with contextlib.ExitStack() as handles:
            for param in schedule.params:
                handles.enter_context(param.register_post_accumulate_grad_hook(self._arrive))
            yield
        schedule.seeks_unused = len(self._turns) < len(schedule.params)
        if self._turns:
            schedule.repeats = schedule.repeats or self._has_repeated

    def _arrive(self, param: torch.Tensor) -> None:
        with self._lock:
            k = self._parcel_of[id(param)]
            self._is_stale |= k < len(self._sent)
            self._has_repeated |= id(param) in self._turns
            self._turns.setdefault(id(param), len(self._turns) + 1)
            self._waiting[k].discard(id(param))
            # The last bucket is ready only as the backward ends, so it may as well wait to see it end.
            while self._is_early and len(self._sent) < len(self._waiting) - 1 and not self._waiting[len(self._sent)]:
                self._send_next(self._own)

    def begin(self) -> Joined:
        if self._joined is None:
            self._joined = self._join()
        return self._joined

    def _send_next(self, own: Contribution | None) -> None:
        share, parcel = self.begin().share, self._schedule.parcels[len(self._sent)]
        divisor = parcel.reducer.divisor()
        with devices.outside_autograd():
            flat = parcel.memory()
            share = devices.move(share, flat.device) / divisor
            if own is not None:
                own.prepare()
            for param, view in zip(parcel.params, _views(flat, parcel.params), strict=True):
                if own is not None and own.write(param, share, view):
                    self._present.add(id(param))
                elif own is not None and not own.covers(param) and param.grad is not None:
                    torch.div(param.grad, divisor, out=view)  # of another optimizer, and DDP would average it too
                    self._present.add(id(param))
                else:
                    view.zero_()
            parcel.bucket.set_buffer(flat)
            self._sent.append((flat, parcel.reducer.run_hook(parcel.bucket)))

    def finish(self, has_failed: bool = False) -> Joined | None:
        """Leaves the average in `.grad`.

        None, with nothing changed, if the round is discarded. It waits for the device.
        """
        schedule = self._schedule
        while len(self._sent) < len(schedule.parcels):
            self._send_next(None if has_failed else self._own)
        joined, last = self.begin(), len(schedule.params)
        turns = [self._turns.get(id(param), last) if self._turns else 0 for param in schedule.params]
        present = [id(param) in self._present for param in schedule.params]
        numbers = np.array([has_failed or self._is_stale, *present, *turns], np.float64)
        averages = []
        for parcel, (flat, future) in zip(schedule.parcels, self._sent, strict=True):
            result = future.wait()  # before the next collective, as a hook may chain several of its own
            result = result[0] if isinstance(result, list) else result
            averages.append(flat if result.data_ptr() == flat.data_ptr() else flat.copy_(result))
            parcel.bucket.set_buffer(flat.new_empty(0))
        self._sent = []
        message = devices.upload(numbers, joined.share.device)
        dist.all_reduce(message, group=self._group)
        is_discarded, *figures = message.tolist()
        if is_discarded:
            return None
        anywhere = {id(param) for param, count in zip(schedule.params, figures[:last], strict=True) if count}
        for parcel, flat in zip(schedule.parcels, averages, strict=True):
            for param, view in zip(parcel.params, _views(flat, parcel.params), strict=True):
                param.grad = view if id(param) in anywhere else None
        self._own.keep_local(self._parcel_of.keys(), joined.share)
        if not schedule.is_sorted:  # only after the first round, which is where hooks such as PowerSGD allow it
            schedule.is_sorted = True
            if any(figures[last:]):
                schedule.lay_out(figures[last:])
        return joined


def _views(flat: torch.Tensor, params: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Each in the order of its parameter's memory."""
    parts = flat.split([param.numel() for param in params])
    return [
        part.as_strided(param.shape, param.stride()) if is_dense(param) else part.view(param.shape)
        for part, param in zip(parts, params, strict=True)
    ]
