"""A program: straight-line code for one element, which every back end knows how to run over tensors."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch

from fusedstep.tracing.value import Level, Type, Value, where

GRADIENT = "gradient"
"""The one array that is handed over anew at each launch."""


@dataclass(frozen=True)
class Array:
    """An array that a program loads or stores: one number an element, or one a block."""

    dtype: torch.dtype
    per_block: bool = False

    @property
    def type(self) -> Type:
        """What a load gives. Types narrower than 32 bits come as their bits, sign-extended; a store truncates."""
        return "f64" if self.dtype is torch.float64 else "f32" if self.dtype is torch.float32 else "i32"


@dataclass(frozen=True)
class Total:
    """A non-negative value, summed or maximised over each tensor."""

    kind: Literal["sum", "max"]
    value: Value


@dataclass(frozen=True, eq=False)
class Program:
    arrays: dict[str, Array]
    prelude: list[Value]  # the scalar operations, in order
    scalars: list[Value]  # those results of the prelude that the body reads, by column
    carried: dict[str, Value]  # those that become per-tensor state
    body: list[Value]  # the kernel's operations, in order; a "scalar" node has its column as detail
    stores: dict[str, Value]
    totals: list[Total]

    def uses(self, *ops: str) -> bool:
        return any(node.op in ops for node in self.body)

    @cached_property
    def has_blocks(self) -> bool:
        return any(array.per_block for array in self.arrays.values())

    @cached_property
    def inputs(self) -> list[str]:
        return [str(node.detail) for node in self.prelude if node.op == "input"]


def scalar(name: str) -> Value:
    """A run-time number, one for each tensor or row."""
    return Value("input", (), "f64", Level.SCALAR, name)


class Trace:
    """Collects the loads, stores and totals of a program. Where the scalar `gate` is false, stores change nothing."""

    def __init__(self, gate: Value | None = None) -> None:
        self._gate = gate
        self._arrays: dict[str, Array] = {}
        self._stores: dict[str, Value] = {}
        self._carried: dict[str, Value] = {}
        self._totals: list[Total] = []

    def gated(self, new: Value, old: Value) -> Value:
        return new if self._gate is None else where(self._gate, new, old)

    def load(self, name: str, array: Array) -> Value:
        self._arrays[name] = array
        return Value("load", (), array.type, Level.BLOCK if array.per_block else Level.ELEMENT, name)

    def store(self, name: str, array: Array, value: Value) -> None:
        self._stores[name] = self.gated(value, self.load(name, array))

    def carry(self, name: str, value: Value) -> None:
        self._carried[name] = self.gated(value, scalar(name))

    def total(self, kind: Literal["sum", "max"], value: Value) -> None:
        self._totals.append(Total(kind, value))

    def finish(self) -> Program:
        order = _Order()
        stores = {name: order.add(value) for name, value in self._stores.items()}
        totals = [Total(total.kind, order.add(total.value)) for total in self._totals]
        carried = {name: order.add(value) for name, value in self._carried.items()}
        prelude = [node for node in order.nodes if node.level is Level.SCALAR]
        body = [node for node in order.nodes if node.level > Level.SCALAR]
        return Program(self._arrays, prelude, order.scalars, carried, body, stores, totals)


class _Order:
    """Puts operands before their uses, and computes equal expressions once."""

    def __init__(self) -> None:
        self.scalars: list[Value] = []
        self._seen: dict[Value, Value] = {}
        self._distinct: dict[tuple[object, ...], Value] = {}

    @property
    def nodes(self) -> Iterable[Value]:
        return self._distinct.values()

    def add(self, node: Value) -> Value:
        if node not in self._seen:
            args, detail = tuple(map(self.add, node.args)), node.detail
            if node.op == "scalar":
                if args[0] not in self.scalars:
                    self.scalars.append(args[0])
                detail = self.scalars.index(args[0])
                args = ()
            key = (node.op, args, node.type, node.level, repr(detail))
            self._seen[node] = self._distinct.setdefault(key, Value(node.op, args, node.type, node.level, detail))
        return self._seen[node]
