"""A plan is data: it prints itself, grows by a tensor at a time, and knows every field that its programs read."""

import math
from dataclasses import dataclass

import pytest
import torch
from test_replay import python_calls
from twin import MUON, RULES, Twin, bits, clones, every_rule, gradients_for, parameter, step_with

import fusedstep as fs
from fusedstep import rules
from fusedstep.backends.items import HostCall, Kernel
from fusedstep.compiler.values import single
from fusedstep.engine.guards import checker
from fusedstep.engine.record import Recorder


def plan_of(optimizer):
    step_with(optimizer, gradients_for([p for group in optimizer.param_groups for p in group["params"]]))
    return optimizer._engine.plan


def test_adamw_is_one_native_call():
    model = torch.nn.Linear(3, 3)
    assert str(plan_of(fs.AdamW(model.named_parameters(), clip=1.0))).splitlines() == [
        "one call    numba on cpu",
        "  kernel    measure: weight and 1 more",
        "  kernel    decide",
        "  kernel    update, scalars: weight and 1 more",
        "  kernel    update: weight and 1 more",
    ]


def test_only_what_needs_the_host_is_a_host_call():
    assert plan_of(fs.Muon([parameter(3, 3)])).first_host_call() is None
    assert plan_of(fs.Adafactor([parameter(3, 3)])).first_host_call() is None
    assert "the host keeps d" in plan_of(fs.Prodigy([parameter(3)])).first_host_call().why
    on_torch = plan_of(fs.SGD([parameter(3)], backend="torch"))
    assert "torch back end" in on_torch.first_host_call().why
    assert not any(isinstance(item, Kernel) for item in on_torch.items)


def test_accumulation_is_a_plan_too():
    stepper = fs.Stepper(fs.SGD([weight := parameter(3)]), accumulate=2)
    stepper.optimize(weight.sum())
    plan = stepper._accumulator.sums._additions.popitem()[1].plan
    assert [(type(item), item.name) for item in plan.items] == [(Kernel, "add to the sums: gradient 0")]
    assert not any(isinstance(item, HostCall) for item in plan.items)


def test_a_misspelt_field_is_an_error_and_not_a_zero():
    @dataclass(frozen=True)
    class Misspelt(rules.Rule):
        def update(self, w, g, s, step):
            return w - single("los_scale") * g

    class Mine(rules.RuleOptimizer, rule=Misspelt):
        pass

    for backend in ("numba", "torch"):
        optimizer = Mine([parameter(3)], backend=backend)
        with pytest.raises(LookupError, match="'los_scale'"):
            plan_of(optimizer)
        assert not optimizer.state


@pytest.mark.parametrize("name", ["AdamW", "Lamb", "Adafactor", "Prodigy", "Muon"])
def test_a_first_gradient_extends_the_plan(name, backend, device, monkeypatch):
    recorders, start = [], Recorder.__init__
    monkeypatch.setattr(Recorder, "__init__", lambda *args: recorders.append(start(*args)))
    params = [parameter(*shape, device=device) for shape in [(4, 6), (4, 6), (5, 3), (4, 6), (5, 3), (4, 6)]]
    twin = Twin(name, params, backend, **RULES.get(name, MUON), clip=1.0)
    for chosen in ([3], [1, 3], [4], [0, 2], [3], [0, 1, 2, 3, 4, 5], [5, 2]):
        twin.step([g if k in chosen else None for k, g in enumerate(gradients_for(params))])
    assert len(recorders) == 1


@pytest.mark.parametrize("make", [fs.AdamW, fs.Adafactor, fs.Muon])
def test_idle_tensors_cost_no_python_whether_or_not_they_have_state(make):
    def calls(idle, first):
        params = [parameter(4, 4) for _ in range(idle + 3)]
        optimizer = make(params)
        step_with(optimizer, [*gradients_for(params[:-1]), None])
        chosen = [params[0], params[-1 if first else 1]]
        optimizer.zero_grad()
        for param in chosen:
            param.grad = torch.ones(4, 4)
        return python_calls(optimizer.step)

    for first in (False, True):
        calls(1, first)
        assert calls(200, first) == calls(4, first)


FORMATS = {
    "fp32": (torch.float32, {}),
    "exact": (torch.bfloat16, {}),
    "compact, bf16": (torch.float16, {"master_weights": "compact", "state_format": "bf16"}),
    "fp16, ema": (torch.float16, {"ema": 0.5}),
}


@every_rule
@pytest.mark.parametrize(("dtype", "options"), FORMATS.values(), ids=FORMATS)
def test_a_tensor_like_an_earlier_one_gets_the_same_state_as_if_it_came_alone(name, dtype, options, monkeypatch):
    start = [parameter(3, 5, dtype=dtype) for _ in range(2)]
    start += [torch.nn.Parameter(torch.randn(5, 3, dtype=dtype).t()) for _ in range(2)]
    gradients, runs = [torch.randn_like(param) for param in start], []
    for kinds in (256, 0):
        monkeypatch.setattr(checker, "_KINDS", kinds)
        optimizer = getattr(fs, name)(params := clones(start), **RULES[name], **options)
        for _ in range(2):
            step_with(optimizer, gradients)
        strides = [[array.stride() for array in optimizer.state[param].values()] for param in params]
        runs.append((bits(params), bits(optimizer.state_dict()["state"]), strides))
    assert runs[0] == runs[1]


@pytest.mark.filterwarnings("ignore:fusedstep skipped")
def test_an_idle_tensor_does_not_keep_the_norm_of_an_earlier_step(backend, device):
    params = [parameter(5, device=device), torch.nn.Parameter(torch.randn(10, device=device)[::2])]
    twin = Twin("AdamW", params, backend, **RULES["AdamW"], clip=1.0)
    twin.step()
    for bad in range(2):
        twin.step([g * (math.nan if k == bad else 1) for k, g in enumerate(gradients_for(params))])
        assert twin.step([None if k == bad else g for k, g in enumerate(gradients_for(params))]).applied


def test_a_gradient_in_memory_that_an_idle_tensor_has_left_is_found_natively_again():
    flat = torch.zeros(8)
    idle, busy = torch.nn.Parameter(flat[:4]), parameter(4)
    optimizer = fs.SGD([idle, busy], lr=1.0)
    step_with(optimizer, gradients_for([idle, busy]))
    idle.data, idle.grad, busy.grad = idle.data.clone(), None, flat[:4]
    calls = [python_calls(optimizer.step) for _ in range(4)]
    busy.grad = torch.zeros(4)
    assert calls[-1] <= python_calls(optimizer.step) + 20 < calls[1]
