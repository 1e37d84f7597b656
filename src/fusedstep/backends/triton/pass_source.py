"""Prints a pass as a Triton kernel.

Each instance of the kernel takes one chunk of one operand, a tile of blocks at a time, in two loops. The first runs
as far as the kernel itself has seen every address and length to be a multiple of 16, and says so to the compiler,
which then emits 128-bit loads and stores. The second takes whatever is left, an element at a time.
"""

from __future__ import annotations

from fusedstep.backends.triton import source
from fusedstep.backends.triton.source import THREADS, TYPES, indent, pointer, stored_type
from fusedstep.compiler.programs import GRADIENT, Program
from fusedstep.compiler.values import BLOCK, Level, Value

TABLE = ("param_index", "first_chunk", "end_chunk", "rows", "columns")
"""The int64 record of an operand. It goes on with the addresses of the held arrays."""

CHUNK_BLOCKS = 256
SIGNATURE = {"owners": "*i32", "table": "*i64", "fields": "*i64", "partials": "*fp64"}
FOLD_SIGNATURE = {"table": "*i64", "fields": "*i64", "partials": "*fp64"}

_SMALL_TILE = 4  # blocks: two elements a thread, as each needs registers for addresses of its own
_FOLD_WIDTH = 1024


def kernel(program: Program) -> str:
    """The text of `def kernel(...)`, whose arguments are `SIGNATURE`."""
    names = {node: f"v{k}" for k, node in enumerate(program.body)}
    arrays = list(program.arrays)
    elementwise = [k for k, name in enumerate(arrays) if program.arrays[name].per == "element"]
    # In the first loop a thread takes 16 bytes of the narrowest array; twice that if there is nothing to store.
    # 8-bit arrays get 8 bytes, as 16 elements a thread would spill registers.
    narrowest = max(min(program.arrays[arrays[k]].dtype.itemsize for k in elementwise), 2)
    tile = THREADS * (16 if program.stores else 32) // narrowest // BLOCK

    opening = [
        "chunk = tl.program_id(0).to(tl.int64)",
        "operand = tl.load(owners + chunk).to(tl.int64)",
        *_record(program),
        *(f"a{k} = {_address(program, name)}" for k, name in enumerate(arrays)),
        f"aligned = (({' | '.join(f'a{k}' for k in elementwise)}) & 15) == 0",
        f"blocks_a_row = (columns + {BLOCK - 1}) // {BLOCK}",
        f"start = (chunk - first_chunk) * {CHUNK_BLOCKS}",
        "first_row = start // blocks_a_row",
        f"goes = tl.load({_in_column(program, program.gate)}) != 0",
        f"end = tl.where(goes, tl.minimum(start + {CHUNK_BLOCKS}, rows * blocks_a_row), start)",
        *(f"{names[node]} = {_uniform(node, program, names)}" for node in program.body if node.level is Level.UNIFORM),
        *(f"total{k} = tl.zeros((), {TYPES[total.value.type]})" for k, total in enumerate(program.totals.values())),
        # One long row with a ragged end is aligned up to its last whole tile.
        f"whole = tl.where(rows == 1, tl.minimum(end, columns // {tile * BLOCK} * {tile}), start)",
        "stop = tl.where(aligned, tl.where((columns & 15) == 0, end, whole), start)",
    ]
    loops = [
        *_loop(program, names, tile, aligned=True),
        "stop = end",
        *_loop(program, names, _SMALL_TILE, aligned=False),
    ]
    count = len(program.totals)
    closing = [f"tl.store(partials + chunk * {count} + {k}, total{k}.to(tl.float64))" for k in range(count)]
    return source.function(SIGNATURE, opening + loops + closing)


def _record(program: Program) -> list[str]:
    entry = f"entry = table + operand * {len(TABLE) + len(program.held_arrays)}"
    return [entry, *(f"{field} = tl.load(entry + {k})" for k, field in enumerate(TABLE))]


def _in_column(program: Program, name: str, type: str = "tl.float64") -> str:
    return f"{pointer(f'tl.load(fields + {program.fields.index(name)})', type)} + param_index"


def _address(program: Program, name: str) -> str:
    if name == GRADIENT:
        return f"tl.load({_in_column(program, GRADIENT, 'tl.int64')})"
    return f"tl.load(entry + {len(TABLE) + program.held_arrays.index(name)})"


def _loop(program: Program, names: dict[Value, str], tile: int, aligned: bool) -> list[str]:
    """Takes the blocks from `start` to `stop`, with a running total in each lane."""
    before, body, after = [], _tile(program, names, tile, aligned), []
    for k, total in enumerate(program.totals.values()):
        lanes, x = f"lanes{k}_{int(aligned)}", names[total.value]
        folded = f"tl.{total.kind}(tl.{total.kind}({lanes}, axis=1), axis=0)"
        before += [f"{lanes} = tl.zeros(({tile}, {BLOCK}), {TYPES[total.value.type]})"]
        body += [f"{lanes} = {lanes} + {x}" if total.kind == "sum" else f"{lanes} = tl.maximum({lanes}, {x})"]
        after += [
            f"total{k} = total{k} + {folded}" if total.kind == "sum" else f"total{k} = tl.maximum(total{k}, {folded})"
        ]
    return [*before, "while start < stop:", *indent([*body, f"start += {tile}"]), *after]


