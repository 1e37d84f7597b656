"""SOAP against recorded runs of the original and against the oracle.

The contract test has its formats and back ends.
"""

import json
import pickle
from pathlib import Path

import pytest
import torch
from oracle import Oracle
from torch import nn
from twin import SOAP, Twin, clones, gradients_for, parameter, snapshot, step_with

import fusedstep as fs

RUNS = json.loads((Path(__file__).parent / "data" / "soap-trajectories.json").read_text(encoding="utf-8"))


def tensors(flats):
    return [torch.tensor(flat).view(shape) for flat, shape in zip(flats, RUNS["shapes"], strict=True)]


@pytest.mark.parametrize("case", RUNS["cases"], ids=lambda case: case["name"])
def test_it_follows_the_original(case):
    params = [nn.Parameter(weight) for weight in tensors(RUNS["weights"])]
    optimizer, oracle = fs.SOAP(params, **case["options"]), Oracle("SOAP", params, **case["options"])
    for step, gradients in enumerate(map(tensors, RUNS["gradients"]), 1):
        step_with(optimizer, gradients)
        oracle.step(gradients)
        if step == 1:
            torch.testing.assert_close(params, tensors(RUNS["weights"]), rtol=0, atol=0)
        if step % 4 == 0:
            for found in (params, [weight.float() for weight in oracle.weights]):
                torch.testing.assert_close(found, tensors(case["expected"][step // 4 - 1]), rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("options", "shapes"),
    [
        ({"merge_dims": True, "max_precond_dim": 6}, [(2, 3, 7, 5), (9, 2, 2)]),
        ({"merge_dims": True, "max_precond_dim": 6, "data_format": "channels_last"}, [(2, 7, 5, 3)]),
        ({"precondition_1d": True, "max_precond_dim": 2}, [(2,), (3,)]),
        ({"batched": True}, [(3, 4, 4), (3, 4, 4)]),
    ],
)
def test_the_ways_to_take_a_tensor_apart(options, shapes):
    group = {"params": [parameter(*shape, dtype=torch.float64) for shape in shapes]} | options
    twin = Twin("SOAP", [group], "auto", **SOAP)
    for step in range(6):  # the first tensor falls behind, so the two are not refreshed in the same steps
        twin.step([None if (k, step) == (0, 1) and shapes[1:] else g for k, g in enumerate(gradients_for(twin.params))])


def test_it_goes_on_from_a_checkpoint_of_the_original():
    params = [parameter(4, 9, dtype=torch.float64), parameter(5, dtype=torch.float64)]
    oracle = Oracle("SOAP", params, **SOAP)
    for _ in range(4):
        oracle.step(gradients_for(params))
    state = {}
    for k, (param, own) in enumerate(zip(params, oracle.state, strict=True)):
        param.data = oracle.weights[k].clone()
        state[k] = {stem: [own.get(f"_{stem}{d}", []) for d in range(param.dim())] for stem in ("GG", "Q")}
        state[k] |= {"step": 3, "exp_avg": own["_m"], "exp_avg_sq": own["_v"], "shampoo_beta": SOAP["betas"][1]}
        state[k]["precondition_frequency"] = SOAP["precondition_frequency"]
    group = {"shampoo_beta": -1, "merge_dims": False, "precondition_1d": False, "normalize_grads": False}
    group |= SOAP | {"correct_bias": True, "precondition_frequency": 1000, "params": [0, 1]}
    optimizer = fs.SOAP(params)
    optimizer.load_state_dict({"state": state, "param_groups": [group]})
    for _ in range(3):
        oracle.step(gradients := gradients_for(params))
        step_with(optimizer, gradients)
    torch.testing.assert_close([param.detach() for param in params], oracle.weights, rtol=0, atol=1e-12)


def test_eigh_is_tried_again_in_float64_and_a_failed_refresh_changes_nothing(monkeypatch):
    def fail(x, original=torch.linalg.eigh):
        if x.dtype is torch.float32:
            raise torch.linalg.LinAlgError("it did not converge")
        return original(x)

    params = [parameter(4, 4), parameter(3)]
    optimizer, other = (fs.SOAP(each, **SOAP) for each in (params, clones(params)))
    steps = [gradients_for(params) for _ in range(3)]
    for gradients in steps:
        step_with(other, gradients)
    monkeypatch.setattr(torch.linalg, "eigh", fail)
    for gradients in steps[:2]:
        step_with(optimizer, gradients)
    before = snapshot(optimizer)
    with monkeypatch.context() as patch, pytest.raises(torch.linalg.LinAlgError):
        patch.setattr(torch.linalg, "qr", fail)
        step_with(optimizer, steps[2])
    assert snapshot(optimizer) == before
    step_with(optimizer, steps[2])
    torch.testing.assert_close(params, other.param_groups[0]["params"], rtol=0, atol=1e-5)


def test_a_gradient_too_large_for_a_factor_is_skipped():
    optimizer = fs.SOAP([parameter(4, 4)])
    with pytest.warns(RuntimeWarning, match="skipped"):
        assert step_with(optimizer, [torch.full((4, 4), 1e20)]).reason == "nonfinite"


def test_for_model_gives_no_table_a_factor():
    model = nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 16), nn.Linear(16, 50))
    for optimizer in (fs.SOAP.for_model(model, embedding_lr=0.1), fs.from_spec(model, "soap,embedding_lr=0.1")):
        assert [name for name, rule in optimizer.routing.items() if rule == "soap"] == ["1.weight"]
        model(torch.arange(4)).sum().backward()
        optimizer.step()
        assert ["GG0" in optimizer.state[param] for param in model.parameters()] == [False, True, False, False, False]
        assert fs.estimate(model, "soap").state == sum(x.nbytes for s in optimizer.state.values() for x in s.values())
    assert pickle.loads(pickle.dumps(optimizer)).routing == optimizer.routing
    assert fs.from_spec(model, "soap,overrides[2.weight]=soap").routing["2.weight"] == "soap"
