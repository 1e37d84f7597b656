"""Sorts the tensors whose rules work on whole matrices into buckets, and gives each bucket its scratch memory.

Buckets take turns with one scratch memory, so that is one bucket's size, or the largest tensor's, whatever the size of
the model. But a user's matrix function may raise, so all its calls must end before any weight is written. The buckets
of such a rule each have scratch of their own.
"""

from __future__ import annotations

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache, partial
from operator import attrgetter
from typing import TypeVar

import torch
import torch.distributed as dist

from fusedstep.backends.base import is_dense
from fusedstep.compiler.formats import floats
from fusedstep.compiler.programs import MatrixCall, Round, scratch_of
from fusedstep.compiler.rule import Rule
from fusedstep.engine.guards.scan import Look
from fusedstep.engine.stacks import MatrixTensor, Stack
from fusedstep.parallel import owners, placement, shards
from fusedstep.parallel.placement import Placement
from fusedstep.parallel.twins import Copies
from fusedstep.state.layout import check_matrices

_CPU_BUCKET, _DEVICE_BUCKET = 2**22, 2**24  # elements for each rank: a CPU wants its cache, a GPU few launches
_MOST_TWINS = 8  # each of which holds all of a bucket, so beyond these it does not grow
WORKSPACE = 6  # times a bucket: what a matrix function and the collectives around it may need besides

_T = TypeVar("_T")


def member(index: int, param: torch.Tensor, rule: Rule, rounds: list[Round]) -> MatrixTensor | None:
    """None for a tensor that cannot be updated as it is. It is refused if it ever has a gradient."""
    weight = shards.local(param)
    if weight.layout is torch.strided and not weight.is_meta:
        with contextlib.suppress(ValueError):
            check_matrices("", param, rule)
            return MatrixTensor(index, param, rounds, tuple(rule.matrices(tuple(param.shape))), Look.of(weight))
    return None


def calls_of(rounds: list[Round]) -> list[MatrixCall]:
    return [call for each in rounds if each.matrices for call in each.matrices.calls]


def _dtype_of_calls(rounds: list[Round]) -> torch.dtype | None:
    """Of the elements that the first matrix function is given, if any."""
    names = (port.at for call in calls_of(rounds) for port in call.arguments if port.kind == "elements")
    return scratch_of(rounds).get(next(names, ""))


def waits(rounds: list[Round]) -> bool:
    """Whether the host must know which tensors are updated, as their own numbers or moments enter a call."""
    kinds = {port.kind for call in calls_of(rounds) for port in (*call.arguments, *call.results)}
    is_periodic = any(call.when for call in calls_of(rounds))
    return is_periodic or bool(kinds & {"scalar", "shaped"}) or any(r.matrices and r.matrices.shaped for r in rounds)


def may_raise(rounds: list[Round]) -> bool:
    """Our own functions say that they fail only for want of memory, which a step reserves for them."""
    return waits(rounds) or not all(getattr(call.function, "never_raises", False) for call in calls_of(rounds))


class Bucket:
    """All its tensors are cut by the same ranks, and have the same twins."""

    runs_ahead = False  # its early rounds and its matrix calls come before the step's first write

    def __init__(self, members: list[MatrixTensor], twins: dist.ProcessGroup | None, copies: Copies | None) -> None:
        self.rounds = members[0].rounds
        self.calls = calls_of(self.rounds)
        self.waits = waits(self.rounds)
        self.may_raise = may_raise(self.rounds)
        self.device = members[0].look.device
        self.dtype = floats.arithmetic(members[0].param.dtype)
        self.dtype_of_calls = _dtype_of_calls(self.rounds) or self.dtype
        self.stacks = _stack(members)
        self.size = sum(stack.size for stack in self.stacks)
        self.twins = twins  # the ranks that have the same matrices, and may share the work on them
        self.may_ask_twins: Callable[[], bool] = copies.step_together if copies else lambda: True
        self.is_sharded = bool(self.stacks[0].placement.cuts)
        self.owners = self.stacks[0].for_calls(None).ranks  # that have parts of the same matrices
        counts, costs = [len(stack.members) for stack in self.stacks], [stack.cost for stack in self.stacks]
        for stack, hands in zip(self.stacks, owners.deal(counts, costs, self.owners), strict=True):
            stack.hands = hands
        self.deal_to_twins = lru_cache(8)(partial(_deal_to_twins, 1 if twins is None else twins.size()))

    @cached_property
    def members(self) -> list[MatrixTensor]:
        return [member for stack in self.stacks for member in stack.members]

    @cached_property
    def positions(self) -> dict[int, tuple[Stack, int]]:
        """Where each tensor lies, by its parameter's index."""
        return {member.param_index: (stack, k) for stack in self.stacks for k, member in enumerate(stack.members)}

    @cached_property
    def joins_lines(self) -> bool:
        """Ranks that have whole matrices need each other's lines only for a moment, which every rank keeps whole."""
        programs = [each.matrices for each in self.rounds if each.matrices]
        has_sums = self.is_sharded and any(program.sums for program in programs)
        return has_sums and (self.owners > 1 or any(program.stores for program in programs))

    def expects(self, index: int) -> bool:
        """Whether the weight still looks as it did when the bucket was laid out."""
        stack, k = self.positions[index]
        return Look.of(shards.local(stack.members[k].param)) == stack.members[k].look

    def scratch_of(self, index: int) -> dict[str, torch.Tensor]:
        stack, k = self.positions[index]
        return {name: array[k] for name, array in stack.scratch.items()}


