"""A model of the memory that a step needs besides the state. tests/test_sizing.py holds it to measured peaks."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import torch

from fusedstep.compiler import passes
from fusedstep.options import GroupOptions

Shape = tuple[int, ...]  # of a tensor as a batch of matrices

_FP32 = 4
# Rules that work on whole matrices take them in buckets of this many elements, or a larger tensor alone.
_CPU_BUCKET, _GPU_BUCKET = 2**22, 2**24
_MOST_RANKS_IN_A_BUCKET = 8
_RESERVED_BUCKETS = 6  # on a GPU, for a matrix function such as Muon's
# State in 8 or 4 bits is made a piece at a time.
_PIECE, _BYTES_FOR_AN_ELEMENT = 2**18, 11


def of_a_step(trained: Sequence[tuple[torch.Tensor, GroupOptions]], is_on_cpu: bool, ranks: int) -> int:
    """The bytes on each rank, for these parameters with their options."""
    has_small_buckets = is_on_cpu or any(options.offload for _, options in trained)
    limit = (_CPU_BUCKET if has_small_buckets else _GPU_BUCKET) * min(ranks, _MOST_RANKS_IN_A_BUCKET)
    needs = [0]
    shapes: dict[bool, list[Shape]] = {}  # by whether their rule has a matrix function
    for param, options in trained:
        rule = options.static.rule
        if options.state_format in ("int8", "int4"):
            needs.append(_BYTES_FOR_AN_ELEMENT * min(param.numel(), _PIECE))
        if passes.needs(rule).matrices:
            # A rule with moments for rows and columns alone, as Adafactor is, takes means and nothing else.
            has_function = any(moment.per == "element" for moment in rule.moments())
            shapes.setdefault(has_function, []).append(rule.matrices(tuple(param.shape)))
    for has_function, members in shapes.items():
        for bucket in _buckets(members, limit):
            size = sum(map(math.prod, bucket)) // ranks
            if has_function and is_on_cpu:
                size += max(_for_newton_schulz(shape, -(-count // ranks)) for shape, count in Counter(bucket).items())
            elif has_function:  # each matrix goes whole to one rank
                size += _RESERVED_BUCKETS * max(size, math.prod(bucket[0]))
            needs.append(_FP32 * size)
    return max(needs)


def _buckets(shapes: list[Shape], limit: int) -> Iterator[list[Shape]]:
    """Each is filled with the largest matrices that are left."""
    bucket: list[Shape] = []
    size = 0
    for shape in sorted(shapes, key=lambda shape: (math.prod(shape), shape), reverse=True):
        if bucket and size + math.prod(shape) > limit:
            yield bucket
            bucket, size = [], 0
        bucket.append(shape)
        size += math.prod(shape)
    yield bucket


def _for_newton_schulz(shape: Shape, count: int) -> int:
    """The elements that it holds at once for `count` tensors of one shape. Joining several takes one more copy."""
    is_oblong = max(shape[-2:]) > 1.5 * min(shape[-2:])  # so the iteration runs on the smaller Gram matrix
    copies = (3 if is_oblong else 4) + (count > 1)
    return copies * count * math.prod(shape)
