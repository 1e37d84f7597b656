"""A model of the memory that a step needs besides the state. tests/test_sizing.py holds it to measured peaks."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

import torch

from fusedstep.compiler import passes
from fusedstep.compiler.programs import scratch_of
from fusedstep.compiler.rule import Rule, sides_of
from fusedstep.engine import buckets
from fusedstep.options import GroupOptions

Shape = tuple[int, ...]  # of a tensor as a batch of matrices

_FP32 = 4
# State in 8 or 4 bits is made a piece at a time.
_PIECE, _BYTES_FOR_AN_ELEMENT = 2**18, 11


def of_a_step(trained: Sequence[tuple[torch.Tensor, GroupOptions]], is_on_cpu: bool, ranks: int) -> int:
    """The bytes on each rank, for these parameters with their options."""
    has_small_buckets = is_on_cpu or any(options.offload for _, options in trained)
    limit = buckets.limit(has_small_buckets, ranks)
    needs, kept = [0], 0
    kinds: defaultdict[Rule, list[Shape]] = defaultdict(list)
    for param, options in trained:
        rule = options.static.rule
        if options.state_format in ("int8", "int4"):
            needs.append(_BYTES_FOR_AN_ELEMENT * min(param.numel(), _PIECE))
        if passes.needs(rule).matrices:
            kinds[rule].append(rule.matrices(tuple(param.shape)))
    by_arrays: defaultdict[tuple[int, bool], list[Shape]] = defaultdict(list)
    for rule, shapes in kinds.items():
        rounds = passes.outline(rule, False, torch.float32)
        arrays = len(scratch_of(rounds))
        if not buckets.may_raise(rounds):
            by_arrays[arrays, bool(buckets.calls_of(rounds))] += shapes
            continue
        # All calls end before the first write, so every tensor keeps its scratch, and its new shaped moments.
        kept += sum(arrays * math.prod(shape) + _shaped(rule, shape) for shape in shapes) // ranks
        for bucket in buckets.cut(shapes, lambda shape: shape, limit):
            stack = max(count * math.prod(shape) for shape, count in Counter(bucket).items())
            old = sum(_shaped(rule, shape) for shape in bucket)
            needs.append(_FP32 * max((old + buckets.WORKSPACE * stack) // ranks, _shaped(rule, bucket[0])))
    for (arrays, has_function), shapes in by_arrays.items():
        for bucket in buckets.cut(shapes, lambda shape: shape, limit):
            size, working = sum(map(math.prod, bucket)) // ranks, 0
            if has_function and is_on_cpu:
                working = max(_for_newton_schulz(shape, -(-n // ranks)) for shape, n in Counter(bucket).items())
            elif has_function:  # each matrix goes whole to one rank
                working = buckets.WORKSPACE * max(size, math.prod(bucket[0]))
            needs.append(_FP32 * (arrays * size + working))
    return _FP32 * kept + max(needs)


def _shaped(rule: Rule, shape: Shape) -> int:
    """The elements of a tensor's moments that have a shape of their own."""
    sides = (sides_of(moment.shape, *shape[-2:]) for moment in rule.moments() if moment.shape)
    return math.prod(shape[:-2]) * sum(map(math.prod, sides))


def _for_newton_schulz(shape: Shape, count: int) -> int:
    """The elements that it holds at once for `count` tensors of one shape: a copy, and some Gram matrices."""
    short, long = sorted(shape[-2:])
    grams = 6 if long > 1.5 * short else 2
    return count * math.prod(shape[:-2]) * short * (long + grams * short)
