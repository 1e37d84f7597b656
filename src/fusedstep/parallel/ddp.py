"""A window under DistributedDataParallel. What fusedstep knows of DDP's private members is here and in reducer.py."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from fusedstep.compat import ddp_search
from fusedstep.parallel import ranks
from fusedstep.parallel.early_sending import Sending, SendingOrder
from fusedstep.parallel.reducer import Reducer, check_wrapper, may_join
from fusedstep.parallel.replicas import Contribution, Joined, Replicas, Tally, are_all_empty, as_gradient_of
from fusedstep.util import devices


def find(model: nn.Module, holds_back: bool) -> Replicas | None:
    modules = list(model.modules())
    composable = sys.modules.get("torch.distributed._composable.replicate")
    if composable is not None and any(isinstance(module, composable.DDP) for module in modules):
        raise ValueError("the composable replicate() is not supported: use DistributedDataParallel")
    wrapped = [module for module in modules if isinstance(module, DistributedDataParallel)]
    if not wrapped and ranks.are_several():
        wrapped = ddp_search.wrappers_around(model)
    for ddp in wrapped:
        check_wrapper(ddp)
    return _Ddp(wrapped, holds_back) if wrapped else None


class _Ddp(Replicas):
    name = "DDP"

    def __init__(self, modules: list[Any], holds_back: bool) -> None:
        self._modules, self._reducers = modules, list(map(Reducer, modules))
        self.groups = [modules[0].process_group]
        self._holds = False
        self._told: devices.Readback | None = None  # the last window's count of ranks that reset a reducer
        self.fails_together = self.groups[0].size() == 1
        can_overlap = not self.fails_together and all(reducer.can_make_buckets() for reducer in self._reducers)
        self._schedule = SendingOrder(self._reducers) if can_overlap else None
        if holds_back or not self.sends_in_backward():
            self._hold()

    def _hold(self) -> None:
        for reducer in () if self._holds else self._reducers:
            reducer.hold()
        self._holds = True

    def sends_in_backward(self) -> bool:
        if any(reducer.is_held for reducer in self._reducers):  # perhaps by another Stepper, which accumulates
            self._hold()
        return not self._holds

    def mute(self, params: Sequence[torch.Tensor], loss: torch.Tensor) -> list[RemovableHandle]:
        def drop(param: torch.Tensor, _: object) -> Any:  # zeros would count as a use
            for reducer in self._reducers:
                reducer.note_dropped(param)
            return (None,)

        dropped = {id(p): p for p in params if all(reducer.may_lack_gradient(p) for reducer in self._reducers)}
        handles = super().mute([param for param in params if id(param) not in dropped], loss)
        for param in dropped.values():
            handles.append(torch.autograd.graph.get_gradient_edge(param).node.register_prehook(partial(drop, param)))
        return handles

    def settle(self) -> None:
        for reducer in self._reducers:
            reducer.sort_buckets()

    def join(self, tally: Tally, params: Sequence[torch.Tensor], present: Sequence[bool]) -> Joined:
        if any(map(may_join, self._modules)):
            raise RuntimeError(
                "DDP's join() is not supported: a rank that has joined would miss the Stepper's all-reduce"
            )
        self.settle()  # the user's own backward may have sent the first gradients
        return super().join(tally, params, present)

    def backward_and_send(self, loss: torch.Tensor, backward: Callable[[torch.Tensor], None], joined: Joined) -> Joined:
        """If it raises on one rank, that one still sends what the others wait for, and all drop the micro-batch."""
        for reducer in self._reducers:
            loss = reducer.with_gradients_at_hand(loss)
        for reducer in self._reducers:
            reducer.arm(loss)
        try:
            backward(loss)
            if False in [reducer.end() for reducer in self._reducers]:
                raise RuntimeError(
                    "some of DDP's parameters got no gradient, so none was reduced: "
                    "pass find_unused_parameters=True, and not static_graph=True, if the used ones change"
                )
        except Exception:
            was_reset = False in [reducer.finish(loss) for reducer in self._reducers]
            self._conclude(joined, has_failed=True, was_reset=was_reset)
            raise
        return self._conclude(joined)

    def _round(self, tally: Tally, own: Contribution) -> Sending | None:
        """None where the wrapper's own reducer must send."""
        if self.sends_in_backward() or self._schedule is None or not self._schedule.fits():
            return None
        return Sending(self._schedule, self.groups[0], lambda: self.join(tally, own.params, ()), own)

    def send(self, tally: Tally, own: Contribution) -> Joined | None:
        while (attempt := self._round(tally, own)) is not None:
            if are_all_empty(tally, attempt.begin()):
                return None
            if (joined := attempt.finish()) is not None:
                return self._conclude(joined)
        return super().send(tally, own)

    def send_during(
        self, backward: Callable[[torch.Tensor], None], loss: torch.Tensor, tally: Tally, own: Contribution
    ) -> Joined | None:
        if (attempt := self._round(tally, own)) is None:
            return super().send_during(backward, loss, tally, own)
        try:
            with attempt.following(loss):
                backward(loss)
        except Exception:
            if attempt.has_begun:
                attempt.finish(has_failed=True)
            raise
        own.prepare()
        joined = attempt.finish()
        return joined and self._conclude(joined)

    def _reduce(self, own: Contribution, wanted: Collection[int], joined: Joined) -> Joined:
        for param in own.params:
            if (gradient := own.times(param, joined.share)) is not None:
                param.grad = as_gradient_of(param, gradient)
        try:
            was_reset = False in [reducer.send() for reducer in self._reducers]
        except BaseException:
            for reducer in self._reducers:
                reducer.reset()
            raise
        return self._conclude(joined, was_reset=was_reset)

    def _conclude(self, joined: Joined, has_failed: bool = False, was_reset: bool = False) -> Joined:
        """Where backward sends, the ranks tell each other how it ended. No rank waits for the device to read that."""
        if not self._holds:
            message = joined.share.new_full((2,), has_failed)
            message[1:].fill_(was_reset)
            dist.all_reduce(message, group=self.groups[0])
            joined = dataclasses.replace(joined, share=joined.share * (message[0] == 0))
            told: devices.Readback | None = devices.Readback(message[1:])
            if not devices.is_host(message.device):
                told, self._told = self._told, told
            for reducer in self._reducers if told is not None and told.result()[0] else ():
                reducer.reset()  # a rank has reset its own, and would sort its buckets alone
        for reducer in self._reducers:
            reducer.prepare_forward()
        return joined
