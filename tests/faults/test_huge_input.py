"""Input of absurd size gets a short refusal, before any work that grows with it."""

import pytest
import torch
from twin import parameter, snapshot, step_with

import fusedstep as fs

HUGE = 10**5000


def assert_refused(work, cause):
    with pytest.raises(ValueError, match=cause) as refusal:
        work()
    assert len(str(refusal.value)) < 1000


SPECS = {
    "a rate": ("adam,lr=" + "9" * 400, "lr: a number of about 400 digits"),
    "a whole number": ("adam_cosine,warmup_updates=" + "9" * 400, "warmup_updates.*at most 1e\\+300"),
    "a count of parts": ("muon,split=1e30", "at most 65,536 parts"),
    "a start": ("adagrad,initial_accumulator_value=1e300", "too large for its dtype"),
    "a name": ("a" * 5_000_000, "limit is 4,096"),
    "many items": ("adam" + "," * 5_000_000, "limit is 4,096"),
    "a key": ("adam," + "k" * 4000 + "=1", "unknown adam option"),
    "a word": ("adam,lr=" + "x" * 4000, "not a number"),
}


@pytest.mark.parametrize(("spec", "cause"), SPECS.values(), ids=SPECS)
def test_a_spec(spec, cause):
    assert_refused(lambda: step_with(fs.from_spec([parameter(1, 1)], spec), [torch.ones(1, 1)]), cause)


@pytest.mark.parametrize("key", ["lr", "betas", "amsgrad", "clip", "seed", "ema", "backend", "schedule", "spike_guard"])
def test_an_option(key):
    for value in (HUGE, "x" * 10**6):
        assert_refused(lambda value=value: fs.Adam([parameter(1)], **{key: value}), "invalid")


def nest(depth, width=1):
    value = []
    for _ in range(depth):
        value = [value] * width
    return value


DAMAGES = {
    "a rate": lambda group: group.update(lr=HUGE),
    "a step": lambda group: group["fusedstep"].update(step=HUGE),
    "a version": lambda group: group["fusedstep"].update(version=HUGE),
    "a history": lambda group: group["fusedstep"].update(accepted="1 " * 10**7),
    "a deep nest": lambda group: group.update(mine=nest(100_000)),
    "a wide nest": lambda group: group.update(lr=nest(60, 2)),
    "a nest for a name": lambda group: group.update(param_names=[nest(60, 2)]),
}


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_a_checkpoint(damage):
    optimizer = fs.Adam([("a", parameter(1))])
    saved, before = optimizer.state_dict(), snapshot(optimizer)
    damage(saved["param_groups"][0])
    assert_refused(lambda: optimizer.load_state_dict(saved), "invalid|cannot be copied|no names")
    assert snapshot(optimizer) == before
