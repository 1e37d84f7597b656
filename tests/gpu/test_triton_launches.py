"""What is particular to the Triton back end: launches, alignment, the probe, and real devices."""

import sys
import warnings

import pytest
import torch
from conftest import TRITON_DEVICE
from oracle import Oracle
from torch.nn import Parameter
from torch.utils._python_dispatch import TorchDispatchMode

import fusedstep as fs
from fusedstep import backends, devices
from fusedstep.backends.gpu import operations, passes, probe
from fusedstep.compiler.passes import Recipe, measure, update
from fusedstep.options import Group, Settings
from fusedstep.state.layout import Layout

pytest.importorskip("triton")
from fusedstep.backends.gpu import compiler

DEVICE = torch.device(TRITON_DEVICE, 0 if TRITON_DEVICE == "cuda" else None)
MEASURE = measure(torch.float32, "f64", 2)[0].program
needs_gpu = pytest.mark.skipif(TRITON_DEVICE != "cuda", reason="needs a GPU")


def with_gradients(*sizes, dtype=torch.float32, offset=0, device=DEVICE):
    params = [Parameter(torch.randn(size + offset, device=device).to(dtype)[offset:]) for size in sizes]
    for p in params:
        p.grad = torch.randn(p.numel() + offset, device=device).to(dtype)[offset:]
    return params


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.__name__)
        return function(*args, **(kwargs or {}))


def test_a_step_is_five_kernels_however_many_tensors_and_whatever_the_rate(monkeypatch):
    launched = []
    kernel_class = type(compiler.kernel(MEASURE))
    run = kernel_class.run
    monkeypatch.setattr(kernel_class, "run", lambda self, *a, **k: launched.append(self) or run(self, *a, **k))
    seen = []
    for count in (2, 9):
        optimizer = fs.AdamW(with_gradients(*[20] * count), clip=1.0, backend="triton")
        optimizer.step()
        optimizer.param_groups[0].update(lr=0.1 * count, betas=(0.1 * count, 0.9), weight_decay=count - 2)
        launched.clear()
        optimizer.step()
        seen.append(list(launched))
    assert seen[0] == seen[1]
    assert len(seen[0]) == 5  # measure, fold, decide, the rule's scalars, update


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("offset", [0, 1])
def test_chunks_tails_and_odd_addresses(dtype, offset):
    params = with_gradients(passes.CHUNK_BLOCKS * 64 + 1037, 1040, 0, dtype=dtype, offset=offset)
    optimizer, oracle = fs.AdamW(params, clip=1.0, backend="triton"), Oracle("AdamW", params, clip=1.0)
    optimizer.step()
    oracle.step([p.grad for p in params])
    assert optimizer.report.backends == ("triton",)
    for p, expected in zip(params, oracle.weights, strict=True):
        torch.testing.assert_close(optimizer.master(p).double().cpu(), expected, rtol=0, atol=1e-6)


@pytest.fixture
def program():
    param = torch.zeros(64, 64, dtype=torch.bfloat16)
    optimizer = fs.AdamW([param], master_weights="compact", state_format="int8")
    group = optimizer._options(Group(optimizer.param_groups[0], Settings()))
    layout = Layout.of(param, group, False, False, {})
    return update(Recipe(group.static.rule, layout.weights, layout.moments, param.dtype))[0].program


@pytest.fixture
def unprobed(monkeypatch):
    caches = (backends._probed, backends._triton, compiler.kernel)
    monkeypatch.setattr(backends, "_warned", set())
    monkeypatch.setattr(probe, "_CASES", ((2, 192, 0), (2, 75, 1)))
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


def test_the_probe_passes_a_right_kernel_and_draws_no_global_random_number(program, unprobed):
    before = torch.get_rng_state()
    assert backends._probed(program, DEVICE).name == "triton"
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("fault", ["missing", "does not compile", "disagrees"])
def test_the_probe_warns_once_and_falls_back(program, unprobed, monkeypatch, fault):
    if fault == "missing":
        monkeypatch.delattr(backends.gpu, "compiler")
        monkeypatch.setitem(sys.modules, compiler.__name__, None)
    else:
        monkeypatch.setitem(operations.FORMS, "add", "{0} - {1}" if fault == "disagrees" else "tl.nonsense({0})")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for each in (program, MEASURE):
            chosen = backends._probed(each, DEVICE)
            assert chosen.name == "torch" or each is not program
    assert sum("torch back end" in str(warning.message) for warning in caught) == 1


def test_the_torch_back_end_batches_tensors_and_needs_no_float64_on_the_device(monkeypatch):
    monkeypatch.setattr(devices, "sum_type", lambda *_: "f32")  # as on a GPU
    counts = []
    for count in (3, 60):
        params = with_gradients(*[70] * count, device="cpu")
        params[0].grad.mul_(1e25)
        optimizer, oracle = fs.AdamW(params, clip=1.0, backend="torch", stats=True), Oracle("AdamW", params, clip=1.0)
        for _ in range(2):
            with Operations() as operations:
                optimizer.step()
            expected = oracle.step([p.grad for p in params])
        assert optimizer.report.grad_norm == pytest.approx(expected.grad_norm, rel=1e-6)
        torch.testing.assert_close([p.detach().double() for p in params], oracle.weights, rtol=0, atol=1e-6)
        views = ("view", "slice", "detach", "alias")
        counts.append(sum(not name.startswith(views) for name in operations.names))
        assert not any(name.startswith("_local_scalar") for name in operations.names)
    assert counts[0] == counts[1]


@needs_gpu
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_no_step_waits_for_the_gpu(backend):
    model = torch.nn.Linear(64, 64).to(DEVICE, torch.float16)
    optimizer = fs.AdamW(model.parameters(), clip=1.0, stats=True, spike_guard=fs.SpikeGuard(), backend=backend)
    stepper, x = fs.Stepper(optimizer, accumulate=2, loggers=[lambda report: report.loss]), model.bias.detach().clone()
    for mode in ("default", "error"):
        torch.cuda.set_sync_debug_mode(mode)
        try:
            for _ in range(12):
                stepper.optimize(model(x).float().square().mean())
            model(x).float().square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert optimizer.report.applied
    assert optimizer.report.backends == ("triton" if backend == "auto" else "torch",)


@needs_gpu
def test_all_devices_share_one_norm_on_a_side_stream():
    places = ["cpu", *(f"cuda:{k}" for k in range(torch.cuda.device_count()))]
    with torch.cuda.stream(torch.cuda.Stream()):
        params = [p for place in places for p in with_gradients(100_000, 7, device=place)]
        optimizer, oracle = fs.AdamW(params, clip=1.0), Oracle("AdamW", params, clip=1.0)
        for _ in range(3):
            optimizer.step()
            oracle.step([p.grad for p in params])
        assert optimizer.report.backends == ("numba", "triton")
        torch.testing.assert_close([p.detach().double().cpu() for p in params], oracle.weights, rtol=0, atol=1e-6)
