"""Runs a pass as torch operations.

It copies many tensors, or a part of a large one, into a pack of blocks with one `_foreach_copy_`, runs the program
on the pack as ordinary torch operations, and copies the results back. So the number of operations follows the number
of elements and not of tensors, the scratch memory is bounded, and elements pair by index whatever their strides.
The tensors may lie on another device than the pack. `in_place.py` and `norms.py` have cheaper ways for plain cases.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import torch

from fusedstep.backends.base import Fields, Operand
from fusedstep.backends.torch import in_place, norms
from fusedstep.backends.torch.interpreter import DTYPES, Tape, compute
from fusedstep.compat import internals
from fusedstep.compiler.programs import GRADIENT, Array, Program
from fusedstep.compiler.values import BLOCK, Level, Value
from fusedstep.util import devices

_CPU_PACK, _DEVICE_PACK = 2**18, 2**23  # elements: a CPU wants its cache, a GPU few launches
_OFFLOADED_PACK = 2**21  # the GPU is short of memory then


@dataclass(frozen=True)
class _Piece:
    """Consecutive elements of one operand, as `rows` rows that each start a new block."""

    operand: int
    param_index: int
    arrays: dict[str, torch.Tensor]
    rows: int
    columns: int
    first: int  # the index of the first element
    row_index: torch.Tensor | None  # if set, the rows are these of the state's arrays

    @property
    def blocks_a_row(self) -> int:
        return -(-self.columns // BLOCK)

    @property
    def blocks(self) -> int:
        return self.rows * self.blocks_a_row


def _pieces(k: int, operand: Operand, program: Program, size: int) -> Iterator[_Piece]:
    arrays = {name: operand.arrays[name] for name in program.arrays}
    coarse = {name: t for name, t in arrays.items() if program.arrays[name].per != "element"}
    elements = {name: t for name, t in arrays.items() if name not in coarse}
    columns, index = operand.columns, operand.row_index
    if operand.rows * columns == 0:
        return
    rowwise = operand.rows > 1 or index is not None or any(a.per == "row" for a in program.arrays.values())
    if rowwise:
        length, unit = operand.rows, columns
    else:
        if all(t.is_contiguous() for t in elements.values()):
            elements = {name: t.view(-1) for name, t in elements.items()}
        length = len(next(iter(elements.values())))
        unit = columns // length
        rowwise = bool(coarse) and unit > 1  # a single row that cannot be cut at a block's edge
    stride = max(size // (operand.blocks_a_row * BLOCK if rowwise else unit), 1)
    for start in range(0, length, stride):
        end = min(start + stride, length)
        part = {
            name: t if end - start == length or _is_indexed(name, program.arrays[name], index) else t[start:end]
            for name, t in (elements | coarse if rowwise else elements).items()
        }
        if rowwise:
            rows = None if index is None else index[start:end]
            yield _Piece(k, operand.param_index, part, end - start, unit, start * unit, rows)
        else:
            part |= {
                name: t.view(-1, program.arrays[name].lanes)[start // BLOCK : -(-end // BLOCK)]
                for name, t in coarse.items()
            }
            yield _Piece(k, operand.param_index, part, 1, (end - start) * unit, start * unit, None)


def _is_indexed(name: str, array: Array, row_index: torch.Tensor | None) -> bool:
    """Whether the array has all rows of a table, where a sparse gradient has some."""
    return row_index is not None and name != GRADIENT and array.per != "row"


class _Pack:
    """Pieces laid end to end as a [blocks, BLOCK] matrix."""

    def __init__(self, pieces: list[_Piece], device: torch.device) -> None:
        self.pieces = pieces
        self.device = device
        self.sizes = [piece.blocks for piece in pieces]
        self.blocks = sum(self.sizes)
        self.padded = any(piece.columns % BLOCK for piece in pieces)

    def _parts(self, flat: torch.Tensor, name: str, array: Array) -> list[torch.Tensor]:
        """Where in `flat` each piece of the array lies, in the shape that the piece has."""
        parts = []
        lanes = array.lanes
        for piece, part in zip(self.pieces, flat.split([size * lanes for size in self.sizes]), strict=True):
            if piece.columns % BLOCK and array.per == "element":
                part = part.view(piece.rows, -1)[:, : piece.columns]
            parts.append(part.view(-1, *piece.arrays[name].shape[1:]))
        return parts

    def tensors(self, name: str) -> list[torch.Tensor]:
        return [piece.arrays[name] for piece in self.pieces]

    def total(self, value: torch.Tensor, kind: str, home: torch.device) -> torch.Tensor:
        """Of each piece."""
        lanes = value.expand(self.blocks, BLOCK)
        return _fold(devices.move(lanes.sum(1) if kind == "sum" else lanes.amax(1), home).double(), kind, self.sizes)

    def load(self, name: str, array: Array) -> torch.Tensor:
        if array.per == "row":
            rows = torch.cat([p.arrays[name].repeat_interleave(p.blocks_a_row) for p in self.pieces])
            return rows.to(self.device)[:, None]
        lanes = array.lanes
        sources = [
            piece.arrays[name].index_select(0, piece.row_index.to(piece.arrays[name].device))
            if piece.row_index is not None and name != GRADIENT
            else piece.arrays[name].resolve_neg()
            for piece in self.pieces
        ]
        if len(sources) == 1 and not self.padded and sources[0].is_contiguous() and sources[0].device == self.device:
            flat = sources[0]
        else:
            flat = (torch.zeros if self.padded else torch.empty)(
                self.blocks * lanes, dtype=array.dtype, device=self.device
            )
            internals.copy_all(self._parts(flat, name, array), sources)
        flat = flat.view(self.blocks, lanes)
        if array.nibbles:
            flat = torch.cat([flat << 4, flat], 1) >> 4
        return (flat.view(torch.int16) if array.dtype.itemsize == 2 else flat).to(DTYPES[array.type])

    def store(self, name: str, array: Array, value: torch.Tensor) -> None:
        value = value.expand(self.blocks, BLOCK if array.level is Level.ELEMENT else 1)
        if array.nibbles:
            value = (value[:, : array.lanes] & 15) | (value[:, array.lanes :] << 4)
        flat = value.to(torch.int16).view(array.dtype) if array.dtype.itemsize == 2 else value.to(array.dtype)
        parts = self._parts(flat.reshape(-1), name, array)
        if self.pieces[0].row_index is None:
            internals.copy_all(self.tensors(name), parts)
            return
        for piece, part in zip(self.pieces, parts, strict=True):
            assert piece.row_index is not None
            table = piece.arrays[name]
            table.index_copy_(0, piece.row_index.to(table.device), part.to(table.device))

    @cached_property
    def _map(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """For each block: its tensor's index, the index of its first element, and the elements left in its row."""
        starts = np.cumsum(self.sizes) - self.sizes
        facts = [(p.blocks, p.blocks_a_row, p.columns, p.first, p.param_index) for p in self.pieces]
        table = devices.upload(np.column_stack([starts, facts]).astype(np.int64), self.device)
        table = table.repeat_interleave(table[:, 1].contiguous(), dim=0, output_size=self.blocks)
        start, _, blocks_a_row, columns, first, param_index = table.unbind(1)
        block = torch.arange(self.blocks, device=self.device) - start
        row, column = block // blocks_a_row, block % blocks_a_row * BLOCK
        first = first + row * columns
        if self.pieces[0].row_index is not None:
            index = [p.row_index.repeat_interleave(p.blocks_a_row) for p in self.pieces if p.row_index is not None]
            first = torch.cat(index).to(self.device) * columns
        return param_index, first + column, columns - column

    def scalar(self, column: torch.Tensor) -> torch.Tensor:
        first, last = self.pieces[0], self.pieces[-1]
        if first.operand == last.operand:
            return column[first.param_index]
        return column.index_select(0, self._map[0])[:, None]

    def lanes(self, op: str) -> torch.Tensor:
        lanes = torch.arange(BLOCK, dtype=torch.int32, device=self.device)
        if op == "index":
            return self._map[1].to(torch.int32)[:, None] + lanes
        return lanes < self._map[2][:, None] if self.padded else lanes >= 0


