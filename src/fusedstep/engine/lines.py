"""Computes a bucket's *lines*: the values that have one number for each row, column or matrix.

They are small, so every rank holds and computes all of them. Each has four dimensions, or none: tensors, matrices, rows
and columns.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from fusedstep.backends.torch.interpreter import DTYPES, Tape, compute
from fusedstep.compat import internals
from fusedstep.compiler.programs import MatrixProgram
from fusedstep.compiler.values import Level, Value, ordered
from fusedstep.engine.buckets import Bucket, Stack
from fusedstep.engine.buffers import Buffers
from fusedstep.engine.step_tensors import StepTensors
from fusedstep.parallel import ranks
from fusedstep.util import devices


class StackInStep:
    """The tensors of a stack that one step works on, and the lines that it has computed of them so far."""

    def __init__(self, stack: Stack, present: list[int], takes_all: bool) -> None:
        self.stack = stack
        self.present = present  # the members that have a gradient on this rank
        self.chosen = range(len(stack.members)) if takes_all else present
        self.is_whole = len(self.chosen) == len(stack.members)
        self.known: dict[Value, torch.Tensor] = {}

    def take(self, by_member: torch.Tensor) -> torch.Tensor:
        """The chosen part, as a copy unless that is all."""
        return by_member if self.is_whole else torch.stack([by_member[k] for k in self.chosen])

    def clear_absent(self, name: str) -> None:
        for k in set(self.chosen).difference(self.present):
            self.stack.scratch[name][k].zero_()

    def shape(self, level: Level) -> tuple[int, ...]:
        matrices, rows, columns = self.stack.shape
        return (len(self.chosen), matrices, *((rows, 1) if level is Level.ROW else (1, columns)))


class Lines:
    def __init__(self, bucket: Bucket, buffers: Buffers, tensors: StepTensors) -> None:
        self._bucket = bucket
        self._buffers = buffers
        self._tensors = tensors
        self._indices = {
            stack: devices.upload(np.array([member.param_index for member in stack.members]), buffers.device)
            for stack in bucket.stacks
        }
        self._computed: set[Value] = set()  # by the rounds that are recorded already

    def sum(self, program: MatrixProgram, stacks: list[StackInStep]) -> None:
        for each in stacks:
            sources = {}
            for name in set(program.sums.values()):
                each.clear_absent(name)
                sources[name] = each.take(each.stack.scratch[name]).contiguous()
            for node, name in program.sums.items():
                result = each.known[node] = sources[name].new_zeros(each.shape(node.level))
                for index, block in each.stack.pieces(sources[name]):
                    if node.level is Level.ROW:
                        result[index] = block.sum(3, keepdim=True)
                    else:
                        result[index[:2]] = block.sum(2, keepdim=True)

    def join(self, program: MatrixProgram, stacks: list[StackInStep]) -> None:
        assert self._bucket.group is not None
        sums = [each.known[node].view(-1) for each in stacks for node in program.sums]
        joined = ranks.gather(torch.cat(sums), self._bucket.group).sum(0)
        internals.copy_all(sums, joined.split(list(map(len, sums))))

    def computing(self, program: MatrixProgram) -> Callable[[list[StackInStep]], None]:
        """What fills the scratch arrays that the next pass reads, and stores the moments. Call it round by round."""
        self._buffers.declare(program.scalars.values())
        earlier = set(self._computed)

        def is_input(node: Value) -> bool:
            return node in earlier or node in program.scalars or node.op == "line_sum"

        spread = [factor for line in program.spreads.values() for factor in _factors(line)]
        nodes = ordered([*spread, *program.stores.values()], is_input)
        self._computed.update(nodes)
        return partial(self._compute, program, Tape(nodes, is_input))  # all are kept, for later rounds

    def _compute(self, program: MatrixProgram, tape: Tape, stacks: list[StackInStep]) -> None:
        for each in stacks:
            tape.run(partial(self._read, program, each), compute, each.known)
            for name, line in program.spreads.items():
                _spread([each.known[factor] for factor in _factors(line)], each, each.stack.scratch[name])
            for key, line in program.stores.items():
                self._store(key, each.known[line], each)

    def _read(self, program: MatrixProgram, each: StackInStep, node: Value) -> torch.Tensor:
        if node in each.known:
            return each.known[node]
        if node in program.scalars:
            return self._column(program.scalars[node], each, DTYPES[node.type])
        if node.op == "constant":
            return torch.full((), node.detail, dtype=DTYPES[node.type], device=self._bucket.device)
        return self._load(node.detail, each, each.shape(node.level), DTYPES[node.type])

    def _column(self, name: str, each: StackInStep, dtype: torch.dtype) -> torch.Tensor:
        numbers = self._buffers.field(name).index_select(0, each.take(self._indices[each.stack])).to(dtype)
        return devices.move(numbers, self._bucket.device).view(-1, 1, 1, 1)

    def _load(self, key: str, each: StackInStep, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        stacked = torch.zeros(shape, dtype=dtype, device=self._bucket.device)
        moments, rows = self._pair(key, stacked, each)
        if moments:
            internals.copy_all(rows, moments)
        return stacked

    def _store(self, key: str, new: torch.Tensor, each: StackInStep) -> None:
        if not each.present:
            return
        old = next((x for node, x in each.known.items() if node.op == "load" and node.detail == key), None)
        if old is None:
            old = self._load(key, each, tuple(new.shape), new.dtype)
        internals.copy_all(*self._pair(key, new.where(self._column("go", each, torch.bool), old), each))

    def _pair(
        self, key: str, stacked: torch.Tensor, each: StackInStep
    ) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """The moments of the tensors that have a gradient, and their rows in `stacked`."""
        moments = [self._tensors.entry(each.stack.members[k].param_index)[key] for k in each.present]
        rows = each.present if each.is_whole else range(len(moments))
        return moments, [stacked[row].view(moment.shape) for row, moment in zip(rows, moments, strict=True)]


def _factors(line: Value) -> tuple[Value, ...]:
    """A product of a row's and a column's number is spread from the two, with no temporary of the tensor's size."""
    return line.args if line.level is Level.OUTER and line.op == "mul" else (line,)


def _spread(factors: list[torch.Tensor], each: StackInStep, scratch: torch.Tensor) -> None:
    count = len(each.chosen)
    first, *second = (factor.expand(count, *each.stack.shape) for factor in factors)
    is_direct = each.is_whole and scratch.is_contiguous()
    flat = scratch if is_direct else scratch.new_empty(count, *scratch.shape[1:])
    for index, block in each.stack.pieces(flat):
        if second:
            torch.mul(first[index], second[0][index], out=block)
        else:
            block.copy_(first[index])
    if not is_direct:
        internals.copy_all([scratch[k] for k in each.chosen], flat.unbind())
