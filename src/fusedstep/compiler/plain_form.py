"""The plain form of a pass, which torch's `foreach` operations can run on the tensors where they lie.

A pass is plain if it is arithmetic on fp32 arrays alone. In its plain form, a sum takes over the product that it adds:

    add_scaled(a, b, s)     a + sign · s · b
    addcmul(a, b, c, s)     a + sign · s · b · c
    addcdiv(a, b, c, s)     a + sign · s · b / c

where s is one of the tensor's scalars, and the sign is the node's detail.
"""

from __future__ import annotations

from collections import Counter
from functools import cache

import torch

from fusedstep.compiler.programs import GRADIENT, Array, Program
from fusedstep.compiler.values import Level, Value, node, ordered

_OPERATIONS = ("add", "sub", "mul", "div", "sqrt", "neg", "abs")


@cache
def stores(program: Program, rounds_alike: bool) -> dict[str, Value] | None:
    """What each array gets, before a moment is kept off the subnormal numbers. None unless the program is plain.

    With `rounds_alike`, only operations that round exactly as the program's own do are merged.
    """
    if program.totals or GRADIENT not in program.arrays or set(program.arrays.values()) != {Array(torch.float32)}:
        return None
    roots = program.stores | {name: moment.value for name, moment in program.moments.items()}

    def is_input(x: Value) -> bool:
        return x in program.scalars or x in program.loads or x.op == "constant"

    nodes = ordered(roots.values(), is_input)
    work = [x for x in nodes if not is_input(x)]
    if any(x.type != "f32" for x in nodes) or any(x.level is not Level.ELEMENT for x in (*roots.values(), *work)):
        return None
    uses = Counter([*roots.values(), *(arg for x in work for arg in x.args)])
    rewritten = {x: x for x in nodes}
    used_once: set[Value] = set()
    for x in work:
        args = tuple(rewritten[arg] for arg in x.args)
        if x.op in ("add", "mul") and args[0].level is Level.UNIFORM:
            args = args[::-1]
        if x.op not in _OPERATIONS or args[0].level is Level.UNIFORM:
            return None
        merged = _merged(x.op, args[0], args[1], used_once, rounds_alike) if x.op in ("add", "sub") else None
        rewritten[x] = _element(x.op, args) if merged is None else merged
        if uses[x] == 1:
            used_once.add(rewritten[x])
    return {name: rewritten[x] for name, x in roots.items()}


def _merged(op: str, first: Value, term: Value, used_once: set[Value], rounds_alike: bool) -> Value | None:
    """The sum, with the operations of its second term as part of it."""

    def is_scaled(x: Value) -> bool:
        return x in used_once and x.op == "mul" and x.args[1].level is Level.UNIFORM

    sign = 1 if op == "add" else -1
    if is_scaled(term):
        return _element("add_scaled", (first, *term.args), sign)
    outer_operations = ("div",) if rounds_alike else ("div", "mul")
    if term in used_once and term.op in outer_operations and term.args[1].level is Level.ELEMENT:
        product, other = term.args
        if is_scaled(product):
            return _element(f"addc{term.op}", (first, product.args[0], other, product.args[1]), sign)
    return None


def _element(op: str, args: tuple[Value, ...], detail: object = "") -> Value:
    return node(op, args, "f32", Level.ELEMENT, detail)
