"""A steady CPU step is one native call, which must notice whatever the ordinary way would."""

import copy
import gc
import math
import pickle
import signal
import sys
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from twin import RULES, Twin, bits, clones, gradients_for, parameter, skips_quietly, snapshot, step_with

import fusedstep as fs
from fusedstep.engine.engine import Engine


def steady(**options):
    params = [parameter(3, 4), parameter(4, dtype=torch.bfloat16), parameter(3, 4)]
    optimizer = fs.AdamW([{"params": params[:2], "betas": [0.8, 0.9]}, {"params": params[2:]}], clip=1.0, **options)
    for _ in range(2):
        step_with(optimizer, gradients_for(params))
    assert optimizer._engine.replay is not None
    return optimizer, params


def test_a_group_may_be_popped():
    params = [parameter(4) for _ in range(3)]
    optimizer = fs.SGD([{"params": [param]} for param in params], lr=0.1)
    for _ in range(4):
        step_with(optimizer, gradients_for(params))
    optimizer.param_groups.pop()
    before = clones(params)
    optimizer.step()
    assert [torch.equal(*pair) for pair in zip(params, before, strict=True)] == [False, False, True]


def test_it_comes_back_as_soon_after_each_evaluation():
    optimizer, params = steady(ema=0.9)
    for _ in range(6):
        for _ in range(20):
            step_with(optimizer, gradients_for(params))
        with optimizer.averaged():
            assert optimizer._engine.replay is None
        for _ in range(2):
            step_with(optimizer, gradients_for(params))
        assert optimizer._engine.replay is not None


def set_to(owner, name, value):
    setattr(owner, name, value)


def swap(entry, first, second):
    entry[first], entry[second] = entry[second], entry[first]


def swap_states(optimizer, a, b):
    optimizer.state[a], optimizer.state[b] = optimizer.state[b], optimizer.state[a]


def step_on_one(optimizer, param):
    optimizer.apply_gradients([(torch.ones_like(param), param)])


# Each takes the optimizer and its parameters, which have their gradients.
EDITS = {
    "nothing": lambda o, p: None,
    "rate": lambda o, p: o.param_groups[1].update(lr=o.param_groups[1]["lr"] * 0.5),
    "rate as a tensor": lambda o, p: o.param_groups[0].update(lr=torch.tensor(0.25)),
    "rate as a float": lambda o, p: o.param_groups[0].update(lr=0.125),
    "option": lambda o, p: o.param_groups[0].update(weight_decay=o.param_groups[0]["weight_decay"] + 0.25),
    "same option": lambda o, p: o.param_groups[0].update(eps=o.param_groups[0]["eps"] * 1.0),
    "list in place": lambda o, p: o.param_groups[0]["betas"].reverse(),
    "format": lambda o, p: o.param_groups[0].update(state_format="bf16"),
    "groups reversed": lambda o, p: o.param_groups.reverse() or o.param_groups[0].update(betas=[0.7, 0.9]),
    "params reversed": lambda o, p: o.param_groups[0]["params"].reverse(),
    "weight moved": lambda o, p: set_to(p[0], "data", p[0].data.clone()),
    "weight transposed": lambda o, p: set_to(p[0], "data", p[0].data.t().contiguous().t()),
    "moment replaced": lambda o, p: o.state[p[0]].update(exp_avg=torch.ones(3, 4)),
    "moments swapped": lambda o, p: "exp_avg" in o.state[p[2]] and swap_moments(o.state[p[2]]),
    "states swapped": lambda o, p: swap_states(o, p[0], p[2]),
    "state deleted": lambda o, p: o.state.pop(p[1], None),
    "state replaced": lambda o, p: set_to(o, "state", copy.copy(o.state)),
    "a key of the user's": lambda o, p: o.state[p[0]].update(note=torch.zeros(1)),
    "load": lambda o, p: o.load_state_dict(copy.deepcopy(o.state_dict())),
    "another step": lambda o, p: step_on_one(o, p[2]),
    "no gradient": lambda o, p: set_to(p[1], "grad", None),
    "NaN": lambda o, p: p[0].grad.fill_(math.nan),
    "gradient transposed": lambda o, p: set_to(p[0], "grad", p[0].grad.t().contiguous().t()),
    "gradient in the weight": lambda o, p: set_to(p[2], "grad", p[2].detach()),
}


def swap_moments(entry):
    entry["exp_avg"].abs_()
    swap(entry, "exp_avg", "exp_avg_sq")


