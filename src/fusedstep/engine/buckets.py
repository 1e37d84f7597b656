"""Sorts the tensors whose rules work on whole matrices into buckets, which take turns with one scratch memory.

So that memory is one bucket's size, or the largest tensor's, whatever the size of the model.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from fusedstep.backends.base import is_dense
from fusedstep.compiler.programs import Round, scratch_of
from fusedstep.engine.guards.checked import Slot
from fusedstep.parallel import shards
from fusedstep.parallel.owners import Copies

_CPU_BUCKET, _DEVICE_BUCKET = 2**22, 2**24  # elements for each rank: a CPU wants its cache, a GPU few launches
_MOST_RANKS = 8  # beyond which a bucket does not grow


@dataclass(eq=False)
class Stack:
    """Tensors of one shape, side by side in each scratch array."""

    shape: tuple[int, int, int]  # of each whole tensor, as matrices, rows and columns
    first_row: int  # of this rank's shard, counted through all matrices
    local: torch.Size
    strides: tuple[int, ...]
    slots: list[Slot] = field(default_factory=list)
    scratch: dict[str, torch.Tensor] = field(default_factory=dict)  # each [slots, *local]

    @property
    def size(self) -> int:
        """Padded, so that the next stack is aligned."""
        return -(-len(self.slots) * self.local.numel() // 64) * 64

    def pieces(self, flat: torch.Tensor) -> Iterator[tuple[tuple[slice, slice, slice], torch.Tensor]]:
        """Cuts contiguous scratch into blocks [slots, matrices, rows, columns], each with its index in the whole.

        There is one, unless a shard begins or ends inside a matrix.
        """
        _, rows, columns = self.shape
        flat, at, done = flat.view(len(self.slots), -1), self.first_row, 0
        while (left := flat.shape[1] // max(columns, 1) - done) > 0:
            matrix, row = divmod(at, rows)
            count, height = (left // rows, rows) if row == 0 and left >= rows else (1, min(left, rows - row))
            block = flat[:, done * columns : (done + count * height) * columns].unflatten(1, (count, height, columns))
            yield (slice(None), slice(matrix, matrix + count), slice(row, row + height)), block
            at, done = at + count * height, done + count * height


@dataclass(eq=False)
class Bucket:
    rounds: list[Round]
    device: torch.device
    group: dist.ProcessGroup | None  # the ranks that share its work
    is_sharded: bool  # among them; or each has it all
    stacks: list[Stack]

    @property
    def slots(self) -> list[Slot]:
        return [slot for stack in self.stacks for slot in stack.slots]

    def scratch_by_place(self) -> dict[int, dict[str, torch.Tensor]]:
        return {
            slot.index: {name: array[k] for name, array in stack.scratch.items()}
            for stack in self.stacks
            for k, slot in enumerate(stack.slots)
        }


def sort(slots: Iterable[Slot], replicas: Copies | None, saves_memory: bool) -> list[Bucket]:
    """It goes by whole shapes only, so all ranks make the same buckets."""
    copied = replicas.ids if replicas else frozenset()
    kinds: defaultdict[object, list[Slot]] = defaultdict(list)
    for slot in slots:
        kinds[id(slot.rounds), slot.device, shards.placing(slot.param), id(slot.param) in copied].append(slot)
    buckets = []
    for members in kinds.values():
        first = members[0]
        splitting = shards.row_group(first.param)
        group = (
            replicas.group
            if replicas and id(first.param) in copied and not shards.is_distributed(first.param)
            else splitting
        )
        limit = _CPU_BUCKET if first.device.type == "cpu" or saves_memory else _DEVICE_BUCKET
        # A larger bucket gives every rank work. Unless it is sharded, each of them must also hold all of it.
        if group is not None and (splitting is not None or not saves_memory):
            limit *= min(group.size(), _MOST_RANKS)
        for part in _cut(members, limit):
            buckets.append(Bucket(first.rounds, first.device, group, splitting is not None, _stack(part)))
    _give_scratch(buckets)
    return buckets


def _cut(slots: list[Slot], limit: int) -> list[list[Slot]]:
    parts: list[list[Slot]] = []
    size = math.inf
    for slot in sorted(slots, key=lambda slot: (slot.param.numel(), slot.matrices), reverse=True):
        if size + slot.param.numel() > limit:
            parts.append([])
            size = 0
        parts[-1].append(slot)
        size += slot.param.numel()
    return parts


def _stack(slots: list[Slot]) -> list[Stack]:
    stacks: dict[object, Stack] = {}
    for slot in slots:
        weight = shards.local(slot.param)
        # Scratch lies in memory as the weight does, so that a kernel can walk the two together.
        in_order = weight.is_contiguous() or not is_dense(weight)
        strides = torch.empty(weight.shape, device="meta").stride() if in_order else weight.stride()
        first_row = slot.first_element // max(slot.matrices[2], 1)
        new = Stack(slot.matrices, first_row, weight.shape, strides)
        stacks.setdefault((slot.param.shape, slot.matrices, strides), new).slots.append(slot)
    return list(stacks.values())


def _give_scratch(buckets: list[Bucket]) -> None:
    sizes: defaultdict[tuple[str, torch.dtype, torch.device], int] = defaultdict(int)
    for bucket in buckets:
        for name, dtype in scratch_of(bucket.rounds).items():
            key = name, dtype, bucket.device
            sizes[key] = max(sizes[key], sum(stack.size for stack in bucket.stacks))
    memory = {key: torch.zeros(size, dtype=key[1], device=key[2]) for key, size in sizes.items()}
    for bucket in buckets:
        for name, dtype in scratch_of(bucket.rounds).items():
            start = 0
            for stack in bucket.stacks:
                layout = (len(stack.slots), *stack.local), (stack.local.numel(), *stack.strides)
                stack.scratch[name] = memory[name, dtype, bucket.device].as_strided(*layout, start)
                start += stack.size
