"""With backend="auto", a program is tried on made-up tensors first, and one that fails gives way to a slower path."""

import os
import subprocess
import sys
import sysconfig
import warnings
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from twin import RULES, Twin, parameter

import fusedstep as fs
import fusedstep.backends.triton
from fusedstep.backends import choice, probe
from fusedstep.backends.items import TorchCall
from fusedstep.backends.torch import interpreter as eager_operations
from fusedstep.backends.torch import packs as eager_passes
from fusedstep.backends.torch.torch_backend import TorchBackend
from fusedstep.backends.triton import needs, source
from fusedstep.compiler.passes import Recipe, update
from fusedstep.options import Group, Settings
from fusedstep.state.layout import Layout
from fusedstep.util import devices

INTERPRETED = """
import torch, fusedstep as fs
weight = torch.nn.Parameter(torch.ones(2))
optimizer, weight.grad = fs.SGD([weight], lr=0.5, clip=2.5, backend="triton"), torch.tensor([3.0, -4.0])
optimizer.step()
print(*optimizer.report.backends, *(round(x, 4) for x in weight.tolist()))
"""


def update_of(dtype, **formats):
    param = torch.zeros(64, 64, dtype=dtype)
    optimizer = fs.AdamW([param], **formats)
    group = optimizer._options(Group(optimizer.param_groups[0], Settings()))
    layout = Layout.of(param, group, False, False, {})
    return update(Recipe(group.static.rule, layout.weights, layout.moments, dtype))[0].program


class Inexact(TorchBackend):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def bind(self, *arguments):
        def launch(item):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(eager_passes, "compute", compute)
                item.function()

        def compute(node, *args):
            result = eager_operations.compute(node, *args)
            return result * self.factor if node.op == "sqrt" else result

        exact = super().bind(*arguments)
        return SimpleNamespace(
            add=exact.add, items=lambda name: [TorchCall(name, partial(launch, item)) for item in exact.items(name)]
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("master", "state"), [("exact", "fp32"), ("compact", "int8"), ("stochastic", "bf16")])
def test_the_probe_forgives_the_last_bits_of_a_root_and_no_more(dtype, master, state):
    program, before = update_of(dtype, master_weights=master, state_format=state), torch.get_rng_state()
    for bits in (-2, -1, 1, 2):
        probe.check(Inexact(1 + bits * 2.0**-23), program, devices.CPU)
    with pytest.raises(ArithmeticError, match="differs"):
        probe.check(Inexact(1.05 if master == "stochastic" else 1.002), program, devices.CPU)
    assert torch.equal(torch.get_rng_state(), before)


def test_the_advice_names_what_is_missing(monkeypatch, tmp_path):
    pytest.importorskip("triton")
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(sysconfig, "get_path", lambda name: tmp_path)
    monkeypatch.setenv("CC", sys.executable)
    assert needs.advice().startswith("For the fused kernels, install Python's headers (apt install python3.")
    (tmp_path / "Python.h").touch()
    assert needs.advice() == ""
    monkeypatch.setenv("CC", str(tmp_path / "cc"))
    monkeypatch.setitem(sys.modules, "triton", None)
    assert "install Triton (pip install triton) and a C compiler (apt install gcc" in needs.advice()


def test_tritons_interpreter_takes_cpu_tensors():
    pytest.importorskip("triton")
    output = subprocess.check_output([sys.executable, "-c", INTERPRETED], env=os.environ | {"TRITON_INTERPRET": "1"})
    assert output.split() == [b"triton", b"0.25", b"2.0"]


def warnings_of_two_steps(backend="auto", dtype=torch.float32):
    twin = Twin("AdamW", [parameter(3, 70, dtype=dtype, device="cuda")], backend, **RULES["AdamW"], clip=1.0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert ["torch" in twin.step().backends for _ in range(2)] == [True] * 2
    return [str(warning.message) for warning in caught if "fusedstep" in str(warning.message)]


@pytest.mark.gpu
@pytest.mark.parametrize("fault", ["does not compile", "differs"])
def test_a_faulty_kernel_gives_one_warning_and_the_right_step(fault, uncompiled, monkeypatch):
    monkeypatch.setitem(source.EXACT_F32, "div", "{0} * {1}" if fault == "differs" else "tl.nonsense({0})")
    [message] = warnings_of_two_steps()
    assert "torch back end on cuda:0" in message
    assert ("differs from the CPU's" in message) == (fault == "differs")


@pytest.mark.gpu
def test_without_triton_the_warning_says_how_to_get_it(uncompiled, monkeypatch):
    monkeypatch.delattr(fusedstep.backends.triton, "build")
    for name in ("triton", "fusedstep.backends.triton.build"):
        monkeypatch.setitem(sys.modules, name, None)
    [message] = warnings_of_two_steps()
    assert "pip install triton" in message


@pytest.mark.gpu
def test_without_a_c_compiler_the_warning_and_the_error_ask_for_one(uncompiled, monkeypatch):
    def fail(*arguments, **keywords):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr("triton.runtime.JITFunction.warmup", fail)
    [message] = warnings_of_two_steps()
    assert message.count("install a C compiler") == 1
    with pytest.raises(RuntimeError, match="install a C compiler"):
        warnings_of_two_steps("triton")


@pytest.mark.gpu
def test_the_interpreter_is_not_given_cuda_tensors(uncompiled, monkeypatch):
    monkeypatch.setattr("fusedstep.backends.triton.build.interpreting", lambda: True)
    [message] = warnings_of_two_steps()
    assert "TRITON_INTERPRET" in message
    with pytest.raises(ValueError, match="runs on cpu tensors"):
        warnings_of_two_steps("triton")


@pytest.mark.gpu
@pytest.mark.parametrize("factor", [1, 2])
def test_another_kind_of_device_is_probed_and_its_work_may_move_to_the_cpu(factor, uncompiled, monkeypatch):
    """The GPU stands in for MPS, whose steps are decided on the CPU."""

    def compute(node, *args):
        result = eager_operations.compute(node, *args)
        return result * factor if node.op == "sqrt" and result.is_cuda else result

    monkeypatch.setattr(choice, "_TRIED", ("cpu",))
    monkeypatch.setattr(devices, "for_verdict", lambda used: devices.CPU)
    monkeypatch.setattr(eager_passes, "compute", compute)
    messages = warnings_of_two_steps("torch", torch.bfloat16)
    assert ["computes on the CPU" in message for message in messages] == [True] * (factor != 1)
