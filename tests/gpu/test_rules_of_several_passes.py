"""Muon and the other rules that read a tensor more than once, on a GPU: alone, captured and offloaded."""

import math

import pytest
import torch
from torch import nn
from twin import MUON, RULES, bits, clones, gradients_for, parameter, skips_quietly, step_with

import fusedstep as fs

pytestmark = [pytest.mark.gpu, skips_quietly]


def test_muon_in_half_precision_is_near_the_cpus_float64_and_does_not_wait():
    models = [nn.Sequential(nn.Linear(32, 64), nn.Linear(64, 32), nn.Linear(32, 3)) for _ in range(2)]
    models[0].cuda().load_state_dict(models[1].state_dict())
    start = clones(models[1].parameters())
    ours = fs.Muon.for_model(models[0], lr=0.01, clip=1.0)
    reference = fs.Muon.for_model(models[1], lr=0.01, clip=1.0, ns_dtype=torch.float64)
    assert sorted(set(ours.routing.values())) == ["adamw", "muon"]
    for step, factor in enumerate([1, math.nan, 1e4, 1e-4]):
        for own, other in zip(*(model.parameters() for model in models), strict=True):
            other.grad = factor * torch.randn(other.shape)
            own.grad = other.grad.cuda()
        torch.cuda.set_sync_debug_mode("error" if step > 0 else "default")
        try:
            ours.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        reference.step()
    assert (ours.report.step, ours.report.backends) == (3, ("triton",))
    for own, other, first in zip(*(model.parameters() for model in models), start, strict=True):
        assert (own.cpu() - other).norm() < 0.02 * (other - first).norm()


@pytest.mark.parametrize("name", ["Muon", "Adafactor", "Lamb", "AdamWScheduleFree", "Prodigy"])
def test_offloading_and_replays_give_the_same_bits(name):
    params, options = [parameter(*shape, device="cuda") for shape in [(8, 70), (5, 3)]], RULES.get(name, MUON)
    ours = getattr(fs, name)(params, **options, clip=1.0, offload=True, capturable=True)
    plain = getattr(fs, name)(copies := clones(params), **options, clip=1.0)
    for optimizer in (ours, plain):
        getattr(optimizer, "train", lambda: None)()
    step_with(plain, gradients := gradients_for(params))
    step_with(ours, gradients)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        if name == "Prodigy":
            with pytest.raises(RuntimeError, match="cannot be captured in a CUDA graph: the host keeps d"):
                ours.step()
        else:
            ours.step()
    for factor in (1, math.nan, 1):
        for gradient in gradients:
            gradient.copy_(factor * torch.randn(gradient.shape))
        ours.step() if name == "Prodigy" else graph.replay()
        plain.step()
    assert (ours.report.step, ours.report.backends) == (3, ("triton",))
    assert all(value.is_cpu for value in ours.state[params[0]].values() if value.shape == params[0].shape)
    assert (bits(params), bits(ours.state_dict()["state"])) == (bits(copies), bits(plain.state_dict()["state"]))
