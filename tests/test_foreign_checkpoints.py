"""Runs that bitsandbytes, torchao and apex began go on here. tests/data/foreign has files that the first two wrote."""

import copy
from pathlib import Path

import pytest
import torch
from data.foreign.write import ENDS_AT, OPTIONS, SAVED_AT, train

import fusedstep as fs

FILES = ["bitsandbytes-32bit", "bitsandbytes-8bit", "torchao-8bit", "torchao-4bit"]
NEST = "__bnb_optimizer_quant_state__"


def stand_in(name):
    """Opening torchao's files takes its classes. Like those, this one has attributes and no elements of its own."""

    def refuse(cls, function, *_):
        raise NotImplementedError(function)

    return type(name, (torch.Tensor,), {"__torch_dispatch__": classmethod(refuse)})


def read(name):
    classes = [(stand_in(f"OptimState{k}bit"), f"torchao.optim.subclass_{k}bit.OptimState{k}bit") for k in (4, 8)]
    with torch.serialization.safe_globals(classes):
        saved = torch.load(Path(__file__).parent / "data" / "foreign" / f"{name}.pt", weights_only=True)
    return saved, [weight.clone().requires_grad_() for weight in saved["weights"]]


@pytest.mark.parametrize("name", FILES)
def test_a_run_goes_on(name):
    saved, params = read(name)
    optimizer = fs.AdamW(params)
    optimizer.load_state_dict(saved["optimizer"])
    for param, moments in zip(params, saved["moments"], strict=True):
        assert optimizer.state[param].keys() == {"step", "exp_avg", "exp_avg_sq"}
        found = [optimizer.state[param][key].flatten()[::13] for key in ("exp_avg", "exp_avg_sq")]
        torch.testing.assert_close(found, moments, rtol=1e-6, atol=0)

    twins = [param.detach().clone().requires_grad_() for param in params]
    reference = torch.optim.AdamW(twins, **OPTIONS)
    reference.state.update(zip(twins, copy.deepcopy(list(optimizer.state_dict()["state"].values())), strict=True))
    train(params, optimizer, range(SAVED_AT, ENDS_AT))
    train(twins, reference, range(SAVED_AT, ENDS_AT))
    assert optimizer.report.step == ENDS_AT
    torch.testing.assert_close(params, twins, rtol=0, atol=1e-6)
    # The library rounds its moments again at every step, so only its fp32 tensors can be matched closely.
    torch.testing.assert_close(params[1], saved["later"][1], rtol=0, atol=1e-6)
    share = (params[0] - saved["later"][0]).norm() / (saved["weights"][0] - saved["later"][0]).norm()
    assert share < {"32bit": 1e-5, "8bit": 0.03, "4bit": 0.15}[name.partition("-")[2]]


@pytest.mark.parametrize("name", FILES[1:])
def test_low_bit_state_stays_low_bit(name):
    saved, params = read(name)
    optimizer = fs.AdamW(params, state_format="int8")
    optimizer.load_state_dict(saved["optimizer"])
    train(params, optimizer, range(SAVED_AT, ENDS_AT))
    assert "exp_avg" not in optimizer.state[params[0]]
    assert (params[0] - saved["later"][0]).norm() < 0.2 * (saved["weights"][0] - saved["later"][0]).norm()


def test_bitsandbytes_older_layout_and_its_decoupled_adam():
    saved, params = read("bitsandbytes-32bit")
    for entry in saved["optimizer"]["state"].values():
        entry.update(entry.pop(NEST))
    optimizer = fs.Adam(params)
    optimizer.load_state_dict(saved["optimizer"])
    train(params, optimizer, range(SAVED_AT, ENDS_AT))
    torch.testing.assert_close(params, saved["later"], rtol=0, atol=1e-6)


def as_apex(count=int, **options):
    """apex needs CUDA, so this is torch's state in the layout of its FusedAdam."""
    params = [torch.ones(3, 4, requires_grad=True)]
    reference = torch.optim.AdamW(params, **OPTIONS)
    train(params, reference, range(SAVED_AT))
    entry = {key: reference.state[params[0]][key].clone() for key in ("exp_avg", "exp_avg_sq")}
    group = OPTIONS | {"bias_correction": True, "step": count(SAVED_AT), "params": [0]} | options
    return {"state": {0: entry}, "param_groups": [group]}, params, reference


@pytest.mark.parametrize("count", [int, lambda step: torch.tensor([step], dtype=torch.int32)])
def test_a_count_in_the_group(count):
    saved, twins, reference = as_apex(count)
    params, before = [twins[0].detach().clone().requires_grad_()], copy.deepcopy(saved)
    optimizer = fs.AdamW(params)
    optimizer.load_state_dict(saved)
    train(params, optimizer, range(SAVED_AT, ENDS_AT))
    train(twins, reference, range(SAVED_AT, ENDS_AT))
    torch.testing.assert_close(params, twins, rtol=0, atol=1e-6)
    torch.testing.assert_close(saved, before, rtol=0, atol=0)
    assert optimizer.report.step == ENDS_AT and "step" not in optimizer.param_groups[0]


