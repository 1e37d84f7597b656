"""Saving and resuming: ours to ours, to and from torch.optim, by name, and by copying or pickling."""

import copy
import pickle

import pytest
import torch
from oracle import wide
from twin import (
    DTYPES,
    RULES,
    assert_near,
    bits,
    clones,
    every_rule,
    gradients_for,
    linear_loss,
    on_cpu_backends,
    parameter,
    parameters_of,
    skips_quietly,
    snapshot,
    step_with,
    through_a_file,
)

import fusedstep as fs

TORCHS = [(name, RULES[name]) for name in RULES if hasattr(torch.optim, name)]
TORCHS += [("AdamW", {"amsgrad": True}), ("SGD", {"lr": 0.1}), ("RMSprop", {"centered": True, "momentum": 0.5})]
every_class_of_torchs = pytest.mark.parametrize(("name", "options"), TORCHS)


def harmonic(step):
    return 1 / step


def mixed(real=False):
    dtypes = DTYPES.values() if real else [*DTYPES.values(), torch.complex64]
    return torch.nn.ParameterList(parameter(3, 7, dtype=dtype) for dtype in dtypes)


def train(optimizer, steps=2):
    for _ in range(steps):
        step_with(optimizer, gradients_for(parameters_of(optimizer)))
    return optimizer


def assert_same_run(first, second):
    for _ in range(2):
        gradients = gradients_for(parameters_of(first))
        assert step_with(first, gradients).lr == step_with(second, gradients).lr
    assert snapshot(first) == snapshot(second)


@on_cpu_backends
@every_rule
@pytest.mark.parametrize("order", [1, -1], ids=["model first", "optimizer first"])
def test_a_resume_is_exact_in_either_order(order, name, backend):
    def build(model, **options):
        return getattr(fs, name)(model.parameters(), **options, schedule=harmonic, ema=0.7, backend=backend)

    model, fresh = (mixed(real=name == "Adafactor") for _ in range(2))
    unbroken = train(build(model, **RULES[name]))
    saved = through_a_file([model.state_dict(), unbroken.state_dict()])
    resumed = train(build(fresh, lr=9.0), steps=1)
    for target, state in list(zip([fresh, resumed], saved, strict=True))[::order]:
        target.load_state_dict(state)
    assert_same_run(unbroken, resumed)


def test_the_lagged_norm_and_the_count_of_skips_are_saved():
    options = {"lr": 0.1, "clip": fs.clip.LaggedNorm(3.0), "max_skips": 2}
    unbroken = train(fs.SGD([parameter(9), parameter(9), parameter(9)], **options))
    nans = [torch.full((9,), torch.nan)] * 3
    with pytest.warns(RuntimeWarning):
        step_with(unbroken, nans)
    resumed, doomed = (fs.SGD(clones(parameters_of(unbroken)), **options) for _ in range(2))
    for optimizer in (resumed, doomed):
        optimizer.load_state_dict(through_a_file(unbroken.state_dict()))
    assert_same_run(unbroken, resumed)
    with pytest.raises(fs.DivergedError), pytest.warns(RuntimeWarning):
        step_with(doomed, nans)


@pytest.mark.parametrize("steps", [0, 2])
def test_a_load_copies_and_leaves_its_argument_alone(steps):
    live = train(fs.AdamW(mixed().parameters(), ema=0.5), steps)
    other, saved = train(fs.AdamW(clones(parameters_of(live)), ema=0.5), steps=3), live.state_dict()
    before = snapshot(live), bits(saved)
    other.load_state_dict(saved)
    assert snapshot(other)[1] == before[0][1]
    train(other)
    assert (snapshot(live), bits(saved)) == before


def test_the_users_own_state_survives():
    optimizer = train(fs.AdamW([parameter(3, dtype=torch.bfloat16)]))
    [weight] = parameters_of(optimizer)
    own = {"visits": torch.tensor([2**40, 1, 2]), "norms": torch.rand(5), "note": "text"}
    optimizer.state[weight].update(copy.deepcopy(own))
    optimizer.load_state_dict(through_a_file(train(optimizer).state_dict()))
    assert bits({key: train(optimizer).state[weight][key] for key in own}) == bits(own)


