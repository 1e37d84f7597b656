"""Muon and the other rules that read a tensor more than once, on a GPU: alone, captured and offloaded."""

import math

import pytest
import torch
from oracle_rules import orthogonalised
from torch import nn
from twin import MUON, RULES, bits, clones, gradients_for, parameter, skips_quietly, step_with

import fusedstep as fs
from fusedstep.rules.newton_schulz import NewtonSchulz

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


def updates_of(gradients, **options):
    """Of one step from zero, without momentum and at a rate of 1, so each is minus its gradient orthogonalised."""
    params = [nn.Parameter(torch.zeros_like(gradient, device="cuda")) for gradient in gradients]
    optimizer = fs.Muon(params, lr=1, momentum=0, adjust_lr_fn="original", **options)
    assert step_with(optimizer, [gradient.cuda() for gradient in gradients]).applied
    return [param.detach().cpu() for param in params], optimizer


@pytest.mark.parametrize("eps", [0, 1e-7, 3.0])
def test_muons_passes_bring_a_matrix_of_any_size_into_fp16(eps):
    """Some are below `eps`, and some would overflow or vanish if they were squared, or even summed."""
    spike = torch.zeros(24, 40).index_put_((torch.tensor(3), torch.tensor(5)), torch.tensor(1.0))
    patterns = [torch.randn(24, 40) / 5, torch.randn(70, 24).T / 5, torch.randn(24, 40).sign(), spike]
    gradients = [pattern * scale for scale in (1e-36, 1e-9, 0.1, 1e20, 3e38) for pattern in patterns]
    found, optimizer = updates_of([*gradients, torch.zeros(24, 40)], eps=eps)
    assert optimizer.report.backends == ("triton",) and not found.pop().any()
    for update, gradient in zip(found, gradients, strict=True):
        expected = -orthogonalised(gradient.double()[None], NewtonSchulz().table, eps)[0]
        assert (update - expected).norm() <= 0.02 * expected.norm() + 1e-3


def test_muons_bits_depend_on_neither_the_back_end_nor_a_power_of_two():
    gradients = [torch.randn(40, 300), torch.randn(30, 30)]
    expected = bits(updates_of(gradients)[0])
    assert bits(updates_of(gradients, backend="torch")[0]) == expected
    assert bits(updates_of([gradient * 2.0**40 for gradient in gradients])[0]) == expected


@pytest.mark.parametrize("options", [{"batched": True}, {"split": 2}], ids=str)
def test_the_parts_of_a_tensor_may_differ_by_more_than_fp16_holds(options):
    gradient = torch.randn(2, 16, 24) * torch.tensor([1, 1e-12])[:, None, None]
    [update], _ = updates_of([gradient if "batched" in options else gradient.flatten(0, 1)], eps=1e-18, **options)
    expected = -orthogonalised(gradient.double(), NewtonSchulz().table, 1e-18)
    assert (update.view_as(expected) - expected).norm() < 0.02 * expected.norm()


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
