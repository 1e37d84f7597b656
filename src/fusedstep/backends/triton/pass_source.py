"""Prints a pass as a Triton kernel.

Each instance of the kernel takes one chunk of one operand, a tile of blocks at a time, in two loops. The *vector loop*
runs as far as the kernel itself has seen addresses and lengths to be aligned, and says so to the compiler, which then
emits wide loads and stores. The second loop takes whatever is left, an element at a time.

A tile is a matrix whose rows are *runs* of neighbouring elements. In the vector loop each thread has one run, of at
most 16 bytes in any array. All arrays then lie in the threads alike, so nothing needs shared memory or a barrier.
"""

from __future__ import annotations

from dataclasses import dataclass

from fusedstep.backends.base import SparsePass
from fusedstep.backends.triton import records, source
from fusedstep.backends.triton.source import THREADS, TYPES, indent, pointer, stored_type
from fusedstep.compiler.programs import GRADIENT, Program
from fusedstep.compiler.values import BLOCK, Level, Value

CHUNK_BLOCKS = 256
FOLD_SIGNATURE = {"table": "*i64", "fields": "*i64", "partials": "*fp64"}

_SMALL_TILE = 4  # blocks: two elements a thread, as each needs registers for addresses of its own
_FOLD_WIDTH = 1024
_HALF = BLOCK // 2


