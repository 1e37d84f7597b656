"""Compiles kernels for a GPU that need not be present. `python build_kernels.py sm_90` prints what came out."""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import fusedstep as fs
from fusedstep.backends.triton import build, pass_source, scalar_source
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


def kernels():
    for name, options, dtype, master, state in UPDATES:
        param = torch.zeros(64, 64, dtype=dtype)
        optimizer = getattr(fs, name)([param], lr=0.1, master_weights=master, state_format=state, **options)
        group = optimizer._options(Group(optimizer.param_groups[0], Settings()))
        layout = Layout.of(param, group, False, False, {})
        extras = dict.fromkeys(["clamps", "averages", "stats", "maximize"], name in ("SGD", "Adamax"))
        sums = sum_type(GPU, dtype)
        [only] = update(Recipe(group.static.rule, layout.weights, layout.moments, dtype, sums=sums, **extras))
        yield f"{name} {dtype} {master} {state}", build.kernel(only.program), pass_source.SIGNATURE
        if name in ("AdamW", "NovoGrad"):
            yield f"scalars of {name} {master} {state}", build.kernel(only.scalars), scalar_source.SIGNATURE
    for dtype, p in [(F32, 2), (BF16, 2), (FP16, 3), (F64, 3)]:
        program = measure(dtype, sum_type(GPU, dtype), p)[-1].program
        yield f"measure {dtype} {p}", build.kernel(program), pass_source.SIGNATURE
    yield "accumulate", build.kernel(accumulate(BF16, F32)[0].program), pass_source.SIGNATURE
    for dtype in (BF16, torch.int8):
        yield f"accumulate in {dtype}", build.kernel(accumulate(BF16, dtype)[0].program), pass_source.SIGNATURE
    yield "fold", build.fold(measure(F32, sum_type(GPU, F32), 2)[0].program), pass_source.FOLD_SIGNATURE
    [verdict], _ = decide(Policy(fs.clip.GlobalNorm, 2, False, False, False, False, False))
    yield "scalars of the verdict", build.kernel(verdict), scalar_source.SIGNATURE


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
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:  # registers are spilled after the PTX, by ptxas
        cubin.write(built.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    return {
        "loads": bool(re.search(r"ld\.global\S*\.(v4\.[bf]32|v2\.[bf]64)", code)),
        "stores": bool(re.search(r"st\.global\S*\.(v4\.[bf]32|v2\.[bf]64)", code)),
        "spills": len(re.findall(r"(ld|st)\.local", code)) + int(re.search(r"STACK:(\d+)", usage)[1]),
        "atomics": bool(re.search(r"\b(atom|red)\.", code)),
        "fp64 in loops": fp64_in_loops(code),
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
    }


def compile_for(kernel, signature, target):
    """With the options that the back end would choose."""

    def compiled(options):
        return describe(triton.compile(ASTSource(kernel, signature), target=target, options=options))

    options = build.fitted_options(target.backend == "cuda", lambda options: compiled(options)["spills"])
    return compiled(options) | {"options": options}


if __name__ == "__main__":
    results = {name: compile_for(kernel, signature, TARGETS[sys.argv[1]]) for name, kernel, signature in kernels()}
    print(json.dumps(results, indent=1))
