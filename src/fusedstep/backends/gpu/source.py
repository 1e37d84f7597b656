"""Prints a program as a Triton kernel.

Each instance of the kernel takes one chunk of one operand, a tile of blocks at a time. The tile's code is there twice.
The first copy runs where the kernel itself has seen that every address and length is a multiple of 16, and says so to
the compiler, which then emits 128-bit loads and stores. The second takes whatever is left.
"""

from __future__ import annotations

import torch

from fusedstep.backends.base import array_order
from fusedstep.tracing.program import Program
from fusedstep.tracing.value import BLOCK, Value

TABLE = ("first_chunk", "rows", "columns")
"""The int64 record of an operand. It goes on with the addresses of all arrays but the gradient, in `array_order`."""

CHUNK_BLOCKS = 256
WARPS = 4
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
    "index": "offset.to(tl.int32)",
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
    # Each thread of a tile gets 16 bytes of the narrowest array, and at least 8 elements.
    narrowest = min(program.arrays[arrays[k]].dtype.itemsize for k in elementwise)
    tile = 32 * WARPS * max(16 // narrowest, 8) // BLOCK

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
        f"end = tl.where(a0 != 0, tl.minimum(start + {CHUNK_BLOCKS}, rows * blocks_a_row), start)",
        *(f"{names[node]} = {_uniform(node, program)}" for node in program.body if node.op in ("scalar", "constant")),
        *(f"t{k} = tl.zeros(({tile}, {BLOCK}), {_TYPES[t.value.type]})" for k, t in enumerate(program.totals)),
    ]
    before_the_end = f"((rows == 1) & ((start + {tile}) * {BLOCK} <= columns))"
    loop = [
        "while start < end:",
        f"    if aligned & (((columns & 15) == 0) | {before_the_end}):",
        *_indent(_indent(_tile(program, names, tile, aligned=True))),
        "    else:",
        *_indent(_indent(_tile(program, names, tile, aligned=False))),
        f"    start += {tile}",
    ]
    closing = [
        f"tl.store(partials + chunk * {len(program.totals)} + {k}, "
        f"tl.{total.kind}(tl.{total.kind}(t{k}, axis=1), axis=0).to(tl.float64))"
        for k, total in enumerate(program.totals)
    ]
    return "\n".join([f"def kernel({', '.join(SIGNATURE)}):", *_indent(opening + loop + closing), ""])


def _uniform(node: Value, program: Program) -> str:
    if node.op == "constant":
        return f"tl.full((1, 1), {node.detail!r}, {_TYPES[node.type]})"
    x = f"(tl.load(scalars + operand * {len(program.scalars)} + {node.detail}) + tl.zeros((1, 1), tl.float64))"
    return f"{x} != 0" if node.type == "bool" else f"{x}.to({_TYPES[node.type]})"


def _tile(program: Program, names: dict[Value, str], tile: int, aligned: bool) -> list[str]:
    lines = [f"block = start + tl.arange(0, {tile})[:, None]", f"lane = tl.arange(0, {BLOCK})[None, :]"]
    lines += [f"width = {'columns // 16 * 16' if aligned else 'columns'}", "inside = block < end"]
    if program.has_blocks:
        lines += [f"column = block % blocks_a_row * {BLOCK} + lane", "offset = block // blocks_a_row * width + column"]
    else:  # such operands are a single row
        lines += [f"column = block * {BLOCK} + lane", "offset = column"]
    lines += ["valid = inside & (column < width)"]

    places = {}
    for k, name in enumerate(array_order(program)):
        array = program.arrays[name]
        pointer = f"a{k}.to(tl.pointer_type({_stored_type(array.dtype)}))"
        lines += [f"p{k} = tl.multiple_of({pointer}, 16)" if aligned and not array.per_block else f"p{k} = {pointer}"]
        places[name] = (f"p{k} + block", "inside") if array.per_block else (f"p{k} + offset", "valid")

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
    for k, total in enumerate(program.totals):
        x = names[total.value]
        lines += [f"t{k} = t{k} + {x}" if total.kind == "sum" else f"t{k} = tl.where({x} > t{k}, {x}, t{k})"]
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