@every_class_of_torchs
@pytest.mark.parametrize("direction", [1, -1], ids=["from torch", "to torch"])
def test_a_run_continues_across_torch(direction, name, options):
    first, second = [getattr(torch.optim, name), getattr(fs, name)][::direction]
    params = [parameter(4, 5), parameter(3), parameter(2)]
    unbroken = first(params, **options)
    if second is torch.optim.Adagrad and torch.__version__ < "2.12":
        step_with(unbroken, gradients_for(params))  # that class needs a state for each parameter, as the docs say
    for _ in range(3):
        step_with(unbroken, [*gradients_for(params[:2]), None])
    resumed = second(clones(params), **options | {"lr": 9.0})
    resumed.load_state_dict(through_a_file(unbroken.state_dict()))
    for _ in range(3):
        gradients = gradients_for(params)
        for optimizer in (unbroken, resumed):
            step_with(optimizer, [gradient.clone() for gradient in gradients])
    for ours, theirs in zip(parameters_of(resumed), params, strict=True):
        assert_near(ours, wide(theirs), 3e-6)


@pytest.mark.parametrize("implementation", [{"foreach": True}, {"fused": True}], ids=str)
def test_a_trip_through_torchs_fast_implementations(implementation):
    params = [parameter(4, 5)]
    unbroken = train(fs.AdamW(params, **implementation, schedule=harmonic))
    theirs = torch.optim.AdamW(clones(params))
    theirs.load_state_dict(through_a_file(unbroken.state_dict()))
    theirs.param_groups[0]["lr"] /= 3
    gradients = gradients_for(params)
    step_with(unbroken, gradients)
    step_with(theirs, gradients)
    theirs.param_groups[0]["lr"] *= 3
    back = fs.AdamW(parameters_of(theirs), schedule=harmonic)
    back.load_state_dict(through_a_file(theirs.state_dict()))
    assert step_with(back, gradients).step == step_with(unbroken, gradients).step == 4
    assert_near(parameters_of(back)[0], wide(params[0]), 1e-6)


def test_torchs_sixteen_bit_moments_are_widened():
    weight = parameter(9, dtype=torch.bfloat16)
    theirs, ours = train(torch.optim.AdamW([weight])), fs.AdamW([weight])
    ours.load_state_dict(theirs.state_dict())
    assert bits(ours.state[weight]["exp_avg"]) == bits(theirs.state[weight]["exp_avg"].float())
    assert train(ours, steps=1).report.step == 3


def named(params, names):
    return [(name, params[name]) for name in names]


@pytest.mark.parametrize("saver", [fs.AdamW, torch.optim.AdamW], ids=["ours", "torch's"])
def test_named_parameters_are_matched_by_name(saver):
    params = {name: parameter(4) for name in "abcd"}
    saved = train(saver([{"params": named(params, "abc")}, {"params": named(params, "d"), "lr": 0.5}]))
    loaded = fs.AdamW([{"params": named(params, "d")}, {"params": named(params, "cab")}])
    loaded.load_state_dict(through_a_file(saved.state_dict()))
    for param in params.values():
        assert torch.equal(loaded.state[param]["exp_avg"], saved.state[param]["exp_avg"])
    assert [(g["param_names"], g["lr"]) for g in loaded.param_groups] == [(["d"], 0.5), (list("cab"), 1e-3)]
    assert list(train(loaded).report.parameters) == list("dcab")


def test_a_half_filled_window_is_matched_by_name():
    params = {name: parameter(64) for name in "ab"}
    others = dict(zip(params, clones(params.values()), strict=True))
    steppers = [fs.Stepper(fs.AdamW(named(*own)), accumulate=2) for own in [(params, "ab"), (others, "ba")]]
    first, second = gradients_for(params.values()), gradients_for(params.values())
    steppers[0].optimize(linear_loss(params.values(), first))
    steppers[1].load_state_dict(through_a_file(steppers[0].state_dict()))
    for stepper, own in zip(steppers, [params, others], strict=True):
        assert stepper.optimize(linear_loss(own.values(), second)).applied
    assert bits(params) == bits(others)


def newer(saved):
    saved["param_groups"][0]["fusedstep"]["version"] += 1
    return saved


MISFITS = {
    "shape": (lambda: train(fs.Adam([("a", parameter(4)), ("b", parameter(5))])).state_dict(), "b"),
    "transposed": (lambda: train(fs.Adam([("a", parameter(4)), ("b", parameter(3, 2))])).state_dict(), "b"),
    "torch's shape": (lambda: train(torch.optim.Adam([parameter(4), parameter(6)])).state_dict(), "b"),
    "another name": (lambda: train(fs.Adam([("a", parameter(4)), ("c", parameter(2, 3))])).state_dict(), "c"),
    "fewer": (lambda: train(fs.Adam([parameter(4)])).state_dict(), "parameters"),
    "more groups": (lambda: fs.Adam([{"params": [parameter(4)]}, {"params": [parameter(2)]}]).state_dict(), "groups"),
    "newer": (lambda: newer(train(fs.Adam([parameter(4), parameter(2, 3)])).state_dict()), "version"),
    "another rule": (lambda: train(fs.Adamax([parameter(4), parameter(2, 3)])).state_dict(), "Adamax|another"),
    "torch's other rule": (lambda: train(torch.optim.RMSprop([parameter(4), parameter(2, 3)])).state_dict(), "exp_avg"),
    "a model's": (lambda: torch.nn.Linear(2, 2).state_dict(), "state dict"),
    "a Stepper's": (lambda: fs.Stepper(fs.Adam([parameter(4), parameter(2, 3)])).state_dict(), "state dict"),
}


