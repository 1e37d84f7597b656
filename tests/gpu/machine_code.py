"""Counts what ptxas makes of a pass: its registers, and the work in one turn of its vector loop."""

import heapq
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import triton

_INSTRUCTION_BYTES = 16
_WIDTHS = {"128": 16, "64": 8, "U16": 2, "S16": 2, "U8": 1, "S8": 1}


@dataclass(frozen=True, order=True)
class Instruction:
    is_conditional: bool
    name: str
    modifiers: list[str]
    operands: str

    @property
    def target(self):
        """Of a branch, as an instruction's number."""
        return int(re.findall(r"0x([0-9a-f]+)", self.operands)[-1], 16) // _INSTRUCTION_BYTES

    @property
    def width(self):
        """The bytes that a load or a store moves for each thread."""
        return next((_WIDTHS[each] for each in self.modifiers if each in _WIDTHS), 4)


def _dump(cubin, option):
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([tool, option, file.name], text=True, env={"PATH": str(tool.parent)})


def usage(cubin):
    """Registers, and bytes of stack, into which ptxas spills registers."""
    return tuple(map(int, re.search(r"REG:(\d+) STACK:(\d+)", _dump(cubin, "-res-usage")).groups()))


def instructions(cubin):
    found = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(@\S+ )?\s*(\w+)(\S*?)(\s.*?)?;", _dump(cubin, "-sass"))
    return [
        Instruction(bool(guard or (name == "BRA" and re.search(r"\bU?P\d|\bUR\d", rest))), name, more.split("."), rest)
        for guard, name, more, rest in found
    ]


def vector_loop(code):
    """One turn of the first loop that has wide loads, if no division or root takes its slow path."""
    loops = [(each.target, k) for k, each in enumerate(code) if each.name == "BRA" and each.target < k]
    first, last = min(loop for loop in loops if any(x.name == "LDG" and x.width == 16 for x in code[slice(*loop)]))
    # The shortest way from its head to its end that calls no subroutine, and leaves out no load and no store.
    waiting, seen = [(0, first, ())], set()
    while True:
        cost, k, way = heapq.heappop(waiting)
        if k in seen:
            continue
        seen.add(k)
        each, way = code[k], (*way, code[k])
        if k == last:
            return way
        targets = {k + 1} if each.name != "BRA" or each.is_conditional else set()
        for target in targets | ({each.target} if each.name == "BRA" else set()):
            if k < target <= last:
                unusual = (each.name == "CALL") + sum(x.name in ("LDG", "STG") for x in code[k + 1 : target])
                heapq.heappush(waiting, (cost + 1 + len(code) * unusual, target, way))


def first_use_of_a_load(loop):
    """The number of the first instruction that touches what the same turn has loaded, and so waits for memory."""
    loaded = set()
    for k, each in enumerate(loop):
        registers = [*map(int, re.findall(r"\bR(\d+)", each.operands))]
        if loaded.intersection(registers):
            return k
        if each.name == "LDG":
            loaded.update(range(registers[0], registers[0] + -(-each.width // 4)))
    return len(loop)
