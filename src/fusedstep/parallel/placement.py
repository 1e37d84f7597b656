"""Which rank has which elements of a tensor. A plan resolves this once, for any placement of a DTensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from itertools import accumulate, product
from typing import Any, NamedTuple, TypeAlias

import torch.distributed as dist

from fusedstep.parallel import shards

Coordinates: TypeAlias = tuple[int, ...]  # of a rank, one for each cut
_Runs: TypeAlias = list[range]  # the indices along one dimension, in the order in which a rank stores them


class Cut(NamedTuple):
    """A dimension of the mesh, along which the ranks share out a dimension of the tensor."""

    group: dist.ProcessGroup
    size: int
    own: int  # this rank's coordinate
    dim: int
    pieces: int  # a strided shard takes its part of each of this many pieces


class Box(NamedTuple):
    """A block of a rank's part, and the place that it has in the whole tensor. Both index a stack of tensors too."""

    in_part: tuple[Any, ...]
    in_whole: tuple[Any, ...]


class Placement:
    def __init__(self, shape: Sequence[int], cuts: Sequence[Cut] = (), copies: dist.ProcessGroup | None = None) -> None:
        self.shape = tuple(shape)
        self.cuts = list(cuts)
        self.copies = copies  # the ranks that have the same part as this one
        self.own: Coordinates = tuple(cut.own for cut in cuts)
        self.ranks = math.prod(cut.size for cut in cuts)
        self.part_shape = cache(self._part_shape)
        self.boxes = cache(self._boxes)

    @classmethod
    def of(cls, tensor: Any) -> Placement:
        if not shards.is_distributed(tensor):
            return cls(tensor.shape)
        return cls.on_mesh(tensor.shape, tensor.device_mesh, tensor.placements)

    @classmethod
    def on_mesh(cls, shape: Sequence[int], mesh: Any, placements: Sequence[Any]) -> Placement:
        if (coordinates := mesh.get_coordinate()) is None:
            raise ValueError("this rank is not in its mesh")
        cuts, copies = [], []
        for d, placement in enumerate(placements):
            if mesh.size(d) > 1 and placement.is_replicate():
                copies.append(mesh.get_group(d))
            elif mesh.size(d) > 1:
                pieces = int(getattr(placement, "split_factor", 1))
                cuts.append(Cut(mesh.get_group(d), mesh.size(d), coordinates[d], placement.dim % len(shape), pieces))
        return cls(shape, cuts, max(copies, key=lambda group: group.size(), default=None))

    def below(self, dims: int) -> Placement:
        """That of the tensor which has only this rank's part of the first `dims` dimensions."""
        shape = *self.part_shape(self.own)[:dims], *self.shape[dims:]
        return Placement(shape, [cut for cut in self.cuts if cut.dim >= dims], self.copies)

    def _runs(self, rank: Coordinates) -> list[_Runs]:
        runs = [[range(size)] for size in self.shape]
        for cut, coordinate in zip(self.cuts, rank, strict=True):
            pieces = [_chunk(runs[cut.dim], cut.pieces, k) for k in range(cut.pieces)]
            runs[cut.dim] = [run for piece in pieces for run in _chunk(piece, cut.size, coordinate)]
        return runs

    def _part_shape(self, rank: Coordinates) -> tuple[int, ...]:
        return tuple(sum(map(len, runs)) for runs in self._runs(rank))

    def _boxes(self, rank: Coordinates) -> list[Box]:
        """Usually one, and none for an empty part."""
        sides = [
            [
                (slice(end - len(run), end), slice(run.start, run.stop))
                for run, end in zip(runs, accumulate(map(len, runs)), strict=True)
                if run
            ]
            for runs in self._runs(rank)
        ]
        return [Box((..., *(a for a, _ in corner)), (..., *(b for _, b in corner))) for corner in product(*sides)]

    def window(self, view: Sequence[int]) -> tuple[slice, ...] | None:
        """This rank's part as one block of the tensor reshaped to `view`; None if it is no such block."""
        if not self.cuts:
            return tuple(slice(0, size) for size in view)
        if len(boxes := self.boxes(self.own)) != 1:
            return None
        sides, window = list(zip(boxes[0].in_whole[1:], self.shape, strict=True)), []
        for wanted in view:
            start, stop, size = 0, 1, 1
            while size < wanted and sides:
                side, length = sides.pop(0)
                if stop - start > 1 and side.stop - side.start < length:
                    return None
                start, stop, size = start * length + side.start, (stop - 1) * length + side.stop, size * length
            if size != wanted:
                return None
            window.append(slice(start, stop))
        return tuple(window)

    def is_one_range(self) -> bool:
        """Whether every rank's elements follow each other in the whole tensor."""
        ranks = product(*(range(cut.size) for cut in self.cuts))
        return all(cut.dim == 0 for cut in self.cuts) and all(len(self.boxes(rank)) <= 1 for rank in ranks)


def _chunk(runs: _Runs, count: int, k: int) -> _Runs:
    """The k-th of `count` parts, as `torch.chunk` cuts them."""
    size = -(-sum(map(len, runs)) // count)
    start, found = k * size, []
    for run in runs:
        found.append(run[max(start, 0) : max(start + size, 0)])
        start -= len(run)
    return [run for run in found if run]


def batch_dims(shape: Sequence[int], view: Sequence[int]) -> int:
    """How many leading dimensions of a tensor only count the matrices of its `view`. Cutting those cuts no matrix."""
    pairs = list(zip(shape, view[:-2], strict=False))
    return next((d for d, (own, seen) in enumerate(pairs) if own != seen), len(pairs))


def beside(param: Any, view: Sequence[int]) -> list[Any]:
    """The placements of a tensor that has a matrix of any shape for each matrix of a DTensor, and is as sharded."""
    from torch.distributed.tensor import Shard

    kept = batch_dims(param.shape, view)
    return [p if p.is_replicate() or p.dim < kept else Shard(len(view) - 2) for p in param.placements]