@pytest.mark.parametrize("option", [{"bias_correction": False}, {"grad_averaging": True}, {"step": -1}])
def test_what_adamw_cannot_go_on_with_is_refused(option):
    saved, params, _ = as_apex(**option)
    with pytest.raises(ValueError, match=next(iter(option))):
        fs.AdamW(params).load_state_dict(saved)


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize(
    ("name", "rule"),
    [("Lamb", "LAMB"), ("Adan", "Adan"), ("Adopt", "ADOPT"), ("AdamP", "AdamP"), ("Prodigy", "Prodigy")],
)
def test_another_rule_with_adams_keys_is_refused_by_name(timm, name, rule, groups):
    params = [torch.ones(3, 4, requires_grad=True) for _ in range(groups)]
    library = pytest.importorskip("prodigyopt") if name == "Prodigy" else timm.optim
    theirs = getattr(library, name)([{"params": [param]} for param in params])
    train(params, theirs, range(2))
    optimizer = fs.AdamW(params, lr=0.5)
    with pytest.raises(ValueError, match=f"the checkpoint .*{rule}"):
        optimizer.load_state_dict(theirs.state_dict())
    assert not optimizer.state and optimizer.param_groups[0]["lr"] == 0.5


def test_timms_corrected_decay_keeps_its_reference_rate(timm):
    twins = [torch.ones(3, 4, requires_grad=True)]
    theirs = timm.optim.Lamb(twins, lr=0.1, weight_decay=0.5, decoupled_decay=True, corrected_weight_decay=True)
    theirs.param_groups[0]["lr"] = 0.05
    train(twins, theirs, range(SAVED_AT))
    optimizer = fs.Lamb(params := [twins[0].detach().clone().requires_grad_()])
    optimizer.load_state_dict(theirs.state_dict())
    train(params, optimizer, range(SAVED_AT, ENDS_AT))
    train(twins, theirs, range(SAVED_AT, ENDS_AT))
    torch.testing.assert_close(params, twins, rtol=0, atol=1e-6)
    with pytest.raises(ValueError, match="trained with corrected_weight_decay=True"):
        fs.AdamW(params).load_state_dict(timm.optim.AdamWLegacy(twins, corrected_weight_decay=True).state_dict())


def test_torchaos_adam_goes_on_with_coupled_decay_in_adam():
    """Its file is that of its AdamW: only the class knows the difference."""
    saved, params = read("torchao-8bit")
    optimizer = fs.Adam(params)
    optimizer.load_state_dict(saved["optimizer"])
    twins = [param.detach().clone().requires_grad_() for param in params]
    reference = torch.optim.Adam(twins, **OPTIONS)
    reference.state.update(zip(twins, copy.deepcopy(list(optimizer.state_dict()["state"].values())), strict=True))
    train(params, optimizer, range(SAVED_AT, ENDS_AT))
    train(twins, reference, range(SAVED_AT, ENDS_AT))
    torch.testing.assert_close(params, twins, rtol=0, atol=1e-6)


def rename(entry):
    entry.update(m=entry.pop(NEST)["state1"])


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("bitsandbytes-lion", lambda entry: None),
        ("bitsandbytes-32bit", rename),
        ("bitsandbytes-8bit", lambda entry: entry[NEST].update(max1=entry[NEST].pop("absmax1"))),
        ("bitsandbytes-8bit", lambda entry: entry[NEST].update(absmax2=torch.ones(5))),
        ("bitsandbytes-8bit", lambda entry: entry[NEST].update(qmap1=torch.ones(5))),
        ("bitsandbytes-8bit", lambda entry: entry[NEST].update(state1=entry[NEST]["state1"].T)),
        ("bitsandbytes-8bit", lambda entry: entry.update({NEST: 3})),
        ("torchao-8bit", lambda entry: setattr(entry["exp_avg"], "__class__", stand_in("OptimStateFp8"))),
        ("torchao-4bit", lambda entry: setattr(entry["exp_avg"], "codes", entry["exp_avg"].codes[:7])),
        ("torchao-4bit", lambda entry: delattr(entry["exp_avg_sq"], "scale")),
    ],
)
def test_an_unknown_format_is_refused_as_such(name, edit):
    saved, params = read(name)
    edit(saved["optimizer"]["state"][0])
    optimizer = fs.AdamW(params, lr=0.5)
    with pytest.raises(ValueError, match=r"group0\.0 .*a format that fusedstep does not know"):
        optimizer.load_state_dict(saved["optimizer"])
    assert not optimizer.state and optimizer.param_groups[0]["lr"] == 0.5
