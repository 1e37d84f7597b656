"""Training loops on a GPU, with GradScaler and with the Stepper."""

import contextlib
import copy
import math

import pytest
import torch
from torch import nn
from twin import Twin, gradients_for, linear_loss, parameter, skips_quietly

import fusedstep as fs

pytestmark = pytest.mark.gpu


@contextlib.contextmanager
def no_waits():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("clip", [1.0, None])
def test_grad_scaler_gives_torchs_weights_and_scales(clip):
    models = [model := nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1)).cuda(), copy.deepcopy(model)]
    ours = fs.AdamW(models[0].parameters(), eps=1e-3, clip=clip)
    theirs = torch.optim.AdamW(models[1].parameters(), eps=1e-3)
    scalers = [torch.amp.GradScaler("cuda", init_scale=64, growth_interval=2) for _ in models]
    scales = []
    for step, x in enumerate(torch.randn(6, 4, 8).cuda()):
        for model, scaler in zip(models, scalers, strict=True):
            model.zero_grad()
            with torch.autocast("cuda", torch.float16):
                loss = (model(x).float() - 3).square().mean()
            scaler.scale(loss * (1e6 if step == 2 else 1)).backward()
        with no_waits() if clip and step else contextlib.nullcontext():  # without it, the scaler unscales and waits
            scalers[0].step(ours)
        scalers[1].unscale_(theirs)
        nn.utils.clip_grad_norm_(models[1].parameters(), clip or math.inf)
        scalers[1].step(theirs)
        for scaler in scalers:
            scaler.update()
        scales.append([scaler.get_scale() for scaler in scalers])
    assert scales == [[scale] * 2 for scale in (64, 128, 64, 64, 128, 128)]
    assert (ours.report.step, ours.report.backends) == (5, ("triton",))
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), rtol=0, atol=1e-5)


@skips_quietly
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_a_stepper_follows_the_oracle_with_no_wait_and_logs_every_step(backend):
    params = [parameter(*shape, dtype=torch.float16, device="cuda") for shape in [(9, 70), (3,)]]
    twin, logged = Twin("AdamW", params, backend, {"spike_guard": fs.SpikeGuard()}, lr=0.1, clip=1.0), []
    stepper = fs.Stepper(twin.optimizer, accumulate=2, loss_scale=fs.LossScale(init=8), loggers=[logged.append])
    for step in range(5):
        first, second = gradients_for(params), gradients_for(params)
        second[1].mul_(math.inf if step == 2 else 1)
        losses = linear_loss(params, first), linear_loss(params, second)
        with no_waits() if step else contextlib.nullcontext():
            for loss, weight in zip(losses, (1, 3), strict=True):
                stepper.optimize(loss, weight)
        twin.oracle.step([(a.double() + 3 * b.double()) / 4 for a, b in zip(first, second, strict=True)])
    stepper.flush()
    assert [(report.step, report.loss_scale) for report in logged] == [(1, 8), (2, 8), (2, 8), (3, 4), (4, 4)]
    assert stepper.report.backends == ("triton" if backend == "auto" else "torch",)
    twin.check()
