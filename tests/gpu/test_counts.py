"""What a step asks of the device, counted on the simulator, for as many tensors as GPT-2 has."""

import pytest
import simulator
import torch
from twin import gradients_for, parameter

import fusedstep as fs

pytestmark = [pytest.mark.gpu, pytest.mark.simulated]


@pytest.fixture
def params():
    """Tensors of equal size fill the most buckets inside backward."""
    return [parameter(*((4, 4) if k % 3 else (16,)), dtype=torch.bfloat16, device="cuda") for k in range(148)]


def adamw(params, clip):
    vectors, matrices = ([p for p in params if p.dim() == dim] for dim in (1, 2))
    return fs.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0}], clip=clip)


def requests(counts):
    return counts.launches + counts.operations + counts.uploads + counts.downloads


def loss_of(params):
    return torch.cat([p.flatten() for p in params]).square().sum(dtype=torch.float32)


def window(stepper, params, size):
    """The counts of a steady window, and its requests less those that autograd makes by itself."""
    for _ in range(2):
        losses = [loss_of(params) for _ in range(size)]
        with simulator.count() as counts:
            for loss in losses:
                stepper.optimize(loss)
    assert (stepper.report.step, stepper.report.backends) == (2, ("triton",))
    loss = loss_of(params)
    with simulator.count() as own:
        loss.backward()
    return counts, requests(counts) - size * requests(own)


def test_a_step(params):
    optimizer = adamw(params, 1.0)
    for _ in range(2):
        for param, gradient in zip(params, gradients_for(params), strict=True):
            param.grad = gradient
        with simulator.count() as counts:
            optimizer.step()
    assert requests(counts) <= 8
    assert (counts.launches, counts.waits) == (5, 0)
    assert counts.event_waits == 1  # for the verdict of the step before
    assert optimizer.report.clip_factor < 1


def test_a_window_of_four(params):
    counts, ours = window(fs.Stepper(adamw(params, 1.0), accumulate=4), params, 4)
    assert ours <= 40
    assert (counts.waits, counts.event_waits) == (0, 1)


def test_in_backward(params):
    counts, ours = window(fs.Stepper(adamw(params, fs.clip.LaggedNorm(1.0)), in_backward=True), params, 1)
    assert ours <= 200
    assert counts.waits == 0


def test_a_step_waits_for_nothing_that_is_queued_after_the_last_verdict(params):
    optimizer, marker = adamw(params, 1.0), torch.zeros(1).pin_memory()
    loss_of(params).backward()
    optimizer.step()
    marker.copy_(torch.ones(1, device="cuda"), non_blocking=True)
    optimizer.step()
    assert marker == 0
    simulator.finish()
    assert marker == 1
