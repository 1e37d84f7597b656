"""The targets for a GPU. Each has a count, which needs no GPU and which tests hold, and a time, which needs one.

`python targets.py results.json` takes the counts, and prints them beside the times of `fusedstep bench --json`.
"""

import dataclasses
import json
import sys
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import build_kernels
import machine_code
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fusedstep as fs
from fusedstep.backends.items import Kernel
from fusedstep.backends.triton import pass_source
from fusedstep.backends.triton.records import SIGNATURE
from fusedstep.cli.bench import gpt2, text
from fusedstep.cli.bench.suites import formats, gpu
from fusedstep.compiler.passes import measure
from fusedstep.engine import buckets

F32, BF16 = torch.float32, torch.bfloat16
FORMATS = ["fp32", "exact / fp32", "exact / bf16", "stochastic / int8", "compact / int8", "stochastic / int4"]
INSTRUCTIONS = {"stochastic / int8": 85, "compact / int8": 103, "stochastic / int4": 98}
REGISTERS = {"exact / fp32": 64, "measure fp32": 40, "measure bf16": 40}
SPARSE_REQUESTS, MUON_REQUESTS = 14, 130
MUON_SCRATCH = 2**26  # bytes
SHRUNK = 16
SPARSE_RULES = ["Adam", "SGD", "Adagrad"]


class Code(NamedTuple):
    """Of a pass on sm_90. All but the registers are of its vector loop."""

    registers: int
    barriers: int
    instructions: float  # for each element
    before_waiting: float  # the share of a turn that is done before it needs anything that it has loaded


def code_of(name):
    """Of AdamW's update in one of the `FORMATS`, or of a measuring pass."""
    if name.startswith("measure"):
        program = measure(F32 if "fp32" in name else BF16, "f32", 2)[0].program
    else:
        kind = (F32, "exact", "fp32") if name == "fp32" else (BF16, *name.split(" / "))
        program = build_kernels.update_of("AdamW", {}, *kind).program
    kernel = build_kernels.build.kernel(program, True)
    cubin = build_kernels.compile_for(kernel, SIGNATURE, build_kernels.TARGETS["sm_90"]).asm["cubin"]
    loop = machine_code.vector_loop(machine_code.instructions(cubin))
    barriers, instructions = sum(x.name == "BAR" for x in loop), len(loop) / pass_source.elements_a_thread(program)
    return Code(
        machine_code.usage(cubin)[0], barriers, instructions, machine_code.first_use_of_a_load(loop) / len(loop)
    )


class _Operations(TorchDispatchMode):
    """Those that ask something of a GPU, as views and allocations do not."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        name, tensors = operation.overloadpacket.__name__, tree_leaves((args, kwargs, result))
        is_idle = operation.is_view or "empty" in name or name in ("_unsafe_view", "is_pinned")
        if not is_idle and any(isinstance(x, torch.Tensor) and x.is_cuda for x in tensors):
            self.names.append(name)
        return result


def requests_of(optimizer):
    """The names of what one step asks of the device, and how often it waits for its stream."""
    with warnings.catch_warnings(record=True) as caught, _Operations() as operations:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            optimizer.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    kernels = [item for item in optimizer._engine.plan.items if isinstance(item, Kernel)]
    launches = [item.name.partition(":")[0] for item in kernels for _ in item.launches]
    return operations.names + launches, sum("called a synchronizing" in str(each.message) for each in caught)


def sparse_optimizer(name, dtype=F32):
    """After a first step, and with a new gradient."""
    table = torch.nn.Parameter(torch.ones(100, 64, dtype=dtype, device="cuda"))
    optimizer = getattr(fs, name)([table], lr=0.1)
    for count in (50, 80):
        if table.grad is not None:
            optimizer.step()
        rows, values = torch.randint(100, (1, count)), torch.ones(count, 64, dtype=dtype)
        table.grad = torch.sparse_coo_tensor(rows, values, table.shape, check_invariants=False).cuda()
    return optimizer


def muon_optimizer():
    """On GPT-2's 48 matrices, after a first step. Shrinking their sides and the buckets alike changes no count."""
    shapes = dataclasses.replace(gpt2.SMALL, width=gpt2.SMALL.width // SHRUNK).hidden
    params = [torch.nn.Parameter(torch.ones(shape, device="cuda")) for shape in shapes]
    for param in params:
        param.grad = torch.randn(param.shape).cuda()
    with mock.patch.object(buckets, "_DEVICE_BUCKET", buckets._DEVICE_BUCKET // SHRUNK**2):
        optimizer = fs.Muon(params, clip=1.0)
        optimizer.step()
    return optimizer


def scratch_of(optimizer):
    """The bytes that its buckets keep between steps, if nothing had been shrunk."""
    stacks = [stack for work, _ in optimizer._engine.planner.recorder._buckets for stack in work.bucket.stacks]
    storages = {array.untyped_storage() for stack in stacks for array in stack.scratch.values()}
    return sum(storage.nbytes() for storage in storages) * SHRUNK**2


def _count(found, most):
    return [f"{found:g}", f"<= {most}", text.VERDICTS[found <= most]]


def _time(figures, case, what):
    found = [figure for figure in figures if figure["case"].startswith(case) and figure["what"].startswith(what)]
    if not found or found[0]["target"] is None:  # as in a quick run
        return [f"{case}: {what}", "not measured", "", ""]
    figure = found[0]
    wanted = f"{'<=' if figure['target']['at_most'] else '>='} {figure['target']['bound']:g}"
    return [f"{case}: {what}", text.amount(figure["value"], figure["unit"]), wanted, text.VERDICTS[figure["met"]]]


def table(figures):
    code = {name: code_of(name) for name in dict.fromkeys([*FORMATS, *REGISTERS])}
    rows = [["barriers in the vector loop of any format", *_count(max(code[name].barriers for name in FORMATS), 0)]]
    for name, most in INSTRUCTIONS.items():
        rows += [[f"instructions an element: {name}", *_count(round(code[name].instructions, 1), most)]]
        rows += [_time(figures, name, formats.OVER_BF16)]
    rows += [[f"registers: {name}", *_count(code[name].registers, most)] for name, most in REGISTERS.items()]
    rows += [_time(figures, f"1.5B, {precision}", gpu.SHARE) for precision in ("fp32", "bf16")]
    for name in SPARSE_RULES:
        requests, waits = requests_of(sparse_optimizer(name))
        rows += [[f"requests: sparse {name}", *_count(len(requests), SPARSE_REQUESTS)]]
        rows += [[f"waits: sparse {name}", *_count(waits, 0)]]
    rows += [_time(figures, "sparse Adam", "torch, SparseAdam")]
    muon = muon_optimizer()
    rows += [["requests: Muon on GPT-2's 48 matrices", *_count(len(requests_of(muon)[0]), MUON_REQUESTS)]]
    rows += [["its scratch, in MiB", *_count(scratch_of(muon) / 2**20, MUON_SCRATCH // 2**20)]]
    rows += [_time(figures, "all layers", "the step"), _time(figures, "one square matrix", "torch.optim.Muon")]
    return text.table(("target", "found", "wanted", "verdict"), rows)


def main(file=None):
    sections = json.loads(Path(file).read_bytes())["sections"] if file and Path(file).exists() else []
    print(table([figure for section in sections for figure in section["figures"]]))


if __name__ == "__main__":
    main(*sys.argv[1:])
