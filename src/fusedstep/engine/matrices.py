"""Records the matrix programs of a bucket, as torch's operations on its scratch arrays and as collectives.

Each item works on the tensors that have a gradient, so idle ones cost nothing. But where ranks share a bucket, all of
it goes through the collectives at every step, and a tensor that has no gradient on this rank counts as zeros.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch.distributed as dist

from fusedstep.backends.items import Collective, HostCall, Item, TorchCall
from fusedstep.compat import internals
from fusedstep.compiler.programs import scratch_of
from fusedstep.compiler.reductions import MatrixFunction
from fusedstep.engine.buckets import WORKSPACE, Bucket, Stack
from fusedstep.engine.buffers import Buffers
from fusedstep.engine.lines import Lines, StackInStep
from fusedstep.engine.step_tensors import StepTensors
from fusedstep.parallel import owners, ranks
from fusedstep.util import devices


class MatrixWork:
    """The items of one bucket, by the number of their round. They are made once, and do not depend on gradients."""

    def __init__(self, bucket: Bucket, buffers: Buffers, tensors: StepTensors) -> None:
        self.bucket = bucket
        self._run = _BucketInStep(bucket, buffers, tensors)
        self._what = f"{len(bucket.members)} tensors" if len(bucket.members) > 1 else "1 tensor"
        lines = Lines(bucket, buffers, tensors)
        self._calls = [self._record_calls(number) for number in range(len(bucket.rounds))]
        self._lines = [self._record_lines(number, lines) for number in range(len(bucket.rounds))]
        self.workspace = 0  # bytes
        for name, function in bucket.functions:
            dtype = scratch_of(bucket.rounds)[name]
            self.workspace = WORKSPACE * dtype.itemsize * sum(stack.size for stack in bucket.stacks)
            if not bucket.runs_ahead:
                for stack in bucket.stacks:
                    _rehearse(function, stack.shape[1:], dtype, bucket.device)

    def begin(self) -> list[Item]:
        return [TorchCall(f"begin a bucket of {self._what}", self._run.begin)]

    def calls(self, number: int) -> list[Item]:
        """The matrix functions whose results this round reads."""
        return self._calls[number]

    def lines(self, number: int) -> list[Item]:
        """What this round does with the numbers of rows and columns."""
        return self._lines[number]

    def take_failure(self) -> Exception | None:
        failure, self._run.failure = self._run.failure, None
        return failure

    def _record_calls(self, number: int) -> list[Item]:
        program, run = self.bucket.rounds[number].matrices, self._run
        items: list[Item] = []
        for name, function in program.calls.items() if program else ():
            title = f"{getattr(function, '__name__', type(function).__name__)} of {self._what}"
            dealt = self._deal(name)
            if dealt is None:
                items.append(TorchCall(title, partial(run.transform_own, function, name)))
                continue
            if isinstance(dealt, owners.DealtShards):
                items.append(Collective("send the matrices to their owners", partial(run.gather, dealt, name)))
            items.append(TorchCall(f"{title}, each on its owner", partial(run.transform_dealt, function, dealt)))
            items.append(Collective("send the owners' results", dealt.share))
        return items

    def _deal(self, name: str) -> owners.Dealt | None:
        """None if each rank transforms all that it has."""
        bucket = self.bucket
        if bucket.group is None:
            return None
        tensors = [row for stack in bucket.stacks for row in stack.scratch[name]]
        costs = [math.prod(member.shape) * min(member.shape[1:]) for member in bucket.members]
        if not bucket.is_sharded:
            return owners.DealtReplicas(tensors, costs, bucket.group)
        sizes = [owners.shard_sizes(member.param.shape, bucket.group.size()) for member in bucket.members]
        areas = [max(member.shape[1] * member.shape[2], 1) for member in bucket.members]
        if any(size % area for each, area in zip(sizes, areas, strict=True) for size in each):
            return owners.DealtShards(tensors, sizes, costs, bucket.group)
        return None  # every rank has whole matrices, as with experts

    def _record_lines(self, number: int, lines: Lines) -> list[Item]:
        program, run = self.bucket.rounds[number].matrices, self._run
        items: list[Item] = []
        if program is not None and program.sums:
            items.append(TorchCall("sum rows and columns", partial(run.for_stacks, partial(lines.sum, program))))
            if self.bucket.is_sharded:
                join = partial(run.for_stacks, partial(lines.join, program))
                items.append(Collective("join the sums of rows and columns", join))
        if program is not None and (program.spreads or program.stores):
            items.append(TorchCall("compute rows and columns", partial(run.for_stacks, lines.computing(program))))
        return items


class _BucketInStep:
    def __init__(self, bucket: Bucket, buffers: Buffers, tensors: StepTensors) -> None:
        self._bucket = bucket
        self._buffers = buffers
        self._tensors = tensors
        self._stacks: list[StackInStep] = []
        self.failure: Exception | None = None  # of a user's function, kept until the ranks have ended their collectives

    def begin(self) -> None:
        positions = self._bucket.positions
        present: defaultdict[Stack, list[int]] = defaultdict(list)
        for index in sorted(positions.keys() & self._tensors.gradients().keys(), key=lambda i: positions[i][1]):
            stack, k = positions[index]
            present[stack].append(k)
        takes_all = self._bucket.is_sharded
        stacks = [stack for stack in self._bucket.stacks if takes_all or stack in present]
        self._stacks = [StackInStep(stack, present[stack], takes_all) for stack in stacks]
        self.failure = None

    def for_stacks(self, work: Callable[[list[StackInStep]], None]) -> None:
        if self._stacks:
            with _plain_torch(self._bucket.device):
                work(self._stacks)

    def gather(self, dealt: owners.DealtShards, name: str) -> None:
        for each in self._stacks:
            each.clear_absent(name)
        dealt.gather()

    def transform_own(self, function: MatrixFunction, name: str) -> None:
        found = [(each.stack, k) for each in self._stacks for k in each.present]
        self._transform(function, [(stack.members[k].param_index, stack.scratch[name][k]) for stack, k in found])

    def transform_dealt(self, function: MatrixFunction, dealt: owners.Dealt) -> None:
        self._transform(function, [(self._bucket.members[k].param_index, whole) for k, whole in dealt.own.items()])

    def _transform(self, function: MatrixFunction, tensors: list[tuple[int, torch.Tensor]]) -> None:
        result = self._buffers.result
        # The host can leave out what the step will not use. "norm" tells of all ranks' gradients.
        if self._buffers.is_host:
            is_applied = self._buffers.field("applied").item()
            gate = result.columns["norm"] >= 0 if self._bucket.is_sharded else result.columns["go"]
            tensors = [(index, tensor) for index, tensor in tensors if is_applied and gate[index]]
        by_shape = defaultdict(list)
        for index, tensor in tensors:
            if tensor.numel():
                by_shape[self._bucket.positions[index][0].shape[1:]].append(tensor)
        try:
            with _plain_torch(self._bucket.device):
                for shape, same in by_shape.items():
                    _apply(function, same, shape)
        except Exception as error:
            if not self._bucket.may_raise:
                raise
            self.failure = self.failure or error


@contextlib.contextmanager
def _plain_torch(device: torch.device) -> Iterator[None]:
    with devices.outside_autograd(), torch.autocast(device.type, enabled=False):
        yield


def _apply(function: MatrixFunction, tensors: Sequence[torch.Tensor], shape: tuple[int, ...]) -> None:
    batches = [tensor.reshape(-1, *shape) for tensor in tensors]
    given = torch.cat(batches) if len(batches) > 1 else batches[0]
    result = function(given)
    if not isinstance(result, torch.Tensor) or result.shape != given.shape:
        found = list(result.shape) if isinstance(result, torch.Tensor) else repr(result)
        raise ValueError(f"the function given to matrix() must keep the shape {list(given.shape)}, but gave {found}")
    if len(batches) == 1 and result.untyped_storage().data_ptr() == given.untyped_storage().data_ptr():
        result = result.clone()  # a view of its own input, such as a transpose
    parts = result.split([len(batch) for batch in batches])
    internals.copy_all(tensors, [part.reshape(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)])


@functools.lru_cache(maxsize=64)
def _rehearse(function: MatrixFunction, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
    """A function that this device cannot run then fails while the plan is made, and not halfway through the weights."""
    if all(shape):
        with _plain_torch(device):
            _apply(function, [torch.eye(*shape, dtype=dtype, device=device)], shape)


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
    works = [work for work in works if work.bucket.may_raise]
    if not works:
        return []
    name, check = "raise if a matrix function has", partial(_raise_if_failed, works, groups)
    if groups:
        return [HostCall(f"{name}, on any rank", check, "the ranks must agree that no matrix function has raised")]
    return [TorchCall(name, check)]


def _raise_if_failed(works: Sequence[MatrixWork], groups: Sequence[dist.ProcessGroup]) -> None:
    failures = [failure for work in works if (failure := work.take_failure()) is not None]
    has_failed = bool(failures)
    for group in groups:
        has_failed = bool(ranks.gather(torch.tensor([float(has_failed)], device=devices.CPU), group).any())
    if failures:
        raise failures[0]
    if has_failed:
        raise RuntimeError("the function given to matrix() raised on another rank, so the step changed nothing")
