"""`drop_nonfinite=True`: a bad micro-batch costs itself, and not the step."""

import copy
import io
import json
import math

import pytest
import torch
from twin import bits, clones, gradients_for, linear_loss, parameter, skips_quietly, through_a_file

import fusedstep as fs


def feed(stepper, params, factors, how="optimize"):
    """Micro-batch k has weight k + 1. Returns the mean gradient of the finite ones, in float64."""
    total, weight = [0] * len(params), 0
    for k, factor in enumerate(factors):
        gradients = gradients_for(params)
        gradients[-1].view(-1)[0] *= factor
        if how == "optimize":
            stepper.optimize(linear_loss(params, gradients), k + 1)
        else:
            stepper.apply_gradients(zip(gradients, params, strict=True), k + 1)
        if math.isfinite(factor):
            total, weight = [t + (k + 1) * g.double() for t, g in zip(total, gradients, strict=True)], weight + k + 1
    return [t / (weight or 1) for t in total]


@pytest.mark.parametrize("how", ["optimize", "apply_gradients"])
@pytest.mark.parametrize("factors", [(1, math.nan, 1), (math.inf, math.nan, 1), (1, 1, -math.inf), (1, 1, 1)])
def test_the_step_is_that_of_the_others(factors, how, backend, device):
    params = [parameter(3, 4, device=device), parameter(5, device=device)]
    stepper = fs.Stepper(fs.SGD(params, lr=1, backend=backend), accumulate=3, drop_nonfinite=True)
    for _ in range(2):
        before = clones(params)
        mean = feed(stepper, params, factors, how)
        assert stepper.report.dropped == tuple(k for k, factor in enumerate(factors) if factor != 1)
        assert stepper.report.applied and (how != "optimize" or math.isfinite(stepper.report.loss))
        torch.testing.assert_close(params, [(p - g).float() for p, g in zip(before, mean, strict=True)])


@skips_quietly
@pytest.mark.parametrize("accumulate", [1, 2, 3])
def test_a_window_with_only_bad_ones_is_skipped_as_ever(accumulate):
    params = [parameter(3), parameter(4)]
    before = bits(params)
    stepper = fs.Stepper(
        fs.SGD(zip("ab", params, strict=True), max_skips=2), accumulate=accumulate, drop_nonfinite=True
    )
    factors = [math.nan] * min(accumulate, 2)
    feed(stepper, params, factors)
    report = stepper.flush() or stepper.report
    assert (report.reason, report.nonfinite, report.dropped) == ("nonfinite", ("b",), (0, 1)[:accumulate])
    with pytest.raises(fs.DivergedError):
        feed(stepper, params, [math.nan] * accumulate)
    assert bits(params) == before


def test_an_overflow_still_lowers_a_dynamic_scale():
    params = [parameter(3)]
    stepper = fs.Stepper(fs.SGD(params), accumulate=2, loss_scale=fs.LossScale(init=16), drop_nonfinite=True)
    seen = []
    for factors in [(1, math.inf), (math.inf, math.inf), (1, 1), (1, 1)]:
        feed(stepper, params, factors)
        seen.append((stepper.report.applied, stepper.report.loss_scale))
    assert seen == [(True, 16), (False, 8), (True, 4), (True, 4)]


def test_sparse_gradients_are_screened():
    table = torch.nn.Embedding(4, 2, sparse=True)
    expected = table.weight.detach() - torch.tensor([[0], [1], [0], [0]])
    stepper = fs.Stepper(fs.SGD(table.parameters(), lr=1), accumulate=2, drop_nonfinite=True)
    for row, factor in enumerate([math.nan, 1]):
        stepper.optimize(factor * table(torch.tensor([row])).sum())
    assert stepper.report.dropped == (0,) and torch.equal(table.weight, expected)


@pytest.mark.parametrize("how", ["state dict", "copy"])
@pytest.mark.parametrize("factors", [(math.nan,), (1, math.nan)])
def test_a_half_filled_window_resumes_exactly(factors, how):
    params = [parameter(3)]
    stepper = fs.Stepper(fs.AdamW(params), accumulate=len(factors) + 1, drop_nonfinite=True)
    feed(stepper, params, factors)
    if how == "copy":
        twin, twins = copy.deepcopy((stepper, params))
    else:
        twins = clones(params)
        twin = fs.Stepper(fs.AdamW(twins), accumulate=len(factors) + 1, drop_nonfinite=True)
        twin.load_state_dict(through_a_file(stepper.state_dict()))
    reports = [each.optimize(own[0].sum()) for each, own in [(stepper, params), (twin, twins)]]
    assert [(report.applied, report.dropped) for report in reports] == [(True, (len(factors) - 1,))] * 2
    assert bits(params) == bits(twins)


def test_the_loggers_say_which(tmp_path):
    params, console = [parameter(3)], io.StringIO()
    loggers = [fs.loggers.Console(every=100, file=console), fs.loggers.JsonLines(tmp_path / "log")]
    stepper = fs.Stepper(fs.SGD(params), accumulate=2, drop_nonfinite=True, loggers=loggers)
    for factors in [(1, 1), (1, math.nan)]:
        feed(stepper, params, factors)
    assert "micro-batches dropped: 1" in console.getvalue()
    assert [json.loads(line).get("dropped") for line in (tmp_path / "log").read_text().splitlines()] == [None, [1]]
