"""A GPU's way through a step, on the CPU: the verdict stays in tensors, and the host learns it a step late."""

import math

import pytest
import torch
from torch.nn import Parameter
from torch.utils._python_dispatch import TorchDispatchMode

import fusedstep as fs
from fusedstep.engine import staging
from fusedstep.util import devices

FAULTS = {0: math.nan, 4: math.inf, 5: math.inf, 8: 1e3}
SETUPS = {
    "AdamW": lambda params, **k: fs.AdamW(params, clip=1.0, ema=0.5, stats=True, state_format="int8", **k),
    "SGD": lambda params, **k: fs.SGD(params, momentum=0.9, dampening=0.5, clip=fs.clip.GlobalNorm(1.0, 3), **k),
    "NovoGrad": lambda params, **k: fs.NovoGrad(params, clip=fs.clip.Value(0.5), **k),
    "BertAdam": lambda params, **k: fs.BertAdam([{"params": params, "is_embedding": True}], lr=0.1, **k),
}


def train(name, backend, after_step=lambda: None):
    torch.manual_seed(0)
    params = [Parameter(torch.randn(64, 64).bfloat16()), Parameter(torch.randn(5).double())]
    guard = fs.SpikeGuard(warmup=3)
    optimizer = SETUPS[name](params, schedule=fs.schedules.WarmupConstant(20), spike_guard=guard, backend=backend)
    logged = []
    stepper = fs.Stepper(optimizer, loss_scale=fs.LossScale(init=64, interval=2), loggers=[logged.append])
    for step in range(11):
        stepper.optimize(sum((p * torch.randn(p.shape)).sum() for p in params) * FAULTS.get(step, 1))
        after_step()
    stepper.flush()
    fields = [(r.reason, r.step, r.lr, r.loss_scale, r.nonfinite) for r in logged]
    return fields, [r.grad_norm for r in logged], params, optimizer.state_dict()["state"]


class NoReads(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        # The counts are int64 and live on the host, wherever the weights are.
        assert function is not torch.ops.aten._local_scalar_dense.default or args[0].dtype is torch.int64
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("name", SETUPS)
def test_a_late_verdict_gives_the_same_run(name, backend, monkeypatch):
    expected = train(name, backend)
    assert [fields[0] for fields in expected[0]].count(None) == 11 - len(FAULTS)
    monkeypatch.setattr(devices, "is_host", lambda device: False)
    found = train(name, backend)
    assert found[0] == expected[0]
    torch.testing.assert_close(found[1:], expected[1:], rtol=1e-12, atol=0, equal_nan=True)


def test_a_step_reads_no_verdict_of_its_own(monkeypatch):
    monkeypatch.setattr(devices, "is_host", lambda device: False)
    p = Parameter(torch.ones(3))
    optimizer = fs.AdamW([p], clip=1.0, stats=True, max_skips=1)
    stepper = fs.Stepper(optimizer, loss_scale=fs.LossScale(init=4), loggers=[lambda report: report.loss])
    made, read = [], []
    start, result = devices.Readback.__init__, devices.Readback.result
    monkeypatch.setattr(devices.Readback, "__init__", lambda self, x: made.append(self) or start(self, x))
    monkeypatch.setattr(devices.Readback, "result", lambda self: read.append(self) or result(self))
    begin, finish = staging.Download.__init__, staging.Download.read
    monkeypatch.setattr(staging.Download, "__init__", lambda self, *args: made.append(self) or begin(self, *args))
    monkeypatch.setattr(staging.Download, "read", lambda self: read.append(self) or finish(self))
    for factor in (1, 1, math.nan):
        made.clear()
        with NoReads():
            report = stepper.optimize(p.sum() * factor)
        assert staging.Download in map(type, made)
        assert not set(made) & set(read)
    assert stepper.scale(torch.ones(())) == 2
    assert not set(made) & set(read)
    assert (report.reason, report.step) == ("nonfinite", 2)
    with pytest.raises(fs.DivergedError):
        stepper.flush()