def run(program: Program, operands: Sequence[Operand], fields: Fields, device: torch.device) -> None:
    """Where the gate cannot be read without a wait, all operands are computed, and those left out keep their values."""
    if (kinds := in_place.sort(program, operands, fields, device)) is not None:
        for scalars, same in kinds.items():
            for pack in _packs(program, same, device):
                in_place.run(program, scalars, {name: pack.tensors(name) for name in program.arrays}, device)
        return
    gate = fields(program.gate)
    indices = devices.upload(np.array([operand.param_index for operand in operands], np.int64), gate.device)
    going, goes = operands, None
    if devices.is_host(gate.device):
        going = [operand for operand in operands if gate.numpy()[operand.param_index]]
    else:
        goes = devices.move(gate != 0, device)
    uniforms = {
        node: devices.move(fields(name).to(DTYPES[node.type]), device) for node, name in program.scalars.items()
    }
    packs = list(_packs(program, going, device))
    # Made beforehand: small results kept between the packs' large temporaries would fragment the heap.
    owners = np.array([piece.operand for pack in packs for piece in pack.pieces], np.int64)
    partials = torch.empty(len(program.totals), len(owners), dtype=torch.float64, device=gate.device)
    done = 0
    packs.reverse()
    while packs:
        pack = packs.pop()
        found = norms.totals(program, pack.tensors(GRADIENT), gate.device) if norms.measures(program) else None
        known = {} if found else _compute_all(program, pack, uniforms)
        for k, total in enumerate(program.totals.values()):
            part = found[k] if found else pack.total(known[total.value], total.kind, gate.device)
            partials[k, done : done + len(pack.pieces)] = part
        done += len(pack.pieces)
        for name, value in program.stores.items():
            array = program.arrays[name]
            new = known[value] if goes is None else known[value].where(pack.scalar(goes), pack.load(name, array))
            pack.store(name, array, new)

    for (name, total), partial in zip(program.totals.items(), partials, strict=True):
        fields(name).index_fill_(0, indices, 0)
        if len(owners):
            totals = _fold(partial, total.kind, np.bincount(owners, minlength=len(going)))
            at = indices if goes is not None else torch.from_numpy(np.array([o.param_index for o in going], np.int64))
            fields(name).index_copy_(0, at, totals.where(gate.index_select(0, at) != 0, 0))