def _deal_to_twins(twins: int, counts: tuple[tuple[Stack, int], ...]) -> list[list[int]]:
    return owners.deal([count for _, count in counts], [stack.cost for stack, _ in counts], twins)


def sort(
    members: Iterable[MatrixTensor], copies: Copies | None, saves_memory: bool, has_twins: bool = True
) -> list[Bucket]:
    """It goes by whole shapes only, so all ranks make the same buckets."""
    kinds: defaultdict[object, list[MatrixTensor]] = defaultdict(list)
    for each in members:
        is_copied = copies is not None and id(each.param) in copies.ids and not shards.is_distributed(each.param)
        batch_dims = placement.batch_dims(each.param.shape, each.view) * shards.is_distributed(each.param)
        kinds[id(each.rounds), each.look.device, shards.placing(each.param), batch_dims, is_copied].append(each)
    buckets = []
    for (*_, batch_dims, is_copied), same in kinds.items():  # type: ignore[misc]
        placed, own_copies = Placement.of(same[0].param), copies if is_copied else None
        has_calls = bool(calls_of(same[0].rounds))
        twins = (own_copies.group if own_copies else placed.copies) if has_twins and has_calls else None
        # A larger bucket gives every rank work. Each twin must also hold all of it.
        sharing = 1 if twins is None or saves_memory else min(twins.size(), _MOST_TWINS)
        most = limit(same[0].look.device.type == "cpu" or saves_memory, placed.ranks * sharing)
        if set(scratch_of(same[0].rounds).values()) == {torch.float16}:
            most *= 2
        for part in cut(same, attrgetter("shape"), most, placed.below(batch_dims).ranks, sharing):
            buckets.append(Bucket(part, twins, own_copies))
    taking_turns = [bucket for bucket in buckets if not bucket.may_raise]
    for sharers in [taking_turns, *([bucket] for bucket in buckets if bucket.may_raise)]:
        if sharers:
            sharers[0].runs_ahead = True
            _give_scratch(sharers)
    return buckets


def limit(is_small: bool, ranks: int) -> int:
    """The elements of a bucket that this many ranks share."""
    return (_CPU_BUCKET if is_small else _DEVICE_BUCKET) * ranks


def cut(
    things: list[_T], shape_of: Callable[[_T], tuple[int, ...]], most: int, owners: int = 1, twins: int = 1
) -> list[list[_T]]:
    """Fills each bucket with the largest that are left, up to `most` elements.

    It takes more until all owners have equally many, and up to half as much again if their twins then have, too.
    Each stack costs a matrix function's operations, so a shape that does not fit in what is left starts a new bucket.
    """
    parts: list[list[_T]] = [[]]
    size = 0
    unbegun = Counter(map(shape_of, things))
    for thing in sorted(things, key=lambda thing: (math.prod(shape_of(thing)), shape_of(thing)), reverse=True):
        elements, count = math.prod(shape_of(thing)), len(parts[-1])
        alike = unbegun.pop(shape_of(thing), 1)
        is_full = size + elements > 1.5 * most if count % (owners * twins) else size + alike * elements > most
        if is_full and count and not count % owners:
            parts.append([])
            size = 0
        parts[-1].append(thing)
        size += elements
    return parts if things else []


def _stack(members: list[MatrixTensor]) -> list[Stack]:
    stacks: dict[object, Stack] = {}
    for each in members:
        weight = shards.local(each.param)
        # Scratch lies in memory as the weight does, so that a kernel can walk the two together. Ranks must agree on it.
        in_order = weight.is_contiguous() or not is_dense(weight) or shards.is_distributed(each.param)
        strides = torch.empty(weight.shape, device="meta").stride() if in_order else weight.stride()
        key = each.param.shape, each.view, strides
        if key not in stacks:
            stacks[key] = Stack(each, strides)
        stacks[key].members.append(each)
    return list(stacks.values())


def _give_scratch(buckets: list[Bucket]) -> None:
    """These buckets take turns with it, whatever their dtypes."""
    sizes: defaultdict[tuple[str, torch.device], int] = defaultdict(int)
    for bucket in buckets:
        for name, dtype in scratch_of(bucket.rounds).items():
            key = name, bucket.device
            sizes[key] = max(sizes[key], dtype.itemsize * bucket.size)
    memory = {key: torch.zeros(size, dtype=torch.uint8, device=key[1]) for key, size in sizes.items()}
    for bucket in buckets:
        for name, dtype in scratch_of(bucket.rounds).items():
            start = 0
            for stack in bucket.stacks:
                layout = (len(stack.members), *stack.local), (stack.local.numel(), *stack.strides)
                stack.scratch[name] = memory[name, bucket.device].view(dtype).as_strided(*layout, start)
                start += stack.size
