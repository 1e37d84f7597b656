"""Runs the matrix programs of one bucket, as torch's operations on its scratch arrays.

Lines (a number for each row or column) are small, so every rank holds and computes all of them.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from fusedstep.backends.base import Fields
from fusedstep.backends.torch.interpreter import DTYPES, compute
from fusedstep.compat import internals
from fusedstep.compiler.programs import MatrixProgram, scratch_of
from fusedstep.compiler.reductions import MatrixFunction
from fusedstep.compiler.values import Level, Value
from fusedstep.engine.buckets import Bucket, Stack
from fusedstep.parallel import owners, ranks
from fusedstep.util import devices

Entries = Mapping[int, Mapping[Any, Any]]
"""The state of the tensors that have a gradient, by place."""

_WORKSPACE = 6  # times a bucket: what a matrix function and the collectives around it may need besides


class Runner:
    def __init__(self, bucket: Bucket, fields: Fields, entries: Callable[[], Entries]) -> None:
        self._bucket, self._fields, self._entries = bucket, fields, entries
        home = fields("go").device
        self._indices = {
            stack: devices.upload(np.array([slot.index for slot in stack.slots]), home) for stack in bucket.stacks
        }
        self._known: defaultdict[Stack, dict[Value, torch.Tensor]] = defaultdict(dict)  # in the step in hand
        self.workspace = 0  # bytes
        for each in bucket.rounds:
            for name, function in each.matrices.calls.items() if each.matrices else ():
                dtype = scratch_of(bucket.rounds)[name]
                for stack in bucket.stacks:
                    _rehearse(function, stack.shape[1:], dtype, bucket.device)
                self.workspace = _WORKSPACE * dtype.itemsize * sum(stack.size for stack in bucket.stacks)

    def begin(self) -> None:
        self._known.clear()

    def run(self, program: MatrixProgram) -> None:
        entries = self._entries()
        stacks = [stack for stack in self._bucket.stacks if any(slot.index in entries for slot in stack.slots)]
        if not stacks:
            return
        with devices.outside_autograd(), torch.autocast(self._bucket.device.type, enabled=False):
            for name, function in program.calls.items():
                self._call(function, name, entries)
            if program.sums:
                self._sum(program.sums, stacks)
            for stack in stacks:
                value = functools.partial(self._value, program, stack, entries)
                for name, line in program.spreads.items():
                    _spread(line, value, stack, stack.scratch[name])
                for key, new in [(key, value(line)) for key, line in program.stores.items()]:
                    self._store(key, new, stack, entries)

    def _call(self, function: MatrixFunction, name: str, entries: Entries) -> None:
        bucket, go = self._bucket, self._fields("go")
        members = [(stack, k) for stack in bucket.stacks for k, slot in enumerate(stack.slots) if slot.index in entries]
        tensors = [stack.scratch[name][k] for stack, k in members]

        def transform(wholes: dict[int, torch.Tensor]) -> None:
            by_shape = defaultdict(list)
            for index, whole in wholes.items():
                stack, k = members[index]
                if whole.numel() and (not devices.is_host(go.device) or go.numpy()[stack.slots[k].index]):
                    by_shape[stack.shape[1:]].append(whole)
            for shape, same in by_shape.items():
                _apply(function, same, shape)

        if (group := bucket.group) is None:
            return transform(dict(enumerate(tensors)))
        costs = [math.prod(stack.shape) * min(stack.shape[1:]) for stack, _ in members]
        if not bucket.is_sharded:
            owners.over_replicas(transform, tensors, costs, group)
        else:
            sizes = [owners.shard_sizes(stack.slots[k].param.shape, group.size()) for stack, k in members]
            areas = [max(stack.shape[1] * stack.shape[2], 1) for stack, _ in members]
            if any(size % area for each, area in zip(sizes, areas, strict=True) for size in each):
                owners.over_shards(transform, tensors, sizes, costs, group)
            else:  # every rank has whole matrices, as with experts
                transform(dict(enumerate(tensors)))

    def _sum(self, sums: dict[Value, str], stacks: list[Stack]) -> None:
        results = []
        for stack in stacks:
            for node, name in sums.items():
                result = self._known[stack][node] = stack.scratch[name].new_zeros(_line_shape(stack, node.level))
                results.append(result)
                for index, block in stack.pieces(stack.scratch[name].contiguous()):
                    if node.level is Level.ROW:
                        result[index] = block.sum(3, keepdim=True)
                    else:
                        result[index[:2]] = block.sum(2, keepdim=True)
        if self._bucket.is_sharded and self._bucket.group is not None:
            joined = ranks.gather(torch.cat([result.view(-1) for result in results]), self._bucket.group).sum(0)
            internals.copy_all([result.view(-1) for result in results], joined.split([r.numel() for r in results]))

    def _value(self, program: MatrixProgram, stack: Stack, entries: Entries, node: Value) -> torch.Tensor:
        """It has four dimensions, or none: tensors, matrices, rows and columns."""
        known, device, dtype = self._known[stack], self._bucket.device, DTYPES[node.type]
        if node in known:
            return known[node]
        if node in program.scalars:
            result = self._column(program.scalars[node], stack, dtype)
        elif node.op == "constant":
            result = torch.full((), node.detail, dtype=dtype, device=device)
        elif node.op == "load":
            result = torch.zeros(_line_shape(stack, node.level), dtype=dtype, device=device)
            held, rows = _pair(node.detail, result, stack, entries)
            internals.copy_all(rows, held)
        elif node.op == "line_mean":
            x = self._value(program, stack, entries, node.args[0])
            result = (x / (x.shape[2] * x.shape[3])).sum((2, 3), keepdim=True)
        else:
            result = compute(node, *(self._value(program, stack, entries, arg) for arg in node.args))
        known[node] = result
        return result

    def _column(self, name: str, stack: Stack, dtype: torch.dtype) -> torch.Tensor:
        numbers = self._fields(name).index_select(0, self._indices[stack]).to(dtype)
        return devices.move(numbers, self._bucket.device).view(-1, 1, 1, 1)

    def _store(self, key: str, new: torch.Tensor, stack: Stack, entries: Entries) -> None:
        old = next((x for node, x in self._known[stack].items() if node.op == "load" and node.detail == key), None)
        if old is None:
            old = torch.zeros_like(new)
            internals.copy_all(*reversed(_pair(key, old, stack, entries)))
        internals.copy_all(*_pair(key, new.where(self._column("go", stack, torch.bool), old), stack, entries))


def _line_shape(stack: Stack, level: Level) -> tuple[int, ...]:
    matrices, rows, columns = stack.shape
    return (len(stack.slots), matrices, *((rows, 1) if level is Level.ROW else (1, columns)))


def _pair(
    key: str, stacked: torch.Tensor, stack: Stack, entries: Entries
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """The moments of the tensors that have a gradient, and their places in `stacked`."""
    held = {k: entries[slot.index][key] for k, slot in enumerate(stack.slots) if slot.index in entries}
    return list(held.values()), [stacked[k].view(moment.shape) for k, moment in held.items()]


def _spread(line: Value, value: Callable[[Value], torch.Tensor], stack: Stack, scratch: torch.Tensor) -> None:
    is_product = line.level is Level.OUTER and line.op == "mul"  # which then needs no temporary of the tensor's size
    parts = [value(node).expand(len(stack.slots), *stack.shape) for node in (line.args if is_product else [line])]
    flat = scratch if scratch.is_contiguous() else torch.empty_like(scratch, memory_format=torch.contiguous_format)
    for index, block in stack.pieces(flat):
        torch.mul(parts[0][index], parts[1][index], out=block) if is_product else block.copy_(parts[0][index])
    if flat is not scratch:
        scratch.copy_(flat)


def _apply(function: MatrixFunction, tensors: Sequence[torch.Tensor], shape: tuple[int, ...]) -> None:
    batches = [tensor.reshape(-1, *shape) for tensor in tensors]
    given = torch.cat(batches) if len(batches) > 1 else batches[0]
    result = function(given)
    if not isinstance(result, torch.Tensor) or result.shape != given.shape:
        found = list(result.shape) if isinstance(result, torch.Tensor) else repr(result)
        raise ValueError(f"the function given to matrix() must keep the shape {list(given.shape)}, but gave {found}")
    if len(batches) == 1 and result.untyped_storage().data_ptr() == given.untyped_storage().data_ptr():
        result = result.clone()  # a view of its own place, such as a transpose
    parts = result.split([len(batch) for batch in batches])
    internals.copy_all(tensors, [part.reshape(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)])


@functools.lru_cache(maxsize=64)
def _rehearse(function: MatrixFunction, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
    """A function that cannot run then fails while the plan is made, and not halfway through the weights."""
    if all(shape):
        with torch.autocast(device.type, enabled=False):
            _apply(function, [torch.eye(*shape, dtype=dtype, device=device)], shape)


def reserve(sizes: Mapping[torch.device, int]) -> None:
    """Runs out of memory before the first write, if at all: the allocator keeps the freed block for the step."""
    for device, size in sizes.items():
        torch.empty(size, dtype=torch.uint8, device=device)
