"""Prints a program as a Triton kernel.

Each instance of the kernel takes one chunk of one operand, a tile of blocks at a time, in two loops. The first runs
as far as the kernel itself has seen every address and length to be a multiple of 16, and says so to the compiler,
which then emits 128-bit loads and stores. The second takes whatever is left, an element at a time.
"""

from __future__ import annotations

import torch

from fusedstep.backends.base import array_order
from fusedstep.tracing.program import Program
from fusedstep.tracing.value import BLOCK, Value

TABLE = ("first_chunk", "rows", "columns")
"""The int64 record of an operand. It goes on with the addresses of all arrays but the gradient, in `array_order`."""

CHUNK_BLOCKS = 256
THREADS = 128
_SMALL_TILE = 4  # blocks: two elements a thread, as each needs registers for addresses of its own
SIGNATURE = {"owners": "*i32", "table": "*i64", "gradients": "*i64", "scalars": "*fp64", "partials": "*fp64"}

_TYPES = {"f64": "tl.float64", "f32": "tl.float32", "i32": "tl.int32", "bool": "tl.int1"}
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_SIGNS |= {"shl": "<<", "shr": ">>", "lt": "<", "eq": "=="}
_FORMS = {
    "where": "tl.where({0}, {1}, {2})",
    "neg": "-{0}",
    "abs": "tl.abs({0})",
    "sqrt": "tl.sqrt({0})",
    "exp": "tl.exp({0})",
    "log": "tl.log({0})",
    "cast": "{0}.to({type})",
    "bitcast": "{0}.to({type}, bitcast=True)",
    "from_half": "{0}.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)",
    "to_half": "{0}.to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32)",
    "block_max": "tl.max({0}, axis=1, keep_dims=True)",
    "index": "first.to(tl.int32) + lane",
    "valid": "valid",
    **{op: f"{{0}} {sign} {{1}}" for op, sign in _SIGNS.items()},
}
_EXACT_F32 = {"sqrt": "tl.sqrt_rn({0})", "div": "tl.div_rn({0}, {1})"}  # the plain ones are approximate


def _stored_type(dtype: torch.dtype) -> str:
    return {torch.float64: "tl.float64", torch.float32: "tl.float32"}.get(dtype, f"tl.int{8 * dtype.itemsize}")


def _indent(lines: list[str]) -> list[str]:
    return ["    " + line for line in lines]


