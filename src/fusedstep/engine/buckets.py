"""Sorts the tensors whose rules work on whole matrices into buckets, and gives each bucket its scratch memory.

Buckets take turns with one scratch memory, so that is one bucket's size, or the largest tensor's, whatever the size of
the model. But a user's matrix function may raise, so all its calls must end before any weight is written. The buckets
of such a rule each have scratch of their own.
"""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist

from fusedstep.backends.base import is_dense
from fusedstep.compiler import passes
from fusedstep.compiler.programs import Round, scratch_of
from fusedstep.compiler.reductions import MatrixFunction
from fusedstep.compiler.rule import Rule
from fusedstep.engine.guards.scan import Look
from fusedstep.parallel import shards
from fusedstep.parallel.owners import Copies

_CPU_BUCKET, _DEVICE_BUCKET = 2**22, 2**24  # elements for each rank: a CPU wants its cache, a GPU few launches
_MOST_RANKS = 8  # beyond which a bucket does not grow
WORKSPACE = 6  # times a bucket: what a matrix function and the collectives around it may need besides

_T = TypeVar("_T")


class MatrixTensor(NamedTuple):
    """A trainable tensor whose rule works on matrices. It need not have had a gradient."""

    param_index: int
    param: torch.Tensor
    rounds: list[Round]  # of its outline
    shape: tuple[int, int, int]  # of the whole tensor, as matrices, rows and columns
    look: Look  # of this rank's part


def check_matrices(name: str, param: torch.Tensor, rule: Rule) -> None:
    try:
        if param.is_complex():
            raise ValueError("it is complex")
        shape = rule.matrices(tuple(param.shape))
        if math.prod(shape) != param.numel() or len(shape) < 2:
            raise ValueError(f"its shape {list(param.shape)} cannot be seen as {list(shape)}")
        is_sharded = shards.row_group(param) is not None
        if is_sharded and passes.needs(rule).lines and math.prod(param.shape[1:]) % max(shape[-1], 1):
            raise ValueError("its shards cut a row, so its rows and columns have no means; see `for_shape`")
    except ValueError as error:
        raise ValueError(f"{name} cannot be updated as a matrix: {error}") from None


def member(index: int, param: torch.Tensor, rule: Rule, rounds: list[Round]) -> MatrixTensor | None:
    """None for a tensor that cannot be updated as it is. It is refused if it ever has a gradient."""
    weight = shards.local(param)
    if weight.layout is torch.strided and not weight.is_meta:
        with contextlib.suppress(ValueError):
            check_matrices("", param, rule)
            *batch, rows, columns = rule.matrices(tuple(param.shape))
            return MatrixTensor(index, param, rounds, (math.prod(batch), rows, columns), Look.of(weight))
    return None


