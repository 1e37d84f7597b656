"""Records the matrix programs of a bucket, as torch's operations on its scratch arrays and as collectives.

Each item works on the tensors that have a gradient, so idle ones cost nothing. But where ranks share a bucket, all of
it goes through the collectives at every step, and a tensor that has no gradient on this rank counts as zeros.
"""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from fusedstep.backends.items import Collective, HostCall, Item, TorchCall
from fusedstep.compiler.programs import MatrixCall, scratch_of
from fusedstep.engine.buckets import WORKSPACE, Bucket
from fusedstep.engine.buffers import Buffers
from fusedstep.engine.calls import CallsInStep, checked_call
from fusedstep.engine.lines import Lines
from fusedstep.engine.stacks import Stack, StackInStep
from fusedstep.engine.step_tensors import StepTensors
from fusedstep.parallel import ranks
from fusedstep.util import devices

_AS_IT_IS = contextlib.nullcontext()


class Turn(NamedTuple):
    """A bucket's items, cut where its matrices are away from the scratch, so that another bucket can use that."""

    head: list[Item]  # up to their leaving for their owners
    middle: list[Item]  # their products
    tail: list[Item]  # from their return on
    last: list[Item]  # the round that writes


def interleave(turns: Sequence[Turn]) -> tuple[list[Item], list[Item]]:
    """The items of buckets that take turns with their scratch: those before the first write, and the rest.

    While one bucket's products run, the next one's matrices are on their way, and the last one's on their way back.
    """
    order: list[list[Item]] = []
    for k, turn in enumerate(turns):
        before, after = turns[k - 1] if k else None, turns[k + 1] if k + 1 < len(turns) else None
        follows, leads = (bool(turn.middle and other and other.middle) for other in (before, after))
        order += [] if follows else [turn.head]
        order += [after.head] if leads and after else []
        order.append(turn.middle)
        order += [before.tail, before.last] if follows and before else []
        order += [] if leads else [turn.tail, turn.last]
    first = next((k for k, items in enumerate(order) if items is turns[0].last), 0)
    return [item for items in order[:first] for item in items], [item for items in order[first:] for item in items]


