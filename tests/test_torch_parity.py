"""A class that torch also has takes torch's arguments, gives torch's results and keeps torch's state."""

import contextlib
import copy
import inspect
import re

import pytest
import torch
from oracle import Oracle, wide
from twin import RULES, assert_near, clones, gradients_for, on_cpu_backends, parameter, step_with, tolerance

import fusedstep as fs

every_shared_class = pytest.mark.parametrize("name", [name for name in RULES if hasattr(torch.optim, name)])


@pytest.fixture(scope="module")
def optim_db():
    """Importing torch's test tools freezes the flags of torch.backends, for which this context is the undo."""
    with getattr(torch.backends, "__allow_nonbracketed_mutation")():
        from torch.testing._internal.common_optimizers import optim_db
    assert not torch.backends.flags_frozen()
    return {info.name: info for info in optim_db}


@contextlib.contextmanager
def float64_scalars():
    """torch keeps NAdam's and ASGD's scalars in the default dtype."""
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def as_floats(value):
    """torch would work out its scalars in a tensor option's own fp32."""
    return (
        tuple(map(as_floats, value)) if isinstance(value, tuple) else value.item() if torch.is_tensor(value) else value
    )


@on_cpu_backends
@every_shared_class
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.complex128], ids=str)
def test_every_configuration_of_optim_db(name, dtype, backend, optim_db):
    if not optim_db[name].supports_complex and dtype.is_complex:
        params = [parameter(4, 9, dtype=dtype)]
        with pytest.raises(ValueError, match="complex"):
            step_with(getattr(fs, name)(params), gradients_for(params))
        return
    cases = optim_db[name].optim_inputs_func(device="cpu")
    assert cases
    for case in cases:
        params = [parameter(4, 9, dtype=dtype), parameter(3, dtype=dtype), parameter(dtype=dtype)]
        theirs = [
            torch.nn.Parameter(p.detach().to(torch.promote_types(dtype, torch.float64), copy=True)) for p in params
        ]
        ours = getattr(fs, name)(params, **copy.deepcopy(case.kwargs), backend=backend)
        options = {key: as_floats(value) for key, value in case.kwargs.items()}
        if name == "Adafactor" and options.get("eps", [None])[0] is None:  # which stands for the dtype's precision
            options["eps"] = torch.finfo(dtype).eps, options.get("eps", (None, 1e-3))[1]
        reference = getattr(torch.optim, name)(theirs, **options, foreach=False)
        for step in range(5):
            gradients = gradients_for(params)
            gradients[1] = None if step in (0, 3) else gradients[1]
            step_with(ours, gradients)
            with float64_scalars():
                step_with(reference, [None if g is None else g.to(theirs[0].dtype, copy=True) for g in gradients])
        for param, other in zip(params, theirs, strict=True):
            assert_near(param, wide(other), tolerance(dtype))
            state, expected = ours.state[param], reference.state.get(other, {})
            assert state.keys() == expected.keys() | {"step"}, case  # torch's SGD keeps no count
            for key, value in expected.items():
                assert_near(state[key], wide(value), tolerance(dtype))


# torch refuses these from 2.16 on. Our release 107d6d7 took them, as earlier versions of torch do, and so we go on.
STILL_TAKEN = {"SGD": {"lr": 1e-2, "dampening": 1.5}, "Rprop": {"lr": 1e-2, "step_sizes": (2.0, 1.0)}}


@pytest.mark.filterwarnings("ignore:.*(dampening|step_sizes)")
@pytest.mark.parametrize("name", STILL_TAKEN)
def test_what_only_a_later_torch_refuses_gives_torchs_result(name):
    """torch checks options only in its constructor, so it still takes these in a group."""
    options = STILL_TAKEN[name] | ({"momentum": 0.9} if name == "SGD" else {})
    params = [parameter(20, dtype=torch.float64)]
    theirs = clones(params)
    ours, reference = getattr(fs, name)(params, **options), getattr(torch.optim, name)([{"params": theirs, **options}])
    for _ in range(3):
        gradients = gradients_for(params)
        step_with(ours, gradients)
        step_with(reference, gradients)
    assert_near(params[0], wide(theirs[0]), tolerance(torch.float64))


@every_shared_class
def test_what_torch_refuses_at_construction_is_refused(name, optim_db):
    cases = optim_db[name].optim_error_inputs_func(device="cpu", dtype=torch.float32)
    # Limits of one of torch's implementations, or of its handling of tensor options, are not ours.
    invalid = [case for case in cases if re.search("Invalid|Nesterov|should be [<>]", case.error_regex)]
    invalid = [case for case in invalid if case.optimizer_error_input.kwargs != STILL_TAKEN.get(name)]
    assert invalid
    for case in invalid:
        given = case.optimizer_error_input
        with pytest.raises(case.error_type):
            getattr(fs, name)(given.params or [parameter(2)], **given.kwargs)


@every_shared_class
def test_the_signature_and_defaults_are_torchs(name):
    ours, theirs = (inspect.signature(getattr(module, name)).parameters.values() for module in (fs, torch.optim))
    shape = [(p.name, p.kind, p.default) for p in theirs]
    assert [(p.name, p.kind, p.default) for p in ours][: len(shape)] == shape
    ours, theirs = (getattr(module, name)([parameter(2)]) for module in (fs, torch.optim))
    assert isinstance(ours, torch.optim.Optimizer)
    assert theirs.defaults.items() <= ours.defaults.items()


@every_shared_class
@pytest.mark.parametrize("flag", ["foreach", "fused", "capturable"])
def test_flags_that_choose_an_implementation_change_nothing(name, flag):
    params = [parameter(20)]
    if flag != "capturable" and flag not in inspect.signature(getattr(torch.optim, name)).parameters:
        with pytest.raises(TypeError, match=flag):
            getattr(fs, name)(params, **{flag: True})
        return
    others, gradients = clones(params), gradients_for(params)
    step_with(getattr(fs, name)(params, **{flag: True}), gradients)
    step_with(getattr(fs, name)(others), gradients)
    assert torch.equal(params[0], others[0])


@every_shared_class
def test_differentiable_is_refused(name):
    with pytest.raises(TypeError if name == "Adafactor" else ValueError, match="differentiable"):
        getattr(fs, name)([parameter(2)], differentiable=True)


@every_shared_class
@pytest.mark.parametrize("p", [1, 2, float("inf")])
def test_the_oracle_agrees_with_torch(name, p):
    params = [parameter(4, 9, dtype=torch.float64), parameter(3, dtype=torch.float64)]
    reference = getattr(torch.optim, name)(params, **RULES[name], foreach=False)
    oracle = Oracle(name, params, **RULES[name], clip=("global", 1.0, p))
    for _ in range(4):
        gradients = gradients_for(params)
        oracle.step(gradients)
        for param, gradient in zip(params, gradients, strict=True):
            param.grad = gradient
        torch.nn.utils.clip_grad_norm_(params, 1.0, p)
        with float64_scalars():
            reference.step()
    for param, expected in zip(params, oracle.weights, strict=True):
        assert_near(param, expected, 1e-12)
