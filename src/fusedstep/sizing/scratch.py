"""A model of the memory that a step needs besides the state. tests/test_sizing.py holds it to measured peaks."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

import torch

from fusedstep.compiler import passes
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
        for bucket in buckets.cut(members, lambda shape: shape, limit):
            size = sum(map(math.prod, bucket)) // ranks
            if has_function and is_on_cpu:
                size += max(_for_newton_schulz(shape, -(-count // ranks)) for shape, count in Counter(bucket).items())
            elif has_function:  # each matrix goes whole to one rank
                size += buckets.WORKSPACE * max(size, math.prod(bucket[0]))
            needs.append(_FP32 * size)
    return max(needs)


def _for_newton_schulz(shape: Shape, count: int) -> int:
    """The elements that it holds at once for `count` tensors of one shape. Joining several takes one more copy."""
    is_oblong = max(shape[-2:]) > 1.5 * min(shape[-2:])  # so the iteration runs on the smaller Gram matrix
    copies = (3 if is_oblong else 4) + (count > 1)
    return copies * count * math.prod(shape)