def elements_a_thread(program: Program) -> int:
    """In one turn of the vector loop. More than 8 would spill registers."""
    return min(8, *(16 // array.dtype.itemsize for array in program.arrays.values() if array.lanes > 1))


def chunks(program: Program, blocks: int) -> int:
    """The instances for an operand of this many blocks. Those of a table share whatever rows its gradient has."""
    return min(max(blocks // 16, 8), 1024) if isinstance(program, SparsePass) else -(-blocks // CHUNK_BLOCKS)


def kernel(program: Program, nvidia: bool) -> str:
    """The text of `def kernel(...)`, whose arguments are `records.SIGNATURE`."""
    names = {node: f"v{k}" for k, node in enumerate(program.body)}
    vector = _Loop(program, names, nvidia, THREADS, elements_a_thread(program))
    lines = records.open_chunk(program)
    lines += [f"a{k} = {records.address(program, name)}" for k, name in enumerate(program.arrays)]
    lines += [f"total{k} = tl.zeros((), {TYPES[total.value.type]})" for k, total in enumerate(program.totals.values())]
    if isinstance(program, SparsePass) and not _gathers(program):
        # An index outside the table makes the norm NaN, and so skips the step. The indices are sorted.
        lines += [
            "lowest = tl.load(index, mask=rows > 0, other=0)",
            "highest = tl.load(index + rows - 1, mask=rows > 0, other=-1)",
            *(f"total{k} += tl.where((lowest < 0) | (highest >= table_rows), float('nan'), 0)" for k in _sums(program)),
            "columns *= rows",
            "rows = tl.minimum(rows, 1)",
        ]
    lines += _bounds(program, vector.blocks)
    lines += [f"{names[x]} = {_uniform(x, program, names)}" for x in program.body if x.level is Level.UNIFORM]
    lines += ["done = end * 0", *vector.lines(), "done = stop", "stop = end"]
    lines += _Loop(program, names, nvidia, _SMALL_TILE, BLOCK).lines()
    count = len(program.totals)
    lines += [f"tl.store(partials + chunk * {count} + {k}, total{k}.to(tl.float64))" for k in range(count)]
    return source.function(records.SIGNATURE, lines)


def _sums(program: Program) -> list[int]:
    return [k for k, total in enumerate(program.totals.values()) if total.kind == "sum"]


def _gathers(program: Program) -> bool:
    """Whether it takes from a table the rows that a sparse gradient has."""
    return isinstance(program, SparsePass) and bool(program.held_arrays)


def _is_gathered(program: Program, name: str) -> bool:
    return _gathers(program) and name != GRADIENT and program.arrays[name].per != "row"


def _bounds(program: Program, tile: int) -> list[str]:
    """Finds the chunk's `end` and the vector loop's `stop`, in blocks from its start, and moves the addresses there.

    Offsets are 64-bit for a chunk, and 32-bit within one.
    """
    share = f"tl.cdiv(rows * blocks_a_row, (end_chunk - first_chunk) * {tile}) * {tile}"
    wide = [f"a{k}" for k, array in enumerate(program.arrays.values()) if array.lanes > 1]
    lines = [
        f"aligned = (({' | '.join(wide)}) & 15) == 0",
        f"blocks_a_row = (columns + {BLOCK - 1}) // {BLOCK}",
        f"span = {share if isinstance(program, SparsePass) else CHUNK_BLOCKS}",
        "start = (chunk - first_chunk) * span",
        "end = tl.where(goes, tl.minimum(tl.maximum(rows * blocks_a_row - start, 0), span), 0).to(tl.int32)",
        f"whole = tl.minimum(tl.maximum(columns // {BLOCK} - start, 0), end).to(tl.int32)",  # of a single row
    ]
    if program.has_rows or _gathers(program):
        ragged = "0" if _gathers(program) else "tl.where(rows == 1, whole, 0)"
        lines += [
            "row_blocks = tl.maximum(blocks_a_row, 1).to(tl.int32)",
            f"padding = (blocks_a_row * {BLOCK} - columns).to(tl.int32)",
            "first_row = start // row_blocks",
            "skipped = (start - first_row * row_blocks).to(tl.int32)",
            f"origin = start * {BLOCK} - first_row * padding",
            f"stop = tl.where(aligned, tl.where((columns & 15) == 0, end, {ragged}), 0)",
        ]
    else:  # such operands are a single row, of which the vector loop takes whole tiles
        lines += [f"left = tl.minimum(tl.maximum(columns - start * {BLOCK}, 0), end * {BLOCK}).to(tl.int32)"]
        lines += [f"origin = start * {BLOCK}", f"stop = tl.where(aligned, whole & -{tile}, 0)"]
    for k, (name, array) in enumerate(program.arrays.items()):
        first = {"element": "origin", "block": f"start * {array.lanes}", "row": "first_row"}[array.per]
        lines += [] if _is_gathered(program, name) else [f"a{k} += {first} * {array.dtype.itemsize}"]
    return lines


def _uniform(node: Value, program: Program, names: dict[Value, str]) -> str:
    if node in program.scalars:
        x = f"(tl.load({records.in_column(program, program.scalars[node])}) + tl.zeros((1, 1), tl.float64))"
        return _as_type(x, node)
    if node.op == "constant":
        return source.constant(node, "(1, 1)")
    return source.expression(node, (names[arg] for arg in node.args))


def _as_type(x: str, node: Value) -> str:
    return f"{x} != 0" if node.type == "bool" else f"{x}.to({TYPES[node.type]})"


@dataclass(frozen=True)
class _Loop:
    """Takes the chunk's blocks from `done` to `stop`, in tiles of `runs` runs of `length` elements."""

    program: Program
    names: dict[Value, str]
    nvidia: bool
    runs: int
    length: int

    @property
    def is_vector(self) -> bool:
        return self.length < BLOCK

    @property
    def blocks(self) -> int:
        return self.runs * self.length // BLOCK

    @property
    def _runs_a_block(self) -> int:
        return BLOCK // self.length

    @property
    def _has_rows(self) -> bool:
        return self.program.has_rows or _gathers(self.program)

    def lines(self) -> list[str]:
        program, names = self.program, self.names
        before = [
            f"run = tl.arange(0, {self.runs})[:, None]",
            f"part = run % {self._runs_a_block} * {self.length}",  # where the run begins in its block
            f"lane = part + tl.arange(0, {self.length})[None, :]",
        ]
        for k, array in enumerate(program.arrays.values()):
            start = pointer(f"a{k}", stored_type(array.dtype))
            before += [
                f"p{k} = tl.multiple_of({start}, 16)" if self.is_vector and array.lanes > 1 else f"p{k} = {start}"
            ]

        if self._has_rows:  # the row of each run, counted from the chunk's first, and its block within that row
            before += [
                f"within = skipped + done + run // {self._runs_a_block}",
                "down = within // row_blocks",
                "within -= down * row_blocks",
            ]

        # All loads come first, so that they wait for memory together. ptxas will not move one past an exact division.
        # Where a tile has few bytes, those of the next one are on their way while this one is computed.
        if self.is_vector and (program.has_blocks or not program.stores) and not _gathers(program):
            carried = [*(f"raw_{names[node]}" for node in program.loads), "block", "first", "inside", "valid"]
            before += self._load("done", "next_")
            body = [f"{name} = next_{name}" for name in carried] + self._load(f"done + {self.blocks}", "next_")
        else:
            body = self._load("done", "")
        body += [f"{names[x]} = {self._value(x)}" for x in program.body if x.level is not Level.UNIFORM]
        # A block's scale is overwritten only when all have read it. A vector loop's block lies in one warp, whose
        # threads have met to find its largest element.
        if program.has_blocks and not self.is_vector:
            body += ["tl.debug_barrier()"]
        body += [self._store(name, names[value]) for name, value in program.stores.items()]

        after = []
        for k, total in enumerate(program.totals.values()):
            lanes, x, kind = f"lanes{k}_{self.length}", names[total.value], total.kind
            join = "{} + {}" if kind == "sum" else "tl.maximum({}, {})"
            if self.is_vector:  # one running total for each thread, which saves registers
                x = f"tl.{kind}({x}, axis=1, keep_dims=True)"
            before += [
                f"{lanes} = tl.zeros(({self.runs}, {1 if self.is_vector else BLOCK}), {TYPES[total.value.type]})"
            ]
            body += [f"{lanes} = {join.format(lanes, x)}"]
            after += [f"total{k} = " + join.format(f"total{k}", f"tl.{kind}(tl.{kind}({lanes}, axis=1), axis=0)")]
        return [*before, "while done < stop:", *indent([*body, f"done += {self.blocks}"]), *after]

    def _load(self, done: str, prefix: str) -> list[str]:
        """Finds the tile that begins with block `done`, and loads its arrays as they are stored."""
        block, first, inside, valid = (prefix + name for name in ("block", "first", "inside", "valid"))
        lines = [f"{block} = {done} + run // {self._runs_a_block}", f"{inside} = {block} < stop"]
        if _gathers(self.program):
            lines += records.find_row("(first_row + down)", inside)
            lines += [
                f"table_first = row * {'(columns // 16 * 16)' if self.is_vector else 'columns'} + within * {BLOCK}"
            ]
            lines += ["table_block = row * row_blocks + within"]
        lane, padding = ("part", "(padding // 16 * 16)") if self.is_vector else ("lane", "padding")
        if self._has_rows:
            lines += [f"{first} = {block} * {BLOCK} - down * {padding}"]
            lines += [f"{valid} = {inside} & ((within < row_blocks - 1) | ({lane} < {BLOCK} - {padding}))"]
        elif self.is_vector:
            lines += [f"{first} = {block} * {BLOCK}", f"{valid} = tl.full(({self.runs}, 1), 1, tl.int1)"]
            lines += [f"{valid} &= {done} < stop"] if prefix else []
        else:
            lines += [f"{first} = {block} * {BLOCK}", f"{valid} = {first} + lane < left"]
        for node, name in self.program.loads.items():
            address, mask = self._place(name, prefix, "part" if self._words(name) else "lane")
            if words := self._words(name):
                address = f"tl.multiple_of({pointer(f'({address})', 'tl.int32')}, [{4 * words}, {4 * words}])"
                address += f" + tl.arange(0, {words})[None, :]"
            lines += [f"{prefix}raw_{self.names[node]} = tl.load({address}, mask={mask}, other=0)"]
        if self._has_rows:  # on to the next tile, without a division
            lines += [
                f"within += {self.blocks} % row_blocks",
                f"down += {self.blocks} // row_blocks + (within >= row_blocks).to(tl.int32)",
                "within = tl.where(within >= row_blocks, within - row_blocks, within)",
            ]
        return lines

    def _words(self, name: str) -> int:
        """In a run of this array, if it is loaded as 32-bit words. They take fewer registers than its elements.

        It is the stores that make Triton keep a word's elements in their thread.
        """
        size = self.program.arrays[name].dtype.itemsize
        return self.length * size // 4 if self.is_vector and size < 4 and self.program.stores else 0

    def _place(self, name: str, prefix: str = "", lane: str = "lane") -> tuple[str, str]:
        """The addresses of a tile in this array, and which of them exist."""
        array, start = self.program.arrays[name], f"p{list(self.program.arrays).index(name)}"
        mask = prefix + ("valid" if array.per == "element" else "inside")
        prefix = "table_" if _is_gathered(self.program, name) else prefix
        if array.per == "element":
            return f"{start} + ({prefix}first + {lane})", mask
        if array.nibbles:
            return f"{start} + ({prefix}block * {_HALF} + {lane} % {_HALF})", mask
        return f"{start} + {f'{prefix}block' if array.per == 'block' else 'down'}", mask

    def _value(self, node: Value) -> str:
        names = self.names
        if node in self.program.loads:
            return self._unpacked(node)
        if node.op == "and" and node.args[0] in self.program.loads and node.args[1].detail == -(2**31):
            return f"({self._unpacked(node.args[0], keeps_high=True)}) & {names[node.args[1]]}"  # no sign is extended
        if node.op == "valid":
            return f"tl.broadcast_to(valid, ({self.runs}, {self.length}))"
        if node.op in ("index", "ramp"):  # each element adds a constant to its run's number
            stride = f"tl.full((1, 1), {node.detail or 1}, tl.int32)"
            first = "table_first.to(tl.int32)" if _gathers(self.program) else "origin.to(tl.int32) + first"
            start = " + ".join([f"({first} + part) * {stride}", *(names[x] for x in node.args)])
            return f"{start} + tl.arange(0, {self.length})[None, :] * {stride}"
        if node.op == "block_max" and self.is_vector:  # a run is valid or not as a whole, so it is masked once
            _, unmasked, _ = node.args[0].args
            x = f"tl.where(valid, tl.max({names[unmasked]}, axis=1, keep_dims=True), 0)"
            return self._shared("max", x, (self.blocks, self._runs_a_block), 1)
        return source.expression(node, (names[arg] for arg in node.args), self.nvidia)

    def _unpacked(self, node: Value, keeps_high: bool = False) -> str:
        """With `keeps_high`, only the sign bit is right."""
        x, name = f"raw_{self.names[node]}", self.program.loads[node]
        array = self.program.arrays[name]
        bits = 8 * array.dtype.itemsize
        if not self._words(name):
            x = _as_type(x, node)
            return f"({x} << (28 - lane // {_HALF} * 4)) >> 28" if array.nibbles else x
        if array.nibbles:
            x = f"({x} << (4 - part // {_HALF} * 4))"
        x = f"{x}[:, :, None] << ({32 - bits} - {bits} * tl.arange(0, {32 // bits}))[None, None, :]"
        x = f"tl.reshape({x}, ({self.runs}, {self.length}))"
        return x if keeps_high else f"{x} >> {28 if array.nibbles else 32 - bits}"

    def _shared(self, kind: str, x: str, shape: tuple[int, ...], length: int) -> str:
        """Joins `x` along the second axis of `shape`, and gives the result to all that took part."""
        joined = f"tl.{kind}(tl.reshape({x}, {shape}), axis=1, keep_dims=True)"
        return f"tl.reshape(tl.broadcast_to({joined}, {shape}), ({self.runs}, {length}))"

    def _store(self, name: str, x: str) -> str:
        array, (address, mask) = self.program.arrays[name], self._place(name)
        lane = "part" if self.is_vector else "lane"
        if array.nibbles:
            x = self._shared("sum", f"({x} & 15) << ({lane} // {_HALF} * 4)", (self.blocks, 2, _HALF), self.length)
            mask += f" & ({lane} < {_HALF})"
        elif array.per == "block":
            mask += " & (part == 0)"
        return f"tl.store({address}, {x}.to({stored_type(array.dtype)}), mask={mask})"


def fold(program: Program) -> str:
    """A kernel that combines each operand's partial totals in a fixed order, which atomics would not."""
    loop, closing = [f"chunk = first_chunk + tl.arange(0, {_FOLD_WIDTH})"], []
    for k, (name, total) in enumerate(program.totals.items()):
        x = f"tl.load(partials + chunk * {len(program.totals)} + {k}, mask=chunk < end_chunk, other=0)"
        loop += [f"t{k} = t{k} + {x}" if total.kind == "sum" else f"t{k} = tl.maximum(t{k}, {x})"]
        closing += [f"tl.store({records.in_column(program, name)}, tl.{total.kind}(t{k}, axis=0))"]
    opening = ["operand = tl.program_id(0).to(tl.int64)", *records.read_record(program)]
    opening += [f"t{k} = tl.zeros(({_FOLD_WIDTH},), tl.float64)" for k in range(len(program.totals))]
    repeat = ["while first_chunk < end_chunk:", *indent([*loop, f"first_chunk += {_FOLD_WIDTH}"])]
    return source.function(FOLD_SIGNATURE, opening + repeat + closing)
