"""Compiles kernels for a GPU that need not be present. `python build_kernels.py sm_90` prints what came out."""

import json
import re
import sys

import machine_code
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import fusedstep as fs
from fusedstep.backends.base import SparsePass
from fusedstep.backends.triton import build, pass_source, records, scalar_source
from fusedstep.compiler.passes import Recipe, accumulate, measure, update
from fusedstep.engine.decide import Policy, decide
from fusedstep.options import Group, Settings
from fusedstep.state.layout import Layout
from fusedstep.util.devices import sum_type

TARGETS = {
    **{f"sm_{number}": GPUTarget("cuda", number, 32) for number in (75, 80, 86, 90)},
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
F32, F64, BF16, FP16 = torch.float32, torch.float64, torch.bfloat16, torch.float16
GPU = torch.device("cuda")

# Rules and formats meet only through fp32 values, so each has to appear once, not in every pairing.
UPDATES = [
    ("AdamW", {}, F32, "exact", "fp32"),
    ("AdamW", {}, BF16, "exact", "fp32"),
    ("AdamW", {}, BF16, "compact", "int8"),
    ("AdamW", {}, BF16, "stochastic", "int4"),
    ("Adam", {"amsgrad": True, "weight_decay": 0.1}, F64, "exact", "fp32"),
    ("SGD", {"momentum": 0.9, "nesterov": True}, FP16, "exact", "fp32"),
    ("Adadelta", {}, BF16, "exact", "bf16"),
    ("Adagrad", {}, FP16, "compact", "bf16"),
    ("Adamax", {}, BF16, "stochastic", "int8"),
    ("RMSprop", {"centered": True, "momentum": 0.5}, F32, "exact", "fp32"),
    ("Lion", {}, FP16, "stochastic", "fp32"),
    ("NovoGrad", {}, F32, "exact", "fp32"),
    ("BertAdam", {"t_total": 10}, F32, "exact", "fp32"),
]


def update_of(name, options, dtype, master, state, is_sparse=False, **extras):
    param = torch.zeros(64, 64, dtype=dtype)
    optimizer = getattr(fs, name)([param], lr=0.1, master_weights=master, state_format=state, **options)
    group = optimizer._options(Group(optimizer.param_groups[0], Settings()))
    layout = Layout.of(param, group, False, is_sparse, {})
    extras |= {"sums": sum_type(GPU, dtype), "sparse": is_sparse, "counts_rows": layout.counts_rows}
    [only] = update(Recipe(group.static.rule, layout.weights, layout.moments, dtype, **extras))
    return only


def kernels(nvidia):
    for name, options, dtype, master, state in UPDATES:
        extras = dict.fromkeys(["clamps", "averages", "stats", "maximize"], name in ("SGD", "Adamax"))
        only = update_of(name, options, dtype, master, state, **extras)
        yield f"{name} {dtype} {master} {state}", build.kernel(only.program, nvidia), records.SIGNATURE
        if name in ("AdamW", "NovoGrad"):
            yield f"scalars of {name} {master} {state}", build.kernel(only.scalars, nvidia), scalar_source.SIGNATURE
    only = update_of("Adam", {}, F32, "exact", "fp32", is_sparse=True, moves_touched_rows=True)
    yield "sparse Adam", build.kernel(sparse := SparsePass.of(only.program, only.rows), nvidia), records.SIGNATURE
    yield "scalars of sparse Adam's rows", build.rows(sparse), records.SIGNATURE
    for dtype, p in [(F32, 2), (BF16, 2), (FP16, 3), (F64, 3)]:
        program = measure(dtype, sum_type(GPU, dtype), p)[-1].program
        yield f"measure {dtype} {p}", build.kernel(program, nvidia), records.SIGNATURE
    yield "accumulate", build.kernel(accumulate(BF16, F32)[0].program, nvidia), records.SIGNATURE
    for dtype in (BF16, torch.int8):
        yield f"accumulate in {dtype}", build.kernel(accumulate(BF16, dtype)[0].program, nvidia), records.SIGNATURE
    yield "fold", build.fold(measure(F32, sum_type(GPU, F32), 2)[0].program), pass_source.FOLD_SIGNATURE
    [verdict], _ = decide(Policy(fs.clip.GlobalNorm, 2, False, False, False, False, False))
    yield "scalars of the verdict", build.kernel(verdict, nvidia), scalar_source.SIGNATURE


def fp64_in_loops(ptx):
    """The instructions on float64 that lie between a label and a branch back to it."""
    labels = {match[1]: match.start() for match in re.finditer(r"^(\S+):", ptx, re.MULTILINE)}
    loops = [ptx[labels[branch[1]] : branch.start()] for branch in re.finditer(r"\bbra(?:\.uni)?\s+(\S+);", ptx)]
    assert any("ld.global" in loop for loop in loops)
    return sum(len(re.findall(r"\.f64\b", loop)) for loop in loops)


def describe(built):
    if "ptx" not in built.asm:
        code = built.asm["amdgcn"]
        spilled = int(re.search(r"\.vgpr_spill_count:\s*(\d+)", code)[1])
        return {
            "loads": "load_dwordx4" in code,
            "stores": "store_dwordx4" in code,
            "spills": spilled,
            "atomics": "atomic" in code,
        }
    code = built.asm["ptx"]
    registers, stack = machine_code.usage(built.asm["cubin"])  # they are spilled after the PTX, by ptxas
    return {
        "loads": bool(re.search(r"ld\.global\S*\.(v4\.[bf]32|v2\.[bf]64)", code)),
        "stores": bool(re.search(r"st\.global\S*\.(v4\.[bf]32|v2\.[bf]64)", code)),
        "spills": len(re.findall(r"(ld|st)\.local", code)) + stack,
        "atomics": bool(re.search(r"\b(atom|red)\.", code)),
        "fp64 in loops": fp64_in_loops(code),
        "registers": registers,
    }


def compile_for(kernel, signature, target):
    """With the options that the back end would choose."""

    def compiled(options):
        return triton.compile(ASTSource(kernel, signature), target=target, options=options)

    return compiled(build.fitted_options(target.backend == "cuda", lambda each: describe(compiled(each))["spills"]))


def describe_all(name):
    target = TARGETS[name]
    return {key: describe(compile_for(*rest, target)) for key, *rest in kernels(target.backend == "cuda")}


if __name__ == "__main__":
    print(json.dumps(describe_all(sys.argv[1]), indent=1))
