"""The `torch` back end: any device, any layout.

It copies many tensors, or a part of a large one, into a pack of blocks with one `_foreach_copy_`, runs the program
on the pack as ordinary torch operations, and copies the results back. So the number of operations follows the number
of elements and not of tensors, the scratch memory is bounded, and elements pair by index whatever their strides.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from fusedstep import devices
from fusedstep.backends.base import Gradients, Operand
from fusedstep.tracing.prelude import OPERATORS
from fusedstep.tracing.program import GRADIENT, Array, Program
from fusedstep.tracing.value import BLOCK, Value

_DTYPES = {"f64": torch.float64, "f32": torch.float32, "i32": torch.int32, "bool": torch.bool}
_CPU_PACK, _DEVICE_PACK = 2**18, 2**23  # elements: a CPU wants its cache, a GPU few launches


class TorchBackend:
    name = "torch"
    by_address = False

    def takes(self, program: Program, operand: Operand, gradient: torch.Tensor) -> bool:
        return True

    def prepare(self, program: Program, operands: Sequence[Operand], device: torch.device) -> _Launch:
        return _Launch(program, operands, device)


@dataclass(frozen=True)
class _Piece:
    """Consecutive elements of one operand, as `rows` rows that each start a new block."""

    operand: int
    scalars_row: int
    by_row: bool
    arrays: dict[str, torch.Tensor]
    rows: int
    columns: int
    first: int  # the index of the first element
    row_index: torch.Tensor | None  # if set, the rows are these of `arrays`, but for the gradient's

    @property
    def blocks_a_row(self) -> int:
        return -(-self.columns // BLOCK)

    @property
    def blocks(self) -> int:
        return self.rows * self.blocks_a_row


def _pieces(k: int, operand: Operand, arrays: dict[str, torch.Tensor], program: Program, size: int) -> Iterator[_Piece]:
    blockwise = {name: t for name, t in arrays.items() if program.arrays[name].per_block}
    elements = {name: t for name, t in arrays.items() if name not in blockwise}
    columns, index = operand.columns, operand.row_index
    if operand.rows * columns == 0:
        return
    rowwise = operand.rows > 1 or operand.by_row
    if rowwise:
        length, unit = operand.rows, columns
    else:
        if all(t.is_contiguous() for t in elements.values()):
            elements = {name: t.view(-1) for name, t in elements.items()}
        length = len(next(iter(elements.values())))
        unit = columns // length
        rowwise = bool(blockwise) and unit > 1  # a single row that cannot be cut at a block's edge
    stride = max(size // (operand.blocks_a_row * BLOCK if rowwise else unit), 1)
    for start in range(0, length, stride):
        end = min(start + stride, length)
        part = {
            name: t if end - start == len(t) or (index is not None and name != GRADIENT) else t[start:end]
            for name, t in elements.items()
        }
        if rowwise:
            part |= {name: t if index is not None else t[start:end] for name, t in blockwise.items()}
            rows = None if index is None else index[start:end]
            yield _Piece(k, k + start * operand.by_row, operand.by_row, part, end - start, unit, start * unit, rows)
        else:
            part |= {name: t.view(-1)[start // BLOCK : -(-end // BLOCK)] for name, t in blockwise.items()}
            yield _Piece(k, k, False, part, 1, (end - start) * unit, start * unit, None)


class _Pack:
    """Pieces laid end to end as a [blocks, BLOCK] matrix."""

    def __init__(self, pieces: list[_Piece], device: torch.device) -> None:
        self.pieces = pieces
        self.device = device
        self.sizes = [piece.blocks for piece in pieces]
        self.blocks = sum(self.sizes)
        self.padded = any(piece.columns % BLOCK for piece in pieces)

    def _places(self, flat: torch.Tensor, name: str, array: Array) -> list[torch.Tensor]:
        """Where in `flat` each piece of the array lies, in the shape that the piece has."""
        places = []
        lanes = 1 if array.per_block else BLOCK
        for piece, place in zip(self.pieces, flat.split([size * lanes for size in self.sizes]), strict=True):
            if piece.columns % BLOCK and not array.per_block:
                place = place.view(piece.rows, -1)[:, : piece.columns]
            places.append(place.view(-1, *piece.arrays[name].shape[1:]))
        return places

    def load(self, name: str, array: Array) -> torch.Tensor:
        lanes = 1 if array.per_block else BLOCK
        sources = [
            piece.arrays[name].resolve_neg()
            if piece.row_index is None or name == GRADIENT
            else piece.arrays[name].index_select(0, piece.row_index)
            for piece in self.pieces
        ]
        if len(sources) == 1 and not self.padded and sources[0].is_contiguous():
            flat = sources[0]
        else:
            flat = (torch.zeros if self.padded else torch.empty)(
                self.blocks * lanes, dtype=array.dtype, device=self.device
            )
            torch._foreach_copy_(self._places(flat, name, array), sources)
        flat = flat.view(self.blocks, lanes)
        return (flat.view(torch.int16) if array.dtype.itemsize == 2 else flat).to(_DTYPES[array.type])

    def store(self, name: str, array: Array, value: torch.Tensor) -> None:
        flat = value.to(torch.int16).view(array.dtype) if array.dtype.itemsize == 2 else value.to(array.dtype)
        places = self._places(flat.view(-1), name, array)
        if self.pieces[0].row_index is None:
            torch._foreach_copy_([piece.arrays[name] for piece in self.pieces], places)
            return
        for piece, place in zip(self.pieces, places, strict=True):
            assert piece.row_index is not None
            piece.arrays[name].index_copy_(0, piece.row_index, place)

    @cached_property
    def _map(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """For each block: its row of scalars, the index of its first element, and the elements left in its row."""
        starts = np.cumsum(self.sizes) - self.sizes
        facts = [(p.blocks, p.blocks_a_row, p.columns, p.first, p.scalars_row, p.by_row) for p in self.pieces]
        table = devices.upload(np.column_stack([starts, facts]).astype(np.int64), self.device)
        table = table.repeat_interleave(table[:, 1].contiguous(), dim=0, output_size=self.blocks)
        start, _, blocks_a_row, columns, first, scalars_row, by_row = table.unbind(1)
        block = torch.arange(self.blocks, device=self.device) - start
        row, column = block // blocks_a_row, block % blocks_a_row * BLOCK
        first = first + row * columns
        if self.pieces[0].row_index is not None:
            index = torch.cat([p.row_index for p in self.pieces if p.row_index is not None])
            first = index.repeat_interleave(self.pieces[0].blocks_a_row) * columns
        return scalars_row + by_row * row, first + column, columns - column

    def scalar(self, column: torch.Tensor) -> torch.Tensor:
        first, last = self.pieces[0], self.pieces[-1]
        if first.operand == last.operand and not first.by_row:
            return column[first.scalars_row]
        return column.index_select(0, self._map[0])[:, None]

    def lanes(self, op: str) -> torch.Tensor:
        lanes = torch.arange(BLOCK, dtype=torch.int32, device=self.device)
        if op == "index":
            return self._map[1].to(torch.int32)[:, None] + lanes
        return lanes < self._map[2][:, None] if self.padded else lanes >= 0


class _Launch:
    def __init__(self, program: Program, operands: Sequence[Operand], device: torch.device) -> None:
        self._program = program
        self._operands = operands
        self._device = device
        kept = {*program.stores.values(), *(total.value for total in program.totals)}
        self._last_use = {arg: node for node in program.body for arg in node.args if arg not in kept}

    def __call__(self, gradients: Gradients, scalars: torch.Tensor) -> torch.Tensor:
        program = self._program
        uniforms = {node: self._uniform(node, scalars) for node in program.body if node.op in ("scalar", "constant")}
        owners: list[int] = []
        packs = list(self._packs(gradients))
        # Made beforehand: small results kept between the packs' large temporaries would fragment the heap.
        size = sum(len(pack.pieces) for pack in packs)
        partials = torch.empty(len(program.totals), size, dtype=torch.float64, device=scalars.device)
        packs.reverse()
        while packs:
            pack = packs.pop()
            known = self._run(pack, uniforms)
            part = slice(len(owners), len(owners) + len(pack.pieces))
            owners += [piece.operand for piece in pack.pieces]
            for total, partial in zip(program.totals, partials, strict=True):
                blocks = known[total.value].sum(1) if total.kind == "sum" else known[total.value].amax(1)
                partial[part] = _fold(devices.move(blocks, scalars.device).double(), total.kind, pack.sizes)
            for name, value in program.stores.items():
                pack.store(name, program.arrays[name], known[value])

        totals = torch.zeros(len(self._operands), len(partials), dtype=torch.float64, device=scalars.device)
        if owners:
            counts = np.bincount(owners, minlength=len(self._operands))
            for k, (total, partial) in enumerate(zip(program.totals, partials, strict=True)):
                totals[:, k] = _fold(partial, total.kind, counts)
        return totals

    def _uniform(self, node: Value, scalars: torch.Tensor) -> torch.Tensor:
        if node.op == "constant":
            return torch.full((), float(node.detail), dtype=_DTYPES[node.type], device=self._device)
        return devices.move(scalars[:, int(node.detail)].to(_DTYPES[node.type]).contiguous(), self._device)

    def _packs(self, gradients: Gradients) -> Iterator[_Pack]:
        size = _CPU_PACK if self._device.type == "cpu" else _DEVICE_PACK
        pieces: list[_Piece] = []
        blocks = 0
        for k, operand in enumerate(self._operands):
            arrays = {name: t for name, t in operand.arrays.items() if name in self._program.arrays}
            if GRADIENT in self._program.arrays:
                if (gradient := gradients.tensors[k]) is None:
                    continue
                arrays[GRADIENT] = gradient
            for piece in _pieces(k, operand, arrays, self._program, size):
                if pieces and (blocks + piece.blocks) * BLOCK > size:
                    yield _Pack(pieces, self._device)
                    pieces, blocks = [], 0
                pieces.append(piece)
                blocks += piece.blocks
        if pieces:
            yield _Pack(pieces, self._device)

    def _run(self, pack: _Pack, uniforms: dict[Value, torch.Tensor]) -> dict[Value, torch.Tensor]:
        known: dict[Value, torch.Tensor] = {}
        for node in self._program.body:
            if node.op == "load":
                known[node] = pack.load(str(node.detail), self._program.arrays[str(node.detail)])
            elif node in uniforms:
                known[node] = uniforms[node] if node.op == "constant" else pack.scalar(uniforms[node])
            elif node.op in ("index", "valid"):
                known[node] = pack.lanes(node.op)
            else:
                known[node] = _compute(node, *(known[arg] for arg in node.args))
            for arg in node.args:
                if self._last_use.get(arg) is node:
                    known.pop(arg, None)
        return known


def _compute(node: Value, x: torch.Tensor, *rest: torch.Tensor) -> torch.Tensor:
    match node.op:
        case "cast":
            return x.to(_DTYPES[node.type])
        case "bitcast":
            return x.view(_DTYPES[node.type])
        case "from_half":
            return x.to(torch.int16).view(torch.float16).float()
        case "to_half":
            return x.half().view(torch.int16).int()
        case "block_max":
            return x.amax(1, keepdim=True)
    result: torch.Tensor = (OPERATORS.get(node.op) or getattr(torch, node.op))(x, *rest)
    return result


def _fold(values: torch.Tensor, kind: str, lengths: Sequence[int] | np.ndarray) -> torch.Tensor:
    """Totals of consecutive runs, in a fixed order: unlike `index_add_`, this uses no atomics on a GPU."""
    offsets = devices.upload(np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64), values.device)
    return torch.segment_reduce(values, kind, offsets=offsets, unsafe=True, initial=0.0)
