"""Forks, threads, signals, a hostile kernel cache and a CPU without vector instructions."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from twin import RULES, Twin, clones, gradients_for, on_cpu_backends, parameter, snapshot, step_with

import fusedstep as fs

# Importing torch takes seconds, so one process does that and forks a child for each case. It never steps itself.
PRELUDE = """
import multiprocessing, os, pathlib, sys
import torch
import fusedstep as fs
from twin import DTYPES, RULES, Twin, parameter

torch.optim.SGD([parameter(1)]).zero_grad()  # imports the rest of torch
fork = multiprocessing.get_context("fork")

def train(dtype=torch.float32, size=100):
    twin = Twin("AdamW", [parameter(size, dtype=dtype)], "numba", **RULES["AdamW"], clip=1.0)
    return twin.step().backends

def in_children(*jobs):
    children = [fork.Process(target=job, daemon=True) for job in jobs]
    for child in children:
        child.start()
    for child in children:
        child.join(120)
    assert [child.exitcode for child in children] == [0] * len(jobs), [child.exitcode for child in children]
"""
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")


def run(script, cache, **environment):
    environment = (
        os.environ | {"FUSEDSTEP_CACHE_DIR": str(cache), "PYTHONPATH": os.pathsep.join(sys.path)} | environment
    )
    result = subprocess.run([sys.executable, "-c", PRELUDE + script], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@needs_fork
def test_kernel_caches_and_forks(tmp_path):
    script = """
cache = pathlib.Path(os.environ["FUSEDSTEP_CACHE_DIR"])

def files():
    return {path: path.read_bytes() for path in cache.rglob("*") if path.is_file()}

def on_kernels():
    assert train() == ("numba",)

barrier = fork.Barrier(3)
in_children(*[lambda: (barrier.wait(), on_kernels())] * 3)
sound = files()
assert len(sound) >= 2

stamps = [path.stat().st_mtime_ns for path in sound]
in_children(on_kernels)
assert [path.stat().st_mtime_ns for path in sound] == stamps, "a warm cache was written again"

def flip(content):
    return content[:300] + bytes(byte ^ 0xFF for byte in content[300:900]) + content[900:]

swap = dict(zip(sound.values(), reversed(sound.values())))
for damage in (lambda content: b"", lambda content: content[: len(content) // 2], flip, swap.get):
    for path, content in sound.items():
        path.write_bytes(damage(content))
    in_children(on_kernels)
    assert files() == sound, "the cache was not mended"

for path in sound:  # a directory in each file's place cannot be read or replaced, even by root
    path.unlink()
    path.mkdir()
in_children(on_kernels)
for path in sound:
    path.rmdir()
cache.chmod(0o500)
in_children(on_kernels)
cache.chmod(0o700)
(cache / "file").touch()
os.environ["FUSEDSTEP_CACHE_DIR"] = str(cache / "file" / "below")
in_children(on_kernels)

torch.set_num_threads(2)
train(size=300_000)
in_children(lambda: train(size=300_000), lambda: train(torch.bfloat16, size=300_000))
train(size=300_000)
assert torch.get_num_threads() == 2
"""
    run(script, tmp_path / "cache")


@needs_fork
def test_a_cpu_with_no_extensions(tmp_path):
    script = """
for label, dtype in DTYPES.items():
    backends = train(dtype, size=1001)
    assert backends == ("numba",) or label == "fp16", (label, backends)
for dtype in (torch.float16, torch.bfloat16):
    weight = parameter(64, 128, dtype=dtype)
    weight.grad = torch.ones_like(weight)
    before = weight.detach().float()
    fs.Adam([weight], lr=0.5, master_weights="compact", state_format="int8", stats=True, ema=0.9).step()
    torch.testing.assert_close(weight.detach().float(), before - 0.5, atol=0.04, rtol=0)
"""
    run(script, tmp_path, NUMBA_CPU_NAME="generic")


@on_cpu_backends
def test_threads_with_an_optimizer_each(backend):
    start = [parameter(150_000), parameter(7, dtype=torch.bfloat16)]
    gradients = [gradients_for(start) for _ in range(5)]
    barrier = threading.Barrier(3)

    def train(wait):
        optimizer = fs.RMSprop(clones(start), **RULES["RMSprop"], clip=1.0, maximize=True, backend=backend)
        for step in gradients:
            wait()
            step_with(optimizer, step)
        return snapshot(optimizer)

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(train, [lambda: barrier.wait(120)] * 3))
    assert results == [train(lambda: None)] * 3


@pytest.fixture
def ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def interrupt_at(moment, work):
    """Sends Ctrl-C at the `moment`-th call of a function within `work`. Returns how many calls there were."""
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        if event == "call":
            calls += 1
            if calls == moment:
                signal.raise_signal(signal.SIGINT)

    before = sys.getprofile()
    sys.setprofile(count)
    try:
        work()
    finally:
        sys.setprofile(before)
    return calls


@pytest.mark.usefixtures("ctrl_c")
@on_cpu_backends
@pytest.mark.parametrize("through_stepper", [False, True])
def test_ctrl_c_at_any_moment_leaves_a_whole_step_or_none(through_stepper, backend):
    params = [parameter(9), parameter(9, dtype=torch.bfloat16), torch.nn.Parameter(torch.randn(18)[::2])]
    twin = Twin("AdamW", params, backend, **RULES["AdamW"], clip=1.0, schedule=lambda step: 1 / step)
    stepper, gradients = fs.Stepper(twin.optimizer), gradients_for(params)
    pairs = list(zip(gradients, params, strict=True))
    step = (lambda: stepper.apply_gradients(pairs)) if through_stepper else twin.optimizer.step
    for _ in range(2):
        twin.step(gradients)
    calls = interrupt_at(None, step)
    twin.oracle.step(gradients)
    endings = set()
    for moment in range(1, calls * 9 // 10, max(calls // 30, 1)):
        before = snapshot(twin.optimizer)
        with pytest.raises(KeyboardInterrupt):
            interrupt_at(moment, step)
        endings.add(applied := snapshot(twin.optimizer) != before)
        if applied:
            twin.oracle.step(gradients)
        twin.check()
        assert torch.is_grad_enabled()
    assert endings == {False, True}
    twin.step()
