"""What a step asks of the device, counted on the simulator, for as many tensors as GPT-2 has."""

import sys

import pytest
import simulator
import torch
from twin import gradients_for, parameter

import fusedstep as fs
from fusedstep.rules.newton_schulz import NewtonSchulz, polar_express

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
    assert requests(counts) == 7
    assert (counts.launches, counts.waits) == (5, 0)
    assert counts.event_waits == 1  # for the verdict of the step before
    assert optimizer.report.clip_factor < 1


@pytest.mark.parametrize("name", ["Adam", "SGD", "Adagrad"])
def test_a_sparse_step(name):
    import targets

    optimizer = targets.sparse_optimizer(name)
    plan = optimizer._engine.plan
    with simulator.count() as counts:
        names, waits = targets.requests_of(optimizer)
    assert requests(counts) == len(names) <= targets.SPARSE_REQUESTS
    assert (counts.waits, waits, counts.pins) == (0, 0, 0)
    assert optimizer.report.backends == ("triton",) and optimizer._engine.plan is plan


@pytest.mark.parametrize(("shape", "most"), [((8, 32), 26), ((32, 8), 26), ((8, 8), 21)])
def test_newton_schulz_on_a_batch(shape, most):
    """Six requests normalise it, and all but two of the others are matrix products."""
    x = torch.randn(3, *shape).cuda()
    with simulator.count() as counts:
        result = NewtonSchulz(polar_express(5), 1e-7, None)(x)
    assert requests(counts) <= most and counts.waits == 0
    assert result.is_contiguous()


def test_muon_on_gpt2s_matrices():
    import targets

    optimizer = targets.muon_optimizer()
    with simulator.count() as counts:
        names, waits = targets.requests_of(optimizer)
    assert requests(counts) == len(names) <= targets.MUON_REQUESTS
    assert (counts.waits, waits, optimizer.report.backends) == (0, 0, ("triton",))
    # Release 0.1.0 kept one bucket of fp32, and set six more aside in a step.
    assert targets.scratch_of(optimizer) <= targets.MUON_SCRATCH
    assert counts.peak_bytes * targets.SHRUNK**2 <= 6 * targets.MUON_SCRATCH


def test_the_check_sees_a_wait():
    import targets

    optimizer = targets.sparse_optimizer("SGD")
    optimizer.register_step_post_hook(lambda *_: torch.ones(1, device="cuda").item())
    assert targets.requests_of(optimizer)[1] == 1


def python_calls(work):
    """With Triton's and torch's. The simulator's own stand for native code, so they and their calls are left out."""
    calls, depth = [], 0

    def profile(frame, event, _):
        nonlocal depth
        if event == "call" and (depth or frame.f_globals.get("__name__", "").startswith("simulator")):
            depth += 1
        elif event == "call":
            calls.append(frame.f_code.co_name)
        elif event == "return" and depth:
            depth -= 1

    sys.setprofile(profile)
    try:
        work()
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize("clip", [None, 1.0])
def test_a_steady_step_makes_few_python_calls_and_pins_nothing(params, clip):
    optimizer = adamw(params, clip)
    for _ in range(3):
        for param, gradient in zip(params, gradients_for(params), strict=True):
            param.grad = gradient
        with simulator.count() as counts:
            calls = python_calls(optimizer.step)
    assert len(calls) <= 70, calls
    assert counts.pins == 0
    kinds = [line[:12].strip() for line in str(optimizer._engine.plan).splitlines()]
    assert kinds == ["copy", "one call", *["kernel"] * 4, "copy"]


@pytest.mark.parametrize("mode", [{"accumulate": 4}, {"in_backward": True}], ids=str)
def test_a_stepper_pins_nothing_once_it_is_steady(params, mode):
    stepper = fs.Stepper(adamw(params, None), **mode)
    for _ in range(4):
        losses = [loss_of(params) for _ in range(mode.get("accumulate", 1))]
        with simulator.count() as counts:
            for loss in losses:
                stepper.optimize(loss)
    assert counts.pins <= 1  # for the loss, which a report reads later


def test_a_window_of_four(params):
    counts, ours = window(fs.Stepper(adamw(params, 1.0), accumulate=4), params, 4)
    assert ours <= 21
    assert (counts.waits, counts.event_waits) == (0, 1)


def test_in_backward(params):
    counts, ours = window(fs.Stepper(adamw(params, fs.clip.LaggedNorm(1.0)), in_backward=True), params, 1)
    assert ours <= 157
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