def kernel(program: Program) -> str:
    """The text of `def kernel(...)`, whose arguments are `SIGNATURE`."""
    names = {node: f"v{k}" for k, node in enumerate(program.body)}
    arrays = array_order(program)
    elementwise = [k for k, name in enumerate(arrays) if not program.arrays[name].per_block]
    # In the first loop a thread takes 16 bytes of the narrowest array; twice that if there is nothing to store.
    # 8-bit arrays get 8 bytes, as 16 elements a thread would spill registers.
    narrowest = max(min(program.arrays[arrays[k]].dtype.itemsize for k in elementwise), 2)
    tile = THREADS * (16 if program.stores else 32) // narrowest // BLOCK

    opening = [
        "chunk = tl.program_id(0).to(tl.int64)",
        "operand = tl.load(owners + chunk).to(tl.int64)",
        f"entry = table + operand * {len(TABLE) + len(arrays) - 1}",
        *(f"{field} = tl.load(entry + {k})" for k, field in enumerate(TABLE)),
        "a0 = tl.load(gradients + operand)",
        *(f"a{k} = tl.load(entry + {len(TABLE) + k - 1})" for k in range(1, len(arrays))),
        f"aligned = (({' | '.join(f'a{k}' for k in elementwise)}) & 15) == 0",
        f"blocks_a_row = (columns + {BLOCK - 1}) // {BLOCK}",
        f"start = (chunk - first_chunk) * {CHUNK_BLOCKS}",
        "first_row = start // blocks_a_row",
        f"end = tl.where(a0 != 0, tl.minimum(start + {CHUNK_BLOCKS}, rows * blocks_a_row), start)",
        *(f"{names[node]} = {_uniform(node, program)}" for node in program.body if node.op in ("scalar", "constant")),
        *(f"total{k} = tl.zeros((), {_TYPES[total.value.type]})" for k, total in enumerate(program.totals)),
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
    return "\n".join([f"def kernel({', '.join(SIGNATURE)}):", *_indent(opening + loops + closing), ""])


def _loop(program: Program, names: dict[Value, str], tile: int, aligned: bool) -> list[str]:
    """Takes the blocks from `start` to `stop`, with a running total in each lane."""
    before, body, after = [], _tile(program, names, tile, aligned), []
    for k, total in enumerate(program.totals):
        lanes, x = f"lanes{k}_{int(aligned)}", names[total.value]
        folded = f"tl.{total.kind}(tl.{total.kind}({lanes}, axis=1), axis=0)"
        before += [f"{lanes} = tl.zeros(({tile}, {BLOCK}), {_TYPES[total.value.type]})"]
        body += [f"{lanes} = {lanes} + {x}" if total.kind == "sum" else f"{lanes} = tl.maximum({lanes}, {x})"]
        after += [
            f"total{k} = total{k} + {folded}" if total.kind == "sum" else f"total{k} = tl.maximum(total{k}, {folded})"
        ]
    return [*before, "while start < stop:", *_indent([*body, f"start += {tile}"]), *after]


def _uniform(node: Value, program: Program) -> str:
    if node.op == "constant":
        return f"tl.full((1, 1), {node.detail!r}, {_TYPES[node.type]})"
    x = f"(tl.load(scalars + operand * {len(program.scalars)} + {node.detail}) + tl.zeros((1, 1), tl.float64))"
    return f"{x} != 0" if node.type == "bool" else f"{x}.to({_TYPES[node.type]})"


def _tile(program: Program, names: dict[Value, str], tile: int, aligned: bool) -> list[str]:
    # Offsets are 64-bit for a block, and 32-bit within one.
    lines = [f"block = start + tl.arange(0, {tile})[:, None]", f"lane = tl.arange(0, {BLOCK})[None, :]"]
    lines += [f"width = {'columns // 16 * 16' if aligned else 'columns'}", "inside = block < stop"]
    if program.has_blocks:
        # A 64-bit division costs a subroutine and its registers, so it is done once a chunk.
        lines += ["near = (block - first_row * blocks_a_row).to(tl.int32)", "down = near // blocks_a_row.to(tl.int32)"]
        lines += [f"column = (near - down * blocks_a_row) * {BLOCK}", "first = (first_row + down) * width + column"]
    else:  # such operands are a single row
        lines += [f"column = block * {BLOCK}", "first = column"]
    lines += [f"left = tl.where(inside, tl.minimum(width - column, {BLOCK}), 0).to(tl.int32)"]
    lines += ["valid = lane < left // 16 * 16" if aligned else "valid = lane < left"]

    places = {}
    for k, name in enumerate(array_order(program)):
        array = program.arrays[name]
        pointer = f"a{k}.to(tl.pointer_type({_stored_type(array.dtype)}))"
        lines += [f"p{k} = tl.multiple_of({pointer}, 16)" if aligned and not array.per_block else f"p{k} = {pointer}"]
        places[name] = (f"p{k} + block", "inside") if array.per_block else (f"p{k} + first + lane", "valid")

    for node in program.body:
        if node.op == "load":
            place, mask = places[str(node.detail)]
            lines += [f"{names[node]} = tl.load({place}, mask={mask}, other=0).to({_TYPES[node.type]})"]
        elif node.op not in ("scalar", "constant"):
            form = _EXACT_F32.get(node.op, _FORMS[node.op]) if node.type == "f32" else _FORMS[node.op]
            lines += [f"{names[node]} = " + form.format(*(names[arg] for arg in node.args), type=_TYPES[node.type])]
    if program.has_blocks:
        lines += ["tl.debug_barrier()"]  # every thread has read a block's scale before one overwrites it
    for name, value in program.stores.items():
        place, mask = places[name]
        lines += [f"tl.store({place}, {names[value]}.to({_stored_type(program.arrays[name].dtype)}), mask={mask})"]
    return lines


FOLD_SIGNATURE = {"bounds": "*i64", "partials": "*fp64", "totals": "*fp64"}
_FOLD_WIDTH = 1024


def fold(kinds: tuple[str, ...]) -> str:
    """A kernel that combines each operand's partial totals in a fixed order, which atomics would not."""
    loop = [f"chunk = start + tl.arange(0, {_FOLD_WIDTH})"]
    for k, kind in enumerate(kinds):
        x = f"tl.load(partials + chunk * {len(kinds)} + {k}, mask=chunk < end, other=0)"
        loop += [f"t{k} = t{k} + {x}" if kind == "sum" else f"t{k} = tl.maximum(t{k}, {x})"]
    lines = [
        "operand = tl.program_id(0).to(tl.int64)",
        "start = tl.load(bounds + operand)",
        "end = tl.load(bounds + operand + 1)",
        *(f"t{k} = tl.zeros(({_FOLD_WIDTH},), tl.float64)" for k in range(len(kinds))),
        "while start < end:",
        *_indent([*loop, f"start += {_FOLD_WIDTH}"]),
        *(f"tl.store(totals + operand * {len(kinds)} + {k}, tl.{kind}(t{k}, axis=0))" for k, kind in enumerate(kinds)),
    ]
    return "\n".join([f"def kernel({', '.join(FOLD_SIGNATURE)}):", *_indent(lines), ""])
