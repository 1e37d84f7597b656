"""The torch back end, which MPS gets, and a GPU without Triton or a C compiler."""

import math

import pytest
import torch
from oracle import Oracle
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from twin import RULES, Twin, clones, every_rule, gradients_for, parameter, skips_quietly, snapshot, step_with

import fusedstep as fs
from fusedstep.backends.torch import in_place
from fusedstep.util import devices

PLAIN = {
    "AdamW": {},
    "AdamW-no decay": {"weight_decay": 0},
    "Adam-decay": {"weight_decay": 0.1},
    "SGD": {},
    "SGD-decay": {"weight_decay": 0.1},
    "SGD-momentum": {"momentum": 0.9},
    "SGD-nesterov": {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
}
every_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


class Operations(TorchDispatchMode):
    """Notes each operation, and the bytes of the tensors that it reads and writes."""

    def __init__(self):
        super().__init__()
        self.names, self.bytes = [], 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.__name__)
        result, name = function(*args, **(kwargs or {})), function.overloadpacket.__name__
        if not (function.is_view or "empty" in name):
            read = args[1:] if name.endswith(("copy_", "fill_", "zero_")) else args
            written = args[0] if name.endswith("_") else result
            for tensors in (read, written):
                distinct = {id(x): x for x in tree_leaves(tensors) if isinstance(x, torch.Tensor)}
                self.bytes += sum(x.nbytes for x in distinct.values())
        return result


@every_device
@pytest.mark.parametrize("clip", [None, 1.0])
@pytest.mark.parametrize("case", PLAIN)
def test_a_plain_step_moves_at_most_twice_the_bytes_of_torchs_foreach_step(case, clip, device):
    name, options = case.split("-")[0], PLAIN[case] | {"lr": 0.01}
    params = [parameter(*shape, device=device) for shape in [(300, 1000), (77,), (100, 3, 5, 5), ()]]
    copies = clones(params)
    ours = getattr(fs, name)(params, **options, clip=clip, backend="torch")
    theirs = getattr(torch.optim, name)(copies, **options, foreach=True)
    for _ in range(2):
        for param, copy, gradient in zip(params, copies, gradients_for(params), strict=True):
            param.grad, copy.grad = gradient, gradient.clone()
        with Operations() as own:
            ours.step()
        with Operations() as peer:
            if clip:
                torch.nn.utils.clip_grad_norm_(copies, clip, foreach=True)
            theirs.step()
    assert peer.bytes >= 3 * sum(param.nbytes for param in params)
    assert own.bytes <= 2 * peer.bytes
    torch.testing.assert_close(params, copies, rtol=0, atol=1e-5)


@skips_quietly
@pytest.mark.gpu
@every_rule
def test_every_rule_follows_the_oracle_on_a_gpu(name):
    groups = [{"params": [parameter(size, device="cuda")], "lr": RULES[name]["lr"] / size} for size in (1, 70)]
    twin = Twin(name, groups, "torch", **RULES[name], clip=1.0, ema=0.5)
    for factor in (1, math.nan, 1e30, 1):
        twin.step([factor * gradient for gradient in gradients_for(twin.params)])


@pytest.mark.parametrize("case", PLAIN)
def test_on_a_cpu_the_plain_way_gives_the_general_ways_bits(case, monkeypatch):
    """Gradients run down through the subnormal numbers, where the moments are treated specially."""
    start, gradient = parameter(2000), torch.logspace(-44, 2, 2000) * torch.randn(2000)
    gradient[::7] = 0

    def run():
        optimizer = getattr(fs, case.split("-")[0])(clones([start]), **PLAIN[case], ema=0.9, backend="torch")
        for factor in (1, 0, -0.3):
            step_with(optimizer, [factor * gradient])
        return snapshot(optimizer)

    plain = run()
    monkeypatch.setattr(in_place, "sort", lambda *_: None)
    assert run() == plain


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