def _packs(program: Program, operands: Sequence[Operand], device: torch.device) -> Iterator[_Pack]:
    size = _CPU_PACK if device.type == "cpu" else _DEVICE_PACK
    if device.type != "cpu" and any(operand.arrays[name].is_cpu for operand in operands for name in program.arrays):
        size = _OFFLOADED_PACK
    pieces: list[_Piece] = []
    blocks = 0
    for k, operand in enumerate(operands):
        for piece in _pieces(k, operand, program, size):
            if pieces and (blocks + piece.blocks) * BLOCK > size:
                yield _Pack(pieces, device)
                pieces, blocks = [], 0
            pieces.append(piece)
            blocks += piece.blocks
    if pieces:
        yield _Pack(pieces, device)


@cache
def _tape(program: Program) -> Tape:
    results = [*program.stores.values(), *(total.value for total in program.totals.values())]
    return Tape(results, lambda node: node in program.loads or node in program.scalars)


def _compute_all(program: Program, pack: _Pack, uniforms: dict[Value, torch.Tensor]) -> dict[Value, torch.Tensor]:
    """What the program stores and totals."""

    def read(node: Value) -> torch.Tensor:
        if (name := program.loads.get(node)) is not None:
            return pack.load(name, program.arrays[name]).to(DTYPES[node.type])
        if node in uniforms:
            return pack.scalar(uniforms[node])
        if node.op == "constant":
            return torch.full((), node.detail, dtype=DTYPES[node.type], device=pack.device)
        return pack.lanes(node.op)

    def operate(node: Value, *operands: torch.Tensor) -> torch.Tensor:
        if node.op == "ramp":
            ramp: torch.Tensor = pack.lanes("index") * node.detail + operands[0]
            return ramp
        return compute(node, *operands)

    return _tape(program).run(read, operate)


def _fold(values: torch.Tensor, kind: str, lengths: Sequence[int] | np.ndarray) -> torch.Tensor:
    """Totals of consecutive runs, in a fixed order: unlike `index_add_`, this uses no atomics on a GPU."""
    offsets = devices.upload(np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64), values.device)
    return torch.segment_reduce(values, kind, offsets=offsets, unsafe=True, initial=0.0)
