"""Runs the files in checks/ on the simulator, in child processes, since it cannot be taken out of a process again."""

import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import simulator
from simulator import build, child, ptx

CHECKS = Path(__file__).with_name("checks")
LEAVES_A_FAULT = """
import torch

def test_first():
    torch.ones(2, device="cuda")[torch.full((1,), 5, device="cuda")]

def test_second():
    assert torch.ones(1, device="cuda").item() == 1
"""


def test_the_device_and_its_kernels():
    output = simulator.run_pytest(*sorted(CHECKS.glob("check_*.py")), devices=2)
    assert "skipped" not in output


@pytest.mark.parametrize("architecture", [75, 86])
def test_older_architectures(architecture):
    selection = "architecture or reductions or half"
    assert "passed" in simulator.run_pytest(
        CHECKS / "check_instructions.py", "-k", selection, architecture=architecture
    )


def test_the_plugin_blames_the_test_that_left_a_fault_in_a_queue(tmp_path):
    (tmp_path / "test_fault.py").write_text(LEAVES_A_FAULT)
    with pytest.raises(pytest.fail.Exception, match=r"(?s)FAILED \S*test_first.*1 failed, 1 passed"):
        simulator.run_pytest(tmp_path)


def test_importing_and_asking_load_neither_torch_nor_triton():
    code = "import sys, simulator; simulator.missing(); print({'torch', 'triton'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=CHECKS.parent.parent, text=True) == "set()\n"


@pytest.mark.skipif(sys.platform != "linux", reason="another reason comes first")
def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert simulator.missing() == "the simulator needs gcc"


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip.Exception), ("true", pytest.fail.Exception)])
def test_a_missing_simulator_skips_except_in_ci(monkeypatch, ci, outcome):
    monkeypatch.setattr(child, "missing", lambda: "no reason")
    monkeypatch.setenv("CI", ci)
    with pytest.raises(outcome, match="no reason"):
        simulator.run_pytest()


@pytest.mark.skipif(os.name != "posix", reason="needs file locks")
def test_racing_builds_make_a_file_once(monkeypatch, tmp_path):
    monkeypatch.setenv("SIMULATOR_CACHE", str(tmp_path))
    made, found = [], []

    def make(path):
        made.append(path)
        path.write_text("half")
        time.sleep(0.1)
        path.write_text("whole")

    def load():
        found.append(build.cached("file", ["source"], make).read_text())

    threads = [threading.Thread(target=load) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (len(made), found) == (1, ["whole"] * 3)


@pytest.mark.parametrize(
    "statement",
    ["frobnicate.b32 %r1, %r2", "add.sat.s32 %r1, %r2, %r3", "mov.u32 %r1, %clock", "call.uni vprintf, (a)"],
)
def test_an_unknown_instruction_raises_with_its_text(statement):
    with pytest.raises(NotImplementedError) as caught:
        ptx.translate(f".visible .entry kernel() .reqntid 32 {{ .reg .b32 %r<4>; {statement}; ret; }}")
    assert statement in str(caught.value)
