"""Counts the instructions of inner loops, compiled for AVX2 whatever this machine has. A newer CPU hides their cost."""

from __future__ import annotations

import re

import llvmlite.binding as llvm
import torch

from fusedstep.backends.numba import jit, pass_ir
from fusedstep.backends.numba.span import Span
from fusedstep.compiler.passes import Recipe, measure, update
from fusedstep.compiler.programs import Program
from fusedstep.options import GroupOptions
from fusedstep.rules.adam import AdamRule
from fusedstep.state.layout import Layout

_AVX2 = jit.Target("x86_64-unknown-linux-gnu", "haswell", "")


def inner_loop(program: Program) -> list[str]:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = jit.machine_for(_AVX2)
    module = jit.parse(pass_ir.module(program, _AVX2.triple), machine, llvm.create_context())
    lines = (
        machine.emit_assembly(module)
        .partition("\nquick:" if program.quick else "\nspan:")[2]
        .partition(".Lfunc_end")[0]
        .splitlines()
    )
    end = max(k for k, line in enumerate(lines) if re.match(r"\s+j\w+\s", line))
    start = lines.index(f"{lines[end].split()[-1]}:")
    return [line.strip() for line in lines[start : end + 1] if re.match(r"\s+[a-z]", line)]


def for_eight(program: Program) -> float:
    return len(inner_loop(program)) * 8 / Span(program).width


def of_adamw(master_weights: str, state_format: str) -> list[Program]:
    """Both passes of a step on a bf16 matrix."""
    weight = torch.nn.Parameter(torch.ones(64, 64, dtype=torch.bfloat16))
    rule = AdamRule(0.0, 0.0, 0.0, None, 0.0, amsgrad=False, eps_hat=False)
    layout = Layout.of(weight, GroupOptions(rule, False, master_weights, state_format), False, False, {})
    rounds = measure(weight.dtype, "f64", 2) + update(Recipe(rule, layout.weights, layout.moments, weight.dtype))
    return [each.program for each in rounds if each.program]