def history(edits):
    torch.manual_seed(0)
    params = [parameter(3, 4), parameter(4, dtype=torch.bfloat16), parameter(3, 4)]
    groups = [{"params": params[:2], "betas": [0.8, 0.9]}, {"params": params[2:]}]
    optimizer = fs.AdamW(groups, clip=1.0, schedule=lambda step: 1 / step, ema=0.9, ema_warmup=2)
    seen = []
    for edit in (each for drawn in edits for each in ("nothing", "nothing", "nothing", drawn)):
        for param, gradient in zip(params, gradients_for(params), strict=True):
            param.grad = gradient
        EDITS[edit](optimizer, params)
        optimizer.step()
        report = optimizer.report
        seen.append((snapshot(optimizer), report.reason, report.lr, repr(report.grad_norm)))
    return seen, [param._version for param in params]


def assert_as_without_the_short_cut(edits):
    found = history(edits)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Engine, "offer_replay", lambda *_: None)
        assert history(edits) == found


@skips_quietly
@pytest.mark.parametrize("edit", EDITS)
def test_it_notices(edit):
    assert_as_without_the_short_cut([edit, "nothing"])


@skips_quietly
@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(sorted(EDITS)), min_size=2, max_size=5))
def test_it_notices_one_edit_after_another(edits):
    assert_as_without_the_short_cut(edits)


def test_it_keeps_no_state_alive_and_refuses_what_a_step_refuses():
    optimizer, params = steady(ema=0.5)
    with optimizer.averaged(torch.nn.Identity()), pytest.raises(RuntimeError, match="cannot step inside"):
        optimizer.step()
    optimizer, params = steady()
    before = snapshot(optimizer)
    with FakeTensorMode(allow_non_fake_inputs=True), pytest.raises(RuntimeError, match="FakeTensorMode"):
        optimizer.step()
    optimizer.param_groups[0]["lr"] = math.nan
    with pytest.raises(ValueError, match="invalid lr"):
        optimizer.step()
    optimizer.param_groups[0]["lr"] = 1e-3
    assert snapshot(optimizer) == before

    optimizer, params = steady()
    memory = weakref.ref(optimizer.state[params[0]]["exp_avg"].untyped_storage())
    gc.disable()
    try:
        optimizer.state.clear()
        assert memory() is None
    finally:
        gc.enable()


def test_an_unpickled_optimizer_follows_its_rate():
    """Its key "lr" is another string object, so the short cut cannot tell it from other options."""
    twin = Twin("AdamW", [parameter(5)], "auto", **RULES["AdamW"])
    twin.optimizer = pickle.loads(pickle.dumps(twin.optimizer))
    for step in range(9):
        twin.optimizer.param_groups[0]["lr"] = twin.oracle.groups[0]["lr"] = 0.1 / (1 + step // 3)
        twin.step()


def with_signal_at(moment, work):
    """Sends SIGUSR1 before the `moment`-th instruction of `work`. Returns how many instructions there were."""
    done = 0

    def count(frame, event, argument):
        nonlocal done
        frame.f_trace_opcodes = True
        if event == "opcode":
            done += 1
            if done == moment:
                signal.raise_signal(signal.SIGUSR1)
        return count

    before = sys.gettrace()
    sys.settrace(count)
    try:
        work()
    finally:
        sys.settrace(before)
    return done


@pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="this signal is POSIX's")
@pytest.mark.parametrize("handler", ["saves", "raises", "loads", "moves"])
def test_a_signal_handler_at_any_instruction_sees_a_whole_step_or_none(handler):
    start, gradients = [parameter(5)], [torch.randn(5)]

    def begin():
        optimizer = fs.AdamW(params := clones(start))
        for _ in range(2):
            step_with(optimizer, gradients)
        return optimizer, params[0]

    optimizer, weight = begin()
    saved, before = (copy.deepcopy(optimizer.state_dict()), weight.detach().clone()), snapshot(optimizer)
    instructions = with_signal_at(None, optimizer.step)
    after, seen = snapshot(optimizer), []

    def load():
        optimizer.load_state_dict(saved[0])
        weight.data.copy_(saved[1])

    actions = {
        "saves": lambda: seen.append(snapshot(optimizer)),
        "raises": lambda: 1 / 0,
        "loads": load,
        "moves": lambda: set_to(weight, "data", weight.data.clone()),
    }
    previous, endings = signal.signal(signal.SIGUSR1, lambda *_: actions[handler]()), []
    try:
        for moment in range(1, instructions):
            optimizer, weight = begin()
            try:
                with_signal_at(moment, optimizer.step)
            except ZeroDivisionError:
                assert handler == "raises"
            endings.append([before, after].index(snapshot(optimizer)))
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert set(endings) == ({0, 1} if handler in ("raises", "loads") else {1})
    assert handler != "saves" or {[before, after].index(each) for each in seen} == {0, 1}
    assert bits(gradients) == bits([weight.grad])
