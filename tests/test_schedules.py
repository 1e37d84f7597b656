import copy
import dataclasses
import io
import math
import pickle
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch.optim.lr_scheduler import LambdaLR

import fusedstep as fs
from fusedstep.schedules import (
    CosineRestarts,
    PiecewiseConstant,
    Ramp,
    WarmupConstant,
    WarmupCosine,
    WarmupExponential,
    WarmupLinear,
    WarmupRsqrt,
    WarmupStableDecay,
)


def restarts(warmup, period, mult, shrink, floor):
    """Walks through the cycles in exact arithmetic."""

    def factor(k):
        if k < warmup:
            return k / warmup
        left, length, height = Fraction(k - warmup), Fraction(period), 1.0
        while left >= length:
            left, length, height = left - length, length * Fraction(mult), height * shrink
        return height * (floor + (1 - floor) * (1 + math.cos(math.pi * left / length)) / 2)

    return factor


def halve_odd_steps(step):
    return [1.0, 0.5][step % 2]


FORMULAS = [
    (WarmupRsqrt(8), lambda k: 1 / 8 + 7 / 8 * k / 8 if k <= 8 else (8 / k) ** 0.5),
    (WarmupRsqrt(8, start=0, power=0.3), lambda k: k / 8 if k <= 8 else (8 / k) ** 0.3),
    (WarmupRsqrt(0), lambda k: k**-0.5 if k else 1),
    (WarmupExponential(10, 30, 90, 4), lambda k: min(1 + 3 * k / 10, 4, 4 * 8 ** ((30 - k) / 60))),
    (WarmupExponential(50, 5, 90, 2), lambda k: min(1 + k / 50, 2, 2 * 4 ** ((5 - k) / 85))),
    (WarmupExponential(0, 30, 90, 4), lambda k: min(4, 4 * 8 ** ((30 - k) / 60))),
    (PiecewiseConstant([4, 15], [1, 0.5, 0.1]), lambda k: 1 if k <= 4 else 0.5 if k <= 15 else 0.1),
    (PiecewiseConstant([], [0.3]), lambda k: 0.3),
    (WarmupConstant(7), lambda k: min(1, k / 7)),
    (WarmupConstant(0), lambda k: 1),
    (Ramp(0.5, 2, 30), lambda k: min(0.5 + k / 20, 2)),
    (WarmupLinear(10, 100, 0.2), lambda k: np.interp(k, [0, 10, 100], [0, 1, 0.2])),
    (WarmupLinear(0, 100), lambda k: max(1 - k / 100, 0)),
    (WarmupLinear(10, 10), lambda k: k / 10 if k <= 10 else 0),
    (
        WarmupCosine(10, 100, 0.2),
        lambda k: k / 10 if k < 10 else 0.2 + 0.4 * (1 + math.cos(math.pi * min((k - 10) / 90, 1))),
    ),
    (WarmupStableDecay(10, 100, 30, 0.1), lambda k: np.interp(k, [0, 10, 70, 100], [0, 1, 1, 0.1])),
    (WarmupStableDecay(0, 100, 0), lambda k: k <= 100),
    (CosineRestarts(5, 20), restarts(5, 20, 1, 1, 0)),
    (CosineRestarts(0, 3, 2, 0.5, 0.1), restarts(0, 3, 2, 0.5, 0.1)),
    (CosineRestarts(2, 1, 3, 0.9), restarts(2, 1, 3, 0.9, 0)),  # log(243) / log(3) is under 5
    (CosineRestarts(4, 10, 1.1, 0.9), restarts(4, 10, "1.1", 0.9, 0)),
    (WarmupConstant(4) * PiecewiseConstant([9], [1, 0.1]), lambda k: min(1, k / 4) * (1 if k <= 9 else 0.1)),
    (2 * WarmupConstant(4) * 0.25, lambda k: min(1, k / 4) / 2),
    (np.float32(2) * WarmupConstant(4), lambda k: min(1, k / 4) * 2),
    (halve_odd_steps * (WarmupConstant(4) * halve_odd_steps), lambda k: min(1, k / 4) * halve_odd_steps(k) ** 2),
]
IDS = [repr(schedule).split("<")[0] for schedule, _ in FORMULAS]
each_schedule = pytest.mark.parametrize("schedule", [schedule for schedule, _ in FORMULAS], ids=IDS)