@pytest.mark.parametrize("misfit", MISFITS)
def test_a_checkpoint_that_does_not_fit_is_refused_with_nothing_changed(misfit):
    make, cause = MISFITS[misfit]
    optimizer = train(fs.Adam([("a", parameter(4)), ("b", parameter(2, 3))], lr=0.3))
    untouched = copy.deepcopy(optimizer)
    with pytest.raises(ValueError, match=rf"\b({cause})\b"):
        optimizer.load_state_dict(make())
    assert_same_run(optimizer, untouched)


COPIES = {"deepcopy": copy.deepcopy, "pickle": lambda value: pickle.loads(pickle.dumps(value))}
every_way_to_copy = pytest.mark.parametrize("duplicate", COPIES.values(), ids=COPIES)


@every_way_to_copy
@every_rule
@pytest.mark.parametrize("steps", [0, 2])
def test_a_copy_is_the_same_run_and_shares_nothing(steps, name, duplicate):
    options = RULES[name] | {"clip": 1.0, "schedule": harmonic, "ema": 0.5, "stats": True}
    original = train(getattr(fs, name)([parameter(9), parameter(5, dtype=torch.bfloat16)], **options), steps)
    before = snapshot(original)
    train(duplicate(original))
    assert snapshot(original) == before
    assert_same_run(original, duplicate(original))


def half_filled(dtype, calls, backend="auto", device="cpu"):
    model = torch.nn.ParameterDict({"w": parameter(9, dtype=dtype, device=device)})
    optimizer = fs.AdamW(model.parameters(), lr=0.1, clip=1.0, backend=backend)
    stepper = fs.Stepper(optimizer, accumulate=4, loss_scale=fs.LossScale(init=8, interval=1), model=model)
    for k in range(calls):
        stepper.optimize(linear_loss(model.values(), gradients_for(model.values())), weight=k + 1)
    return model, stepper


def assert_same_windows(first, second, calls):
    for _ in range(calls):
        gradients = gradients_for(first[0].values())
        reports = [stepper.optimize(linear_loss(model.values(), gradients), 3) for model, stepper in (first, second)]
        assert len({report and (report.loss, report.loss_scale, *report.parameters) for report in reports}) == 1
    assert bits([first[0].state_dict(), first[1].state_dict()]) == bits(
        [second[0].state_dict(), second[1].state_dict()]
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_resume_after_two_of_four_micro_batches(dtype, backend, device):
    model, stepper = unbroken = half_filled(dtype, 6, backend, device)
    resumed = half_filled(dtype, 1, backend, device)
    for target, state in zip(resumed, through_a_file([model.state_dict(), stepper.state_dict()]), strict=True):
        target.load_state_dict(state)
    assert_same_windows(unbroken, resumed, calls=3)


@skips_quietly
@pytest.mark.parametrize("loss_scale", [None, 2, fs.LossScale(init=2)], ids=str)
@pytest.mark.parametrize("saved_scale", [None, 64, fs.LossScale(init=64)], ids=str)
def test_a_window_saved_under_another_loss_scale_is_right_or_refused(saved_scale, loss_scale):
    weight = torch.nn.Parameter(torch.zeros(3))
    saver, loader = (fs.Stepper(fs.SGD([weight], lr=1), accumulate=2, loss_scale=s) for s in (saved_scale, loss_scale))
    saver.optimize(weight.sum())
    try:
        loader.load_state_dict(saver.state_dict())
    except ValueError as error:
        assert "scale" in str(error)
        loader = saver
    loader.optimize(weight.sum())
    assert (weight == -1).all()


@every_way_to_copy
@pytest.mark.parametrize("calls", [0, 4, 6])
def test_a_copy_of_a_stepper_is_the_same_run(calls, duplicate):
    original = half_filled(torch.float16, calls)
    assert_same_windows(original, duplicate(original), calls=4)