class MatrixWork:
    """The items of one bucket, by the number of their round. They are made once, and do not depend on gradients."""

    def __init__(self, bucket: Bucket, buffers: Buffers, tensors: StepTensors, ranks_are_alike: bool) -> None:
        """`ranks_are_alike` says that all have gradients for the same tensors, so idle ones need not travel."""
        self.bucket = bucket
        self._run = _BucketInStep(bucket, buffers, tensors, ranks_are_alike)
        self._what = f"{len(bucket.members)} tensors" if len(bucket.members) > 1 else "1 tensor"
        buffers.declare(name for call in bucket.calls for name in call.columns)
        self._calls = [self._record_calls(number) for number in range(len(bucket.rounds))]
        self._lines = [self._record_lines(number) for number in range(len(bucket.rounds))]
        self.workspace = 0  # bytes
        for call in bucket.calls:
            self.workspace = WORKSPACE * bucket.dtype_of_calls.itemsize * bucket.size
            for stack in () if bucket.runs_ahead else bucket.stacks:
                _rehearse(call, stack.shape[1:], bucket.dtype_of_calls, bucket.device)

    def begin(self) -> list[Item]:
        name = f"begin a bucket of {self._what}"
        if self.bucket.waits:
            return [HostCall(name, self._run.begin, "a matrix function takes the tensor's own numbers or moments")]
        return [TorchCall(name, self._run.begin)]

    def calls(self, number: int) -> list[Item]:
        """The matrix functions whose results this round reads."""
        return self._calls[number]

    def lines(self, number: int) -> list[Item]:
        """What this round does with the numbers of rows and columns, and with shaped moments."""
        return self._lines[number]

    def turn(self, early: list[Item], last: list[Item]) -> Turn:
        """It can leave the scratch to others if its first round fills only what its one call takes away."""
        bucket = self.bucket
        if (
            bucket.owners == 1
            or len(bucket.calls) != 1
            or len(self._calls[1]) != 3
            or len(scratch_of(bucket.rounds[:1])) != 1
        ):
            return Turn(early, [], [], last)
        at = next(k for k, item in enumerate(early) if item is self._calls[1][1])
        return Turn(early[:at], early[at : at + 1], early[at + 1 :], last)

    def take_failure(self) -> Exception | None:
        failure, self._run.calls.failure = self._run.calls.failure, None
        return failure

    def _record_calls(self, number: int) -> list[Item]:
        bucket, program, run = self.bucket, self.bucket.rounds[number].matrices, self._run
        items: list[Item] = []
        for call in program.calls if program else ():
            title = f"{getattr(call.function, '__name__', type(call.function).__name__)} of {self._what}"
            if bucket.owners == 1:
                items.append(self._products(title, partial(run.advance, None, call)))
                continue
            items.append(Collective("send the matrices to their owners", partial(run.advance, "sent", call)))
            items.append(self._products(f"{title}, each on its owner", partial(run.advance, "returning")))
            items.append(Collective("receive the owners' results", partial(run.advance, None)))
        if program is not None and program.shaped:
            items.append(TorchCall("stage the shaped moments", lambda: run.calls.stage(program.shaped)))
        return items

    def _products(self, title: str, work: Callable[[], None]) -> Item:
        if self.bucket.twins is None:
            return TorchCall(title, work)
        return HostCall(f"{title}, shared among equal replicas", work, "replicas compare their matrices")

    def _record_lines(self, number: int) -> list[Item]:
        program, run = self.bucket.rounds[number].matrices, self._run
        items: list[Item] = []
        if program is not None and program.sums:
            items.append(TorchCall("sum rows and columns", partial(run.do, partial(run.lines.sum, program))))
            if self.bucket.joins_lines:
                join = partial(run.do, partial(run.lines.join, program))
                items.append(Collective("join the sums of rows and columns", join))
        if program is not None and (program.spreads or program.stores):
            items.append(TorchCall("compute rows and columns", partial(run.do, run.lines.computing(program))))
        if program is not None and program.shaped:
            items.append(TorchCall("store the shaped moments", partial(run.do, lambda: run.calls.store())))
        return items


class _BucketInStep:
    def __init__(self, bucket: Bucket, buffers: Buffers, tensors: StepTensors, ranks_are_alike: bool) -> None:
        self._bucket = bucket
        self._buffers = buffers
        self._tensors = tensors
        self._takes_all = not ranks_are_alike and (bucket.joins_lines or bool(bucket.calls and bucket.owners > 1))
        self._has_lines = any(
            each.matrices and (each.matrices.sums or each.matrices.spreads or each.matrices.stores)
            for each in bucket.rounds
        )
        indices = devices.upload(np.array([member.param_index for member in bucket.members]), buffers.device)
        self._indices = dict(zip(bucket.stacks, indices.split([len(s.members) for s in bucket.stacks]), strict=True))
        self.lines = Lines(bucket, buffers)
        self.calls = CallsInStep(bucket, [])
        self._call: Iterator[str | None] = iter(())

    def begin(self) -> None:
        bucket, here, is_updated = self._bucket, self._tensors.gradients(), self._updated()
        chosen: defaultdict[Stack, list[int]] = defaultdict(list)
        for index, (stack, k) in bucket.positions.items():
            if (self._takes_all or index in here) and (is_updated is None or is_updated[index]):
                chosen[stack].append(k)
        stacks = []
        for stack, own in chosen.items():
            present = [k for k in own if stack.members[k].param_index in here] if self._takes_all else own
            stacks.append(StackInStep(stack, own, present, self._indices[stack], self._buffers, self._tensors))
        failure = self._lacks_a_shard(stacks) if bucket.waits and self._takes_all else None
        self.calls = CallsInStep(bucket, [] if failure else stacks)
        self.calls.failure = failure
        if self._has_lines:
            self.lines.begin(stacks)

    def _updated(self) -> list[float] | None:
        """Where the host can know it, it leaves out what the step will not use.

        "norm" tells of all ranks' gradients.
        """
        if not (self._bucket.waits or devices.is_host(self._bucket.device)):
            return None
        field = self._buffers.field
        return ((field("norm") >= 0) * field("applied") if self._takes_all else field("go")).tolist()

    def _lacks_a_shard(self, stacks: Sequence[StackInStep]) -> Exception | None:
        is_lacking = any(len(each.present) < len(each.chosen) for each in stacks)
        if not _on_any_rank(is_lacking, [cut.group for cut in self._bucket.stacks[0].placement.cuts]):
            return None
        return RuntimeError(
            "some ranks have a gradient for a tensor and others have none. A rule whose matrix functions take moments "
            "or numbers cannot update a part of a matrix, so the step changed nothing: give the others zeros"
        )

    def do(self, work: Callable[[], object]) -> None:
        with _plain_torch(self._bucket.device):
            work()

    def advance(self, until: str | None, call: MatrixCall | None = None) -> None:
        """Runs a call, or the one that was begun, up to that point or to its end."""
        if call is not None:
            self._call = self.calls.run(call)
        with _plain_torch(self._bucket.device):
            for point in self._call:
                if until is not None and point == until:
                    break


