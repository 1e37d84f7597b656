"""Programs: straight-line code that every back end knows how to run.

Besides arrays, programs read and write *fields*, which fields.py explains.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch

from fusedstep.compiler.matrix_calls import MatrixFunction, Port
from fusedstep.compiler.values import BLOCK, Level, Type, Value, ordered

GRADIENT = "gradient"
"""The one array that is handed over anew at each step. The column of this name has its addresses."""


@dataclass(frozen=True)
class Array:
    """An array that a program loads or stores, with a number for each element, block or row."""

    dtype: torch.dtype
    per: Literal["element", "block", "row"] = "element"
    nibbles: bool = False  # a block's bytes have 4 bits for each element: its first half below, its second above

    @property
    def lanes(self) -> int:
        """The numbers that it has in a block."""
        return BLOCK if self.per == "element" else BLOCK // 2 if self.nibbles else 1

    @property
    def level(self) -> Level:
        return Level.ELEMENT if self.per == "element" or self.nibbles else Level.BLOCK

    def shape(self, rows: int, columns: int) -> tuple[int, ...]:
        blocks = -(-columns // BLOCK)
        return {"element": (rows, columns), "block": (rows, blocks * self.lanes), "row": (rows,)}[self.per]

    @property
    def type(self) -> Type:
        """What a load gives. Types narrower than 32 bits come as their bits, sign-extended; a store truncates."""
        return "f64" if self.dtype is torch.float64 else "f32" if self.dtype is torch.float32 else "i32"


@dataclass(frozen=True)
class Total:
    """A value that is summed over each tensor, or a non-negative one that is maximised."""

    kind: Literal["sum", "max"]
    value: Value
    plain_factor: float = 0  # if not 0, the total is this times the gradient's largest size, or its sum of squares


@dataclass(frozen=True)
class StoredMoment:
    """A moment in a floating-point array, as it is before the store keeps it off the subnormal numbers."""

    value: Value
    is_signed: bool


@dataclass(frozen=True, eq=False)
class Program:
    """One pass over memory. It leaves out each tensor whose column `gate` is 0, and gives it totals of 0."""

    gate: str
    arrays: dict[str, Array]
    body: list[Value]  # operands before their uses
    loads: dict[Value, str]  # the nodes that come from an array
    scalars: dict[Value, str]  # the nodes that come from a column
    stores: dict[str, Value]
    totals: dict[str, Total]  # by the column that takes each
    moments: dict[str, StoredMoment]  # of those among the stores
    # The same two totals in fp32, which a back end may use for each short run whose peak, the first, is moderate.
    quick: Program | None = None

    def uses(self, *ops: str) -> bool:
        return any(node.op in ops for node in self.body)

    @cached_property
    def has_blocks(self) -> bool:
        return any(array.per == "block" for array in self.arrays.values())

    @cached_property
    def has_rows(self) -> bool:
        """Whether it matters where rows begin."""
        return any(array.per != "element" for array in self.arrays.values())

    @cached_property
    def fields(self) -> list[str]:
        """All columns that it reads or writes, in the order in which a kernel is given their addresses."""
        return list(dict.fromkeys([self.gate, GRADIENT, *self.scalars.values(), *self.totals]))

    @cached_property
    def written_fields(self) -> list[str]:
        return list(self.totals)

    @cached_property
    def held_arrays(self) -> list[str]:
        """All arrays but the gradient, in the order in which a kernel is given their addresses."""
        return [name for name in self.arrays if name != GRADIENT]


@dataclass(frozen=True)
class Loop:
    """Computes `before` once, and then `body` for each tensor, which yields the `results` across all tensors."""

    before: list[Value]
    body: list[Value]
    results: list[Value]


@dataclass(frozen=True, eq=False)
class ScalarProgram:
    """Arithmetic on a few numbers for each tensor, in float64. It leaves out each tensor whose column `gate` is 0.

    A *cell* is a tensor of one number in the optimizer's state, such as a count.
    """

    gate: str | None
    reads: dict[Value, str]  # the nodes that come from a field
    cells: dict[str, torch.dtype]  # each is read by a "cell" node
    singles: dict[str, Value]  # what it writes
    columns: dict[str, Value]
    new_cells: dict[str, Value]

    @cached_property
    def fields(self) -> list[str]:
        """All that it reads or writes, in the order in which a kernel is given their addresses."""
        gate = [self.gate] if self.gate else []
        return list(dict.fromkeys([*gate, *self.reads.values(), *self.singles, *self.columns]))

    @cached_property
    def written_fields(self) -> list[str]:
        return [*self.singles, *self.columns]

    @cached_property
    def nodes(self) -> list[Value]:
        written = [*self.singles.values(), *self.columns.values(), *self.new_cells.values()]
        return ordered(written, self.reads.__contains__)

    @cached_property
    def loops(self) -> list[Loop]:
        """One for each depth of "across" nodes. The last has no results: it writes the columns and the cells."""
        depths: dict[Value, int] = {}
        for node in self.nodes:
            below = 0 if node in self.reads else max((depths[arg] for arg in node.args), default=0)
            depths[node] = below + (node.op == "across")
        loops, last = [], max(depths.values(), default=0)
        for depth in range(last + 1):
            once = [node for node in self.nodes if node.level is Level.STEP and depths[node] == depth]
            results = [node for node in self.nodes if node.op == "across" and depths[node] == depth + 1]
            roots = [node.args[0] for node in results] or [*self.columns.values(), *self.new_cells.values()]
            body = ordered(roots, lambda node: node in self.reads or node.level is Level.STEP)
            before = [node for node in once if node.op != "across"]
            loops.append(Loop(before, [node for node in body if node.level is Level.TENSOR], results))
        return loops


@dataclass(frozen=True, eq=False)
class RowProgram:
    """Arithmetic on a number for each row of one tensor, in float64."""

    loads: dict[Value, str]
    scalars: dict[Value, str]
    results: dict[str, Value]  # the arrays that the next pass loads
    stores: dict[str, Value]  # the arrays of the state that it rewrites


@dataclass(frozen=True, eq=False)
class MatrixCall:
    function: MatrixFunction
    arguments: tuple[Port, ...]
    results: tuple[Port, ...]
    models: dict[Value, Value]  # for each shaped result, the value that it is like
    when: str | None  # the column that says for which tensors it is called
    is_tuple: bool

    @property
    def columns(self) -> list[str]:
        return [port.at for port in self.arguments if port.kind == "scalar"] + ([self.when] if self.when else [])


@dataclass(frozen=True, eq=False)
class MatrixProgram:
    """Work on whole matrices, as torch's operations, in this order. Passes reach it through *scratch* arrays."""

    calls: list[MatrixCall]
    sums: dict[Value, str]  # or maxima, of rows or columns, each of this scratch
    scalars: dict[Value, str]
    spreads: dict[str, Value]  # lines, each repeated to fill this scratch
    stores: dict[str, Value]  # lines that are moments
    shaped: dict[str, Value]  # the new values of moments that have a shape of their own


@dataclass(frozen=True)
class Round:
    """What runs between two cuts, in this order."""

    scalars: ScalarProgram | None
    rows: RowProgram | None
    matrices: MatrixProgram | None
    program: Program | None
    joins: tuple[str, ...]  # columns whose sum over all tensors goes into the single "sum.<column>"


SCRATCH = "scratch"
"""What the names of scratch arrays begin with."""


def scratch_of(rounds: list[Round]) -> dict[str, torch.dtype]:
    arrays = (item for each in rounds if each.program for item in each.program.arrays.items())
    return {name: array.dtype for name, array in arrays if name.startswith(f"{SCRATCH}.")}