@pytest.mark.parametrize(("schedule", "formula"), FORMULAS, ids=IDS)
def test_follows_its_formula(schedule, formula):
    assert [schedule(k) for k in range(400)] == pytest.approx([float(formula(k)) for k in range(400)], abs=1e-7)


@each_schedule
def test_is_a_finite_float_at_any_step(schedule):
    for step in (0, 1, 10**6, 10**12, np.int64(3), torch.tensor(3)):
        assert type(schedule(step)) is float
        assert 0 <= schedule(step) < math.inf


def test_a_late_short_decay_does_not_overflow():
    assert WarmupExponential(10, 10**6, 10**6 + 1, 8)(20) == 8


@each_schedule
def test_is_an_immutable_value(schedule):
    for twin in (pickle.loads(pickle.dumps(schedule)), copy.deepcopy(schedule)):
        assert twin == schedule
        assert hash(twin) == hash(schedule)
        assert twin(11) == schedule(11)
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(schedule, dataclasses.fields(schedule)[0].name, 1)


def test_lists_are_copied_and_arrays_will_do():
    boundaries = [3]
    schedule = PiecewiseConstant(boundaries, np.array([1.0, 0.5]))
    boundaries[0] = 100
    assert schedule(4) == 0.5


@each_schedule
def test_lambda_lr_resumes_from_a_weights_only_checkpoint(schedule):
    def build():
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
        return optimizer, LambdaLR(optimizer, schedule)

    def rates(optimizer, scheduler, steps):
        for _ in range(steps):
            yield optimizer.param_groups[0]["lr"]
            optimizer.step()
            scheduler.step()

    first, second, file = build(), build(), io.BytesIO()
    seen = list(rates(*first, 6))
    torch.save([part.state_dict() for part in first], file)
    for part, saved in zip(second, torch.load(io.BytesIO(file.getvalue()), weights_only=True), strict=True):
        part.load_state_dict(saved)
    assert seen + list(rates(*second, 6)) == [0.5 * schedule(k) for k in range(12)]


def test_an_optimizer_starts_at_step_one():
    weight = torch.zeros(1, requires_grad=True)
    optimizer = fs.SGD([weight], lr=2.0, schedule=WarmupConstant(4) * (lambda step: 0.5))
    assert [optimizer.apply_gradients([(torch.ones(1), weight)]).lr for _ in range(2)] == [(0.25,), (0.5,)]
    assert weight.item() == -0.75


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: WarmupConstant(-1), "warmup: -1"),
        (lambda: WarmupCosine(0.1, 1000), "warmup: 0.1"),
        (lambda: WarmupCosine(100, 10), "total: 10"),
        (lambda: WarmupLinear(0, 0), "total: 0"),
        (lambda: WarmupLinear(1, 10, floor=2), "floor: 2"),
        (lambda: WarmupRsqrt(4, start=math.nan), "start: nan"),
        (lambda: WarmupRsqrt(4, power=-1), "power: -1"),
        (lambda: WarmupExponential(4, 8, 8, 2), "end_decay: 8"),
        (lambda: WarmupExponential(4, 8, 9, 0), "replicas: 0"),
        (lambda: WarmupStableDecay(10, 20, 11), "decay=11"),
        (lambda: CosineRestarts(0, 0), "period: 0"),
        (lambda: CosineRestarts(0, 5, period_mult=0.5), "period_mult: 0.5"),
        (lambda: PiecewiseConstant([5, 5], [1, 1, 1]), "must increase"),
        (lambda: PiecewiseConstant([5], [1]), "one more"),
        (lambda: PiecewiseConstant(5, [1, 1]), "boundaries: 5"),
        (lambda: PiecewiseConstant([5], [1, -1]), "factor: -1"),
        (lambda: WarmupConstant(1) * -2, "factor: -2"),
        (lambda: WarmupConstant(1)(-1), "step: -1"),
    ],
)
def test_a_bad_value_is_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize("other", [None, "2", WarmupConstant])
def test_only_numbers_and_functions_multiply(other):
    with pytest.raises(TypeError):
        WarmupConstant(1) * other