@dataclass(eq=False)
class Stack:
    """Tensors of one shape, side by side in each scratch array."""

    shape: tuple[int, int, int]  # of each whole tensor, as matrices, rows and columns
    first_row: int  # of this rank's shard, counted through all matrices
    local: torch.Size
    strides: tuple[int, ...]
    members: list[MatrixTensor] = field(default_factory=list)
    scratch: dict[str, torch.Tensor] = field(default_factory=dict)  # each [members, *local]

    @property
    def size(self) -> int:
        """Padded, so that the next stack is aligned."""
        return -(-len(self.members) * self.local.numel() // 64) * 64

    def pieces(self, flat: torch.Tensor) -> Iterator[tuple[tuple[slice, slice, slice], torch.Tensor]]:
        """Cuts contiguous scratch into blocks [tensors, matrices, rows, columns], each with its index in the whole.

        There is one, unless a shard begins or ends inside a matrix.
        """
        _, rows, columns = self.shape
        flat, at, done = flat.view(len(flat), -1), self.first_row, 0
        while (left := flat.shape[1] // max(columns, 1) - done) > 0:
            matrix, row = divmod(at, rows)
            count, height = (left // rows, rows) if row == 0 and left >= rows else (1, min(left, rows - row))
            block = flat[:, done * columns : (done + count * height) * columns].unflatten(1, (count, height, columns))
            yield (slice(None), slice(matrix, matrix + count), slice(row, row + height)), block
            at += count * height
            done += count * height


@dataclass(eq=False)
class Bucket:
    rounds: list[Round]
    device: torch.device
    group: dist.ProcessGroup | None  # the ranks that share its work
    is_sharded: bool  # among them; or each has it all
    stacks: list[Stack]
    runs_ahead: bool = False  # its early rounds and its matrix calls come before the step's first write

    @cached_property
    def members(self) -> list[MatrixTensor]:
        return [member for stack in self.stacks for member in stack.members]

    @cached_property
    def positions(self) -> dict[int, tuple[Stack, int]]:
        """Where each tensor lies, by its parameter's index."""
        return {member.param_index: (stack, k) for stack in self.stacks for k, member in enumerate(stack.members)}

    @cached_property
    def functions(self) -> list[tuple[str, MatrixFunction]]:
        """Each with the scratch array that it rewrites."""
        return [call for each in self.rounds if each.matrices for call in each.matrices.calls.items()]

    @cached_property
    def may_raise(self) -> bool:
        """Our own functions say that they fail only for want of memory, which a step reserves for them."""
        return not all(getattr(function, "never_raises", False) for _, function in self.functions)

    def expects(self, index: int) -> bool:
        """Whether the weight still looks as it did when the bucket was laid out."""
        stack, k = self.positions[index]
        return Look.of(shards.local(stack.members[k].param)) == stack.members[k].look

    def scratch_of(self, index: int) -> dict[str, torch.Tensor]:
        stack, k = self.positions[index]
        return {name: array[k] for name, array in stack.scratch.items()}


def sort(members: Iterable[MatrixTensor], replicas: Copies | None, saves_memory: bool) -> list[Bucket]:
    """It goes by whole shapes only, so all ranks make the same buckets."""
    copied = replicas.ids if replicas else frozenset()
    kinds: defaultdict[object, list[MatrixTensor]] = defaultdict(list)
    for each in members:
        kinds[id(each.rounds), each.look.device, shards.placing(each.param), id(each.param) in copied].append(each)
    buckets = []
    for same in kinds.values():
        first = same[0]
        group = splitting = shards.row_group(first.param)
        if replicas and id(first.param) in copied and not shards.is_distributed(first.param):
            group = replicas.group
        # A larger bucket gives every rank work. Unless it is sharded, each of them must also hold all of it.
        ranks = group.size() if group is not None and (splitting is not None or not saves_memory) else 1
        is_small = first.look.device.type == "cpu" or saves_memory
        for part in cut(same, attrgetter("shape"), limit(is_small, ranks)):
            buckets.append(Bucket(first.rounds, first.look.device, group, splitting is not None, _stack(part)))
    taking_turns = [bucket for bucket in buckets if not bucket.may_raise]
    for sharers in [taking_turns, *([bucket] for bucket in buckets if bucket.may_raise)]:
        if sharers:
            sharers[0].runs_ahead = True
            _give_scratch(sharers)
    return buckets


def limit(is_small: bool, ranks: int) -> int:
    """The elements of a bucket that this many ranks share."""
    return (_CPU_BUCKET if is_small else _DEVICE_BUCKET) * min(ranks, _MOST_RANKS)


def cut(things: list[_T], shape_of: Callable[[_T], tuple[int, ...]], most: int) -> list[list[_T]]:
    """Fills each bucket with the largest that are left, up to `most` elements or with one alone."""
    parts: list[list[_T]] = []
    size = math.inf
    for thing in sorted(things, key=lambda thing: (math.prod(shape_of(thing)), shape_of(thing)), reverse=True):
        elements = math.prod(shape_of(thing))
        if size + elements > most:
            parts.append([])
            size = 0
        parts[-1].append(thing)
        size += elements
    return parts


def _stack(members: list[MatrixTensor]) -> list[Stack]:
    stacks: dict[object, Stack] = {}
    for each in members:
        weight = shards.local(each.param)
        # Scratch lies in memory as the weight does, so that a kernel can walk the two together.
        in_order = weight.is_contiguous() or not is_dense(weight)
        strides = torch.empty(weight.shape, device="meta").stride() if in_order else weight.stride()
        key = each.param.shape, each.shape, strides
        if key not in stacks:
            first_row = shards.first_element(each.param) // max(each.shape[2], 1)
            stacks[key] = Stack(each.shape, first_row, weight.shape, strides)
        stacks[key].members.append(each)
    return list(stacks.values())


def _give_scratch(buckets: list[Bucket]) -> None:
    """These buckets take turns with it."""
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
                layout = (len(stack.members), *stack.local), (stack.local.numel(), *stack.strides)
                stack.scratch[name] = memory[name, dtype, bucket.device].as_strided(*layout, start)
                start += stack.size