def _uniform(node: Value, program: Program, names: dict[Value, str]) -> str:
    if node in program.scalars:
        x = f"(tl.load({_in_column(program, program.scalars[node])}) + tl.zeros((1, 1), tl.float64))"
        return _as_type(x, node)
    if node.op == "constant":
        return source.constant(node, "(1, 1)")
    return source.expression(node, (names[arg] for arg in node.args))


def _as_type(x: str, node: Value) -> str:
    return f"{x} != 0" if node.type == "bool" else f"{x}.to({TYPES[node.type]})"


def _tile(program: Program, names: dict[Value, str], tile: int, aligned: bool) -> list[str]:
    # Offsets are 64-bit for a block, and 32-bit within one.
    lines = [f"block = start + tl.arange(0, {tile})[:, None]", f"lane = tl.arange(0, {BLOCK})[None, :]"]
    lines += [f"width = {'columns // 16 * 16' if aligned else 'columns'}", "inside = block < stop"]
    if program.has_rows:
        # A 64-bit division costs a subroutine and its registers, so it is done once a chunk.
        lines += ["near = (block - first_row * blocks_a_row).to(tl.int32)", "down = near // blocks_a_row.to(tl.int32)"]
        lines += [f"column = (near - down * blocks_a_row) * {BLOCK}", "first = (first_row + down) * width + column"]
    else:  # such operands are a single row
        lines += [f"column = block * {BLOCK}", "first = column"]
    lines += [f"left = tl.where(inside, tl.minimum(width - column, {BLOCK}), 0).to(tl.int32)"]
    lines += ["valid = lane < left // 16 * 16" if aligned else "valid = lane < left"]

    addresses = {}
    for k, (name, array) in enumerate(program.arrays.items()):
        start = pointer(f"a{k}", stored_type(array.dtype))
        lines += [f"p{k} = tl.multiple_of({start}, 16)" if aligned and array.per == "element" else f"p{k} = {start}"]
        offset, mask = _NIBBLES if array.nibbles else _OFFSETS[array.per]
        addresses[name] = f"p{k} + {offset}", mask

    # All loads come first, so that they wait for memory together. ptxas will not move one past an exact division.
    for node in sorted(program.body, key=lambda node: node not in program.loads):
        if node in program.loads:
            address, mask = addresses[program.loads[node]]
            lines += [f"{names[node]} = {_as_type(f'tl.load({address}, mask={mask}, other=0)', node)}"]
            if program.arrays[program.loads[node]].nibbles:
                lines += [f"{names[node]} = ({names[node]} << (28 - lane // {_HALF} * 4)) >> 28"]
        elif node.level is not Level.UNIFORM:
            lines += [f"{names[node]} = {source.expression(node, (names[arg] for arg in node.args))}"]
    if program.has_blocks:
        lines += ["tl.debug_barrier()"]  # every thread has read a block's scale before one overwrites it
    for name, value in program.stores.items():
        address, mask = addresses[name]
        if program.arrays[name].nibbles:
            halves = f"tl.reshape(({names[value]} & 15) << (lane // {_HALF} * 4), ({tile}, 2, {_HALF}))"
            address = address.replace(f"lane % {_HALF}", f"tl.arange(0, {_HALF})[None, :]")
            lines += [f"tl.store({address}, tl.sum({halves}, axis=1).to(tl.int8), mask={mask})"]
            continue
        lines += [f"tl.store({address}, {names[value]}.to({stored_type(program.arrays[name].dtype)}), mask={mask})"]
    return lines


_HALF = BLOCK // 2
_NIBBLES = f"block * {_HALF} + lane % {_HALF}", "inside"
_OFFSETS = {"element": ("first + lane", "valid"), "block": ("block", "inside"), "row": ("first_row + down", "inside")}


def fold(program: Program) -> str:
    """A kernel that combines each operand's partial totals in a fixed order, which atomics would not."""
    loop, closing = [f"chunk = first_chunk + tl.arange(0, {_FOLD_WIDTH})"], []
    for k, (name, total) in enumerate(program.totals.items()):
        x = f"tl.load(partials + chunk * {len(program.totals)} + {k}, mask=chunk < end_chunk, other=0)"
        loop += [f"t{k} = t{k} + {x}" if total.kind == "sum" else f"t{k} = tl.maximum(t{k}, {x})"]
        closing += [f"tl.store({_in_column(program, name)}, tl.{total.kind}(t{k}, axis=0))"]
    opening = ["operand = tl.program_id(0).to(tl.int64)", *_record(program)]
    opening += [f"t{k} = tl.zeros(({_FOLD_WIDTH},), tl.float64)" for k in range(len(program.totals))]
    repeat = ["while first_chunk < end_chunk:", *indent([*loop, f"first_chunk += {_FOLD_WIDTH}"])]
    return source.function(FOLD_SIGNATURE, opening + repeat + closing)
