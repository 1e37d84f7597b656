"""Computes a bucket's *lines*: the values that have one number for each row, column or matrix.

They are small, so every rank holds and computes all of them. A stack's line has four dimensions: tensors, matrices,
rows and columns. The lines of small stacks are joined into one vector, so that many shapes cost few operations.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fusedstep.backends.torch.interpreter import DTYPES, Tape, compute
from fusedstep.compat import internals
from fusedstep.compiler.programs import MatrixProgram
from fusedstep.compiler.values import Level, Value, ordered
from fusedstep.engine.buckets import Bucket
from fusedstep.engine.buffers import Buffers
from fusedstep.engine.stacks import StackInStep, rows_of, write_rows
from fusedstep.parallel import owners, ranks
from fusedstep.util import devices

_SMALL = 2**12  # numbers in a stack's lines


class _Sheet:
    """Where the lines of some stacks lie in a tensor. Those of a lone stack keep their dimensions, and broadcast."""

    def __init__(self, stacks: Sequence[StackInStep], device: torch.device) -> None:
        self._device = device
        self._is_joined = len(stacks) > 1
        self._shapes: dict[Level, list[tuple[int, ...]]] = {}
        for each in stacks:
            count, (matrices, rows, columns) = len(each.chosen), each.stack.shape
            shapes = {Level.TENSOR: (1, 1, 1), Level.MATRIX: (matrices, 1, 1)}
            for level, shape in (
                shapes | {Level.ROW: (matrices, rows, 1), Level.COLUMN: (matrices, 1, columns)}
            ).items():
                self._shapes.setdefault(level, []).append((count, *shape))
        self._sizes = {level: list(map(math.prod, shapes)) for level, shapes in self._shapes.items()}
        self._indices: dict[tuple[Level, Level], Tensor] = {}
        self._params = np.array([each.stack.members[k].param_index for each in stacks for k in each.chosen])
        self._params_on: dict[torch.device, Tensor] = {}
        # Joined lines last from step to step, since cutting one up takes longer than all its arithmetic.
        self._kept: dict[tuple[Value, str], tuple[Tensor, list[Tensor]]] = {}
        self._places: dict[tuple[Value, str], tuple[list[torch.Size | None], list[Tensor]]] = {}

    def room(self, node: Value, use: str = "") -> tuple[Tensor, list[Tensor]]:
        """Memory for this line, and a view of it for each stack."""
        level, dtype = _level(node), DTYPES[node.type]
        if not self._is_joined:
            return (line := torch.empty(self._shapes[level][0], dtype=dtype, device=self._device)), [line]
        if (node, use) not in self._kept:
            line = torch.empty(sum(self._sizes[level]), dtype=dtype, device=self._device)
            self._kept[node, use] = line, [*map(Tensor.view, line.split(self._sizes[level]), self._shapes[level])]
        return self._kept[node, use]

    def views(self, node: Value, line: Tensor) -> list[Tensor]:
        """One for each stack."""
        if not self._is_joined or not line.dim():
            return [line.expand(shape) for shape in self._shapes[_level(node)]]
        room, views = self.room(node)
        if room is not line:
            room.copy_(line)
        return views

    def places(self, node: Value, use: str, shapes: list[torch.Size | None]) -> tuple[Tensor, list[Tensor]]:
        """Room for the line, and each tensor's part of it in the shape of its moment. None leaves a tensor out."""
        room = self.room(node, use)[0]
        if (known := self._places.get((node, use))) and known[0] == shapes:
            return room, known[1]
        sizes = [math.prod(shape) for count, *shape in self._shapes[_level(node)] for _ in range(count)]
        parts = zip(room.view(-1).split_with_sizes(sizes), shapes, strict=True)
        places = [part.view(shape) for part, shape in parts if shape is not None]
        if self._is_joined:
            self._places[node, use] = shapes, places
        return room, places

    def widen(self, line: Tensor, level: Level, wanted: Level) -> Tensor:
        """Repeats each tensor's or matrix's number."""
        if level is wanted or not self._is_joined or not line.dim():
            return line
        if (level, wanted) not in self._indices:
            sizes = self._sizes[level]
            repeats = np.repeat(np.array(self._sizes[wanted]) // np.maximum(sizes, 1), sizes)
            self._indices[level, wanted] = devices.upload(np.arange(len(repeats)).repeat(repeats), self._device)
        return line.index_select(0, self._indices[level, wanted])

    def pick(self, column: Tensor, dtype: torch.dtype, level: Level) -> Tensor:
        """From a number for each parameter."""
        if column.device not in self._params_on:
            self._params_on[column.device] = devices.upload(self._params, column.device)
        numbers = devices.move(column.index_select(0, self._params_on[column.device]).to(dtype), self._device)
        return self.widen(numbers, Level.TENSOR, level) if self._is_joined else numbers.view(-1, 1, 1, 1)


class _Page:
    """A sheet in one step, with the lines that have been computed so far."""

    def __init__(self, sheet: _Sheet, stacks: Sequence[StackInStep]) -> None:
        self.sheet = sheet
        self.stacks = stacks
        self.known: dict[Value, Tensor] = {}
        self._lacks_some = any(len(each.present) < len(each.chosen) for each in stacks)

    def load(self, key: str, like: Value) -> Tensor:
        moments, line, places = self._pairs(key, like, f"old {key}")
        if self._lacks_some:
            line.zero_()
        if moments:
            internals.copy_all(places, moments)
        return line

    def store(self, key: str, node: Value, go: Tensor) -> None:
        old = next((x for known, x in self.known.items() if known.op == "load" and known.detail == key), None)
        moments, line, places = self._pairs(key, node, f"new {key}")
        torch.where(go, self.known[node], self.load(key, node) if old is None else old, out=line)
        if moments:
            internals.copy_all(moments, places)

    def _pairs(self, key: str, node: Value, use: str) -> tuple[list[Tensor], Tensor, list[Tensor]]:
        """The moments of the tensors that have a gradient, room for their line, and their places in it."""
        moments = [moment for each in self.stacks for moment in each.moments(key)]
        shapes: list[torch.Size | None] = [moment.shape for moment in moments]
        if self._lacks_some:
            left = iter(shapes)
            shapes = [next(left) if k in each.present else None for each in self.stacks for k in each.chosen]
        return moments, *self.sheet.places(node, use, shapes)

    def views(self, node: Value) -> list[Tensor]:
        """An operation between a row's and a column's number is made here, for one stack at a time."""
        if node.level is Level.OUTER and node.op != "given":
            return [compute(node, *operands) for operands in zip(*map(self.views, node.args), strict=True)]
        return self.sheet.views(node, self.known[node])


def _level(node: Value) -> Level:
    return node.level if node.level in (Level.ROW, Level.COLUMN) else Level.MATRIX


class Lines:
    def __init__(self, bucket: Bucket, buffers: Buffers) -> None:
        self._bucket = bucket
        self._buffers = buffers
        self._computed: set[Value] = set()  # by the rounds that are recorded already
        self._sheets: dict[object, _Sheet] = {}  # those of the last step
        self._captured: set[_Sheet] = set()  # whose memory a CUDA graph uses
        self._pages: list[_Page] = []

    def begin(self, stacks: Sequence[StackInStep]) -> None:
        is_small = [len(each.chosen) * each.stack.shape[0] * sum(each.stack.shape[1:]) <= _SMALL for each in stacks]
        parts = [[each] for each, flag in zip(stacks, is_small, strict=True) if not flag]
        parts += [[each for each, flag in zip(stacks, is_small, strict=True) if flag]] * any(is_small)
        keys = [tuple((each.stack, *each.chosen) for each in part) for part in parts]
        earlier, device = self._sheets, self._bucket.device
        self._sheets = {key: earlier.get(key) or _Sheet(part, device) for key, part in zip(keys, parts, strict=True)}
        self._pages = [*map(_Page, self._sheets.values(), parts)]
        if devices.is_capturing():
            self._captured.update(self._sheets.values())

    def sum(self, program: MatrixProgram) -> None:
        for page in self._pages:
            sources = {name: [_block(each, name) for each in page.stacks] for name in set(program.sums.values())}
            for node, name in program.sums.items():
                page.known[node], views = page.sheet.room(node)
                if self._bucket.is_sharded:
                    page.known[node].fill_(_NEUTRAL[node.detail])
                for each, block, out in zip(page.stacks, sources[name], views, strict=True):
                    _reduce(each, block, node, out)

    def join(self, program: MatrixProgram) -> None:
        found = [(node.detail, page.known[node].view(-1)) for page in self._pages for node in program.sums]
        for cut in self._bucket.stacks[0].placement.cuts if found else ():
            gathered = ranks.gather(torch.cat([line for _, line in found]), cut.group)
            for (kind, line), part in zip(found, gathered.split([len(line) for _, line in found], 1), strict=True):
                _REDUCTIONS[kind](part, 0, out=line)

    def computing(self, program: MatrixProgram) -> Callable[[], None]:
        """What fills the scratch arrays that the next pass reads, and stores the moments. Call it round by round."""
        self._buffers.declare(program.scalars.values())
        earlier = set(self._computed)

        def is_input(node: Value) -> bool:
            return node in earlier or node in program.scalars or node.op == "line_sum"

        nodes = ordered([*program.spreads.values(), *program.stores.values()], is_input)
        nodes = [node for node in nodes if node.level is not Level.OUTER or node.op == "given"]
        self._computed.update(nodes)
        return partial(self._compute, program, Tape(nodes, is_input))  # all are kept, for later rounds

    def _compute(self, program: MatrixProgram, tape: Tape) -> None:
        for page in self._pages:
            tape.run(partial(self._read, program, page), partial(_operate, page.sheet), page.known)
            for name, line in program.spreads.items():
                # A product of a row's and a column's number needs no temporary of the tensor's size.
                factors = line.args if line.level is Level.OUTER and line.op == "mul" else (line,)
                for each, *own in zip(page.stacks, *map(page.views, factors), strict=True):
                    _spread(own, each, each.stack.scratch[name])
            for key, line in program.stores.items():
                page.store(key, line, page.sheet.pick(self._buffers.field("go"), torch.bool, line.level))

    def _read(self, program: MatrixProgram, page: _Page, node: Value) -> Tensor:
        if node in page.known:
            return page.known[node]
        if node in program.scalars:
            return page.sheet.pick(self._buffers.field(program.scalars[node]), DTYPES[node.type], _level(node))
        if node.op == "constant":
            return torch.full((), node.detail, dtype=DTYPES[node.type], device=self._bucket.device)
        return page.load(node.detail, node)


_REDUCTIONS: dict[str, Callable[..., Tensor]] = {"sum": torch.sum, "max": torch.amax}
_NEUTRAL = {"sum": 0.0, "max": -math.inf}


def _operate(sheet: _Sheet, node: Value, *operands: Tensor) -> Tensor:
    if node.op != "line_total":
        return compute(
            node, *(sheet.widen(x, _level(arg), node.level) for x, arg in zip(operands, node.args, strict=True))
        )
    totals, views = sheet.room(node)
    for line, out in zip(sheet.views(node.args[0], operands[0]), views, strict=True):
        if line.numel():
            _REDUCTIONS[node.detail](line, (2, 3), keepdim=True, out=out)
    return totals


def _block(each: StackInStep, name: str) -> Tensor:
    """The chosen tensors' scratch, as [tensors, matrices, rows, columns] if this rank's part is such a block."""
    each.clear_absent(name)
    part, sides = rows_of(each.stack.scratch[name], each.chosen), each.stack.window_sides
    return part if sides is None else part.reshape(len(each.chosen), *sides)


def _reduce(each: StackInStep, block: Tensor, node: Value, out: Tensor) -> None:
    stack, reduce, dim = each.stack, _REDUCTIONS[node.detail], 3 if node.level is Level.ROW else 2
    if not block.numel():
        out.fill_(_NEUTRAL[node.detail])
    elif stack.window is None:  # the part is laid into a whole tensor, for one at a time
        whole = block.new_full(stack.placement.shape, _NEUTRAL[node.detail])
        for part, own in zip(block, out, strict=True):
            for box in stack.placement.boxes(stack.placement.own):
                whole[box.in_whole] = part[box.in_part]
            reduce(whole.view(stack.shape), dim - 1, keepdim=True, out=own)
    elif stack.placement.cuts:
        matrices, rows, columns = stack.window
        out[(slice(None), matrices, rows) if dim == 3 else (slice(None), matrices, slice(None), columns)] = reduce(
            block, dim, keepdim=True
        )
    else:
        reduce(block, dim, keepdim=True, out=out)


def _spread(factors: Sequence[Tensor], each: StackInStep, scratch: Tensor) -> None:
    """Fills the chosen tensors' scratch with the product of these lines."""
    stack, count = each.stack, len(each.chosen)
    if stack.window is None or stack.window_sides is None:
        for k, *own in zip(each.chosen, *factors, strict=True):
            whole = math.prod(own[1:], start=own[0]).expand(stack.shape).reshape(1, *stack.placement.shape)
            scratch[k] = owners.part_of(whole, stack.placement, stack.placement.own)[0]
        return
    if stack.placement.cuts:
        factors = [factor.expand(count, *stack.shape)[(slice(None), *stack.window)] for factor in factors]
    is_direct = count == len(stack.members) and scratch.is_contiguous()
    part = scratch if is_direct else scratch.new_empty(count, *stack.local)
    block = part.view(count, *stack.window_sides)
    if len(factors) > 1:
        torch.mul(*factors, out=block)
    else:
        block.copy_(factors[0])
    if not is_direct:
        write_rows(scratch, each.chosen, part)
