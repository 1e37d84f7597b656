"""An invalid option is an error that names its value, wherever it is given."""

import math
import re
import warnings

import pytest
import torch
from twin import RULES, every_rule, parameter

import fusedstep as fs

OWN = [
    *[
        (name, key, x)
        for name in RULES
        for key in ("lr", "weight_decay")
        if key in RULES[name]
        for x in (-1, math.nan, "0.1")
    ],
    *[(name, "betas", (1.5, 0.9)) for name in ("Adam", "AdamW", "Adamax", "Lion", "NovoGrad")],
    *[(name, "eps", -1e-8) for name in ("Adam", "Adamax", "Adadelta", "Adagrad", "RMSprop", "NovoGrad")],
    ("Adam", "lr", math.inf),
    ("Adam", "betas", (1.0, 0.9)),
    ("Adam", "betas", 0.9),
    ("Adam", "amsgrad", "no"),
    ("Adam", "master_weights", "fp32"),
    ("Adam", "state_format", "int2"),
    ("SGD", "momentum", -0.5),
    ("SGD", "dampening", math.nan),
    ("Adadelta", "rho", 1.1),
    ("Adagrad", "lr_decay", -0.5),
    ("Adagrad", "initial_accumulator_value", -1),
    ("RMSprop", "alpha", -0.1),
    ("RMSprop", "momentum", -0.1),
    ("BertAdam", "warmup", 1.5),
    ("BertAdam", "t_total", -7),
    ("BertAdam", "schedule", "warmup_poly"),
    ("BertAdam", "b1", 1.0),
    ("BertAdam", "b2", -0.1),
    ("BertAdam", "e", -1e-6),
    ("BertAdam", "max_grad_norm", math.nan),
]
SHARED = [
    *[("clip", value) for value in (0, -1, math.nan, "1.0", True)],
    *[("ema", value) for value in (1, -0.1, math.nan)],
    *[("max_skips", value) for value in (0, -1, 2.5)],
    ("backend", "cuda"),
    ("schedule", 0.5),
    ("seed", 1.5),
    ("stats", "yes"),
    ("spike_guard", 6),
    ("norm_group", "world"),
]


def naming(value):
    return pytest.raises(ValueError, match=re.escape(str(value[0] if isinstance(value, tuple) else value)))


@pytest.mark.parametrize(("name", "key", "value"), OWN, ids=str)
def test_an_invalid_option_of_a_group(name, key, value):
    build = getattr(fs, name)
    with naming(value):
        build([parameter(2)], **{"lr": 0.1, key: value})
    with naming(value):
        build([{"params": [parameter(2)]}, {"params": [parameter(2)], key: value}], lr=0.1)
    optimizer = build([parameter(2)], lr=0.1)
    with naming(value):
        optimizer.add_param_group({"params": [parameter(2)], key: value})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize(("key", "value"), SHARED, ids=str)
def test_an_invalid_keyword(key, value):
    with naming(value):
        fs.AdamW([parameter(2)], **{key: value})


@pytest.mark.parametrize("kind", [fs.clip.GlobalNorm, fs.clip.PerTensorNorm, fs.clip.LaggedNorm, fs.clip.Value])
@pytest.mark.parametrize("limit", [0, -1, math.nan, None])
def test_an_invalid_clip_limit(kind, limit):
    with naming(limit):
        kind(limit)


@pytest.mark.parametrize("p", [0, -2, math.nan])
def test_an_invalid_order_of_norm(p):
    with naming(p):
        fs.clip.GlobalNorm(1, p)


@pytest.mark.parametrize(("key", "value"), [("accumulate", 0), ("accumulate", 1.5), ("loss_scale", -1)], ids=str)
def test_an_invalid_option_of_a_stepper(key, value):
    with naming(value):
        fs.Stepper(fs.SGD([parameter(2)]), **{key: value})


@pytest.mark.parametrize("weight", [-1, math.nan, math.inf])
def test_an_invalid_weight_of_a_micro_batch(weight):
    param = parameter(2)
    with naming(weight):
        fs.Stepper(fs.SGD([param])).optimize(param.sum(), weight)
    assert param.grad is None


def test_nesterov_needs_momentum_and_no_dampening():
    with pytest.raises(ValueError, match="Nesterov"):
        fs.SGD([parameter(2)], nesterov=True)
    with pytest.raises(ValueError, match="Nesterov"):
        fs.SGD([parameter(2)], momentum=0.9, dampening=0.1, nesterov=True)


@pytest.mark.parametrize("name", [name for name in RULES if "weight_decay" in RULES[name]])
def test_a_misspelt_option(name):
    with pytest.raises(TypeError, match="weight_deacy"):
        getattr(fs, name)([parameter(2)], lr=0.1, weight_deacy=0.1)
    with pytest.warns(UserWarning, match=r"weight_deacy.*weight_decay"):
        getattr(fs, name)([{"params": [parameter(2)], "weight_deacy": 0.1}], lr=0.1)


@every_rule
def test_the_users_own_keys_are_left_in_peace(name):
    own = {"name": "head", "lr_scale": 0.5, "layer_id": 3, "is_last_layer": True, "wd_mult": 1, "initial_lr": 0.1}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        optimizer = getattr(fs, name)([{"params": [parameter(2)], **own}], lr=0.1)
    assert own.items() <= optimizer.state_dict()["param_groups"][0].items()


@pytest.mark.parametrize("key", ["clip", "ema"])
def test_a_keyword_of_the_whole_optimizer_is_not_ignored_in_a_group(key):
    with pytest.raises(ValueError, match=key):
        fs.AdamW([{"params": [parameter(2)], key: 0.5}])


def test_bert_adam_does_not_clip_twice():
    with pytest.raises(ValueError, match="max_grad_norm"):
        fs.BertAdam([parameter(2)], lr=0.1, clip=1.0)


@pytest.mark.parametrize("backend", ["auto", "numba"])
def test_a_parameter_with_no_memory_is_refused(backend):
    weight = parameter(2, device="meta")
    weight.grad = torch.ones_like(weight)
    with pytest.raises((ValueError, RuntimeError), match="meta"):
        fs.SGD([weight], backend=backend).step()