@contextlib.contextmanager
def _plain_torch(device: torch.device) -> Iterator[None]:
    is_casting = torch.is_autocast_enabled(device.type)  # making the context takes as long as a small product
    with devices.outside_autograd(), torch.autocast(device.type, enabled=False) if is_casting else _AS_IT_IS:
        yield


@functools.lru_cache(maxsize=64)
def _rehearse(call: MatrixCall, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
    """A function that this device cannot run then fails while the plan is made, and not halfway through the weights."""
    if all(shape):
        with _plain_torch(device):
            given = [
                at if kind == "constant" else torch.eye(*shape, dtype=dtype, device=device)[None]
                for kind, at in call.arguments
            ]
            checked_call(call, given, [(1, *shape)] * len(call.results))


def reserve(works: Sequence[MatrixWork]) -> list[Item]:
    """What runs out of memory before the first write, if at all: a GPU's allocator keeps the freed block."""
    sizes: defaultdict[torch.device, int] = defaultdict(int)
    for work in works:
        if work.workspace and not work.bucket.runs_ahead:
            sizes[work.bucket.device] = max(sizes[work.bucket.device], work.workspace)
    return [
        TorchCall(f"reserve {size:,} bytes on {device}", partial(torch.empty, size, dtype=torch.uint8, device=device))
        for device, size in sizes.items()
    ]


def agree_on_failure(works: Sequence[MatrixWork], groups: Sequence[dist.ProcessGroup]) -> list[Item]:
    """What raises, on all these ranks, if a user's matrix function has raised on any."""
    name, check = "raise if a matrix function has", partial(_raise_if_failed, works, groups)
    if groups:
        return [HostCall(f"{name}, on any rank", check, "the ranks must agree that no matrix function has raised")]
    return [TorchCall(name, check)]


def _on_any_rank(flag: bool, groups: Sequence[dist.ProcessGroup]) -> bool:
    for group in groups:
        flag = bool(ranks.gather(torch.tensor([float(flag)], device=devices.CPU), group).any())
    return flag


def _raise_if_failed(works: Sequence[MatrixWork], groups: Sequence[dist.ProcessGroup]) -> None:
    failures = [failure for work in works if (failure := work.take_failure()) is not None]
    has_failed = _on_any_rank(bool(failures), groups)
    if failures:
        raise failures[0]
    if has_failed:
        raise RuntimeError("the function given to matrix() raised on another rank, so the step changed nothing")
