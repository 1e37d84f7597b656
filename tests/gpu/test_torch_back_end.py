"""The torch back end, which MPS gets, and a GPU without Triton or a C compiler."""

import pytest
import torch
from oracle import Oracle
from torch.utils._python_dispatch import TorchDispatchMode
from twin import gradients_for, parameter

import fusedstep as fs
from fusedstep import devices


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.__name__)
        return function(*args, **(kwargs or {}))


def test_the_torch_back_end_batches_tensors_and_needs_no_float64_on_the_device(monkeypatch):
    monkeypatch.setattr(devices, "sum_type", lambda *_: "f32")  # as on a GPU
    counts = []
    for count in (3, 60):
        params = [parameter(70) for _ in range(count)]
        for param, gradient in zip(params, gradients_for(params), strict=True):
            param.grad = gradient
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
