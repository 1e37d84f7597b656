"""The options of torch's `get_state_dict` and `set_state_dict`, and `load_distributed`, in one process."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from twin import bits, gradients_for, parameters_of, snapshot, step_with

import fusedstep as fs

FULL, FLAT = StateDictOptions(full_state_dict=True), StateDictOptions(flatten_optimizer_state_dict=True)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def layers(*indices):
    """The even ones are large enough for 8-bit state, and only they have a bias."""
    return nn.ModuleDict({f"l{k}": nn.Linear(8, 8, bias=False) if k % 2 else nn.Linear(64, 64) for k in indices})


def trained(optimizer):
    for _ in range(2):
        step_with(optimizer, gradients_for(parameters_of(optimizer)))
    optimizer.zero_grad()
    return optimizer


def saved_by(model, optimizer, options=None):
    return copy.deepcopy(get_optimizer_state_dict(model, optimizer, options=options))


def state_of(model, optimizer):
    return {name: bits(optimizer.state[param]) for name, param in model.named_parameters()}


@pytest.mark.parametrize("keywords", [{}, {"state_format": "int8"}, {"state_format": "int4"}, {"ema": 0.9}], ids=str)
def test_torchs_full_state_dict_loads_as_its_plain_one(keywords):
    model = layers(0, 1)
    theirs = trained(torch.optim.AdamW(model.parameters()))
    direct, ours = (fs.AdamW(model.parameters(), **keywords) for _ in range(2))
    direct.load_state_dict(theirs.state_dict())
    set_optimizer_state_dict(model, ours, saved_by(model, theirs, FULL), options=FULL)
    assert state_of(model, ours) == state_of(model, direct)
    assert trained(ours).report.step == 4


@pytest.mark.parametrize("options", [FULL, None], ids=["full", "sharded"])
def test_an_empty_group(options):
    def build(**empty):
        return fs.AdamW([{"params": model.parameters()}, {"params": [], **empty}])

    model = layers(0)
    optimizer, resumed = trained(build(lr=0.5)), build()
    set_optimizer_state_dict(model, resumed, saved_by(model, optimizer, options), options=options)
    assert snapshot(resumed) == snapshot(optimizer)


BUILDERS = {
    "unnamed": lambda model: fs.AdamW(model.parameters(), state_format="int8", ema=0.9),
    "named": lambda model: fs.AdamW(model.named_parameters(), state_format="int8"),
    "routed": lambda model: fs.Muon.for_model(model, overrides={"*.weight": "muon"}),
}


@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
@pytest.mark.parametrize("after", [(0, 1, 2, 3), (1, 2), (3,)], ids=str)
def test_a_pipeline_resumes_with_other_stages(after, build):
    saved, expected = {}, {}
    for stage in (layers(0, 1), layers(2, 3)):
        optimizer = trained(build(stage))
        saved |= saved_by(stage, optimizer, FLAT)
        expected |= state_of(stage, optimizer)
    resumed = build(stage := layers(*after))
    groups = [list(group["params"]) for group in resumed.param_groups]
    set_optimizer_state_dict(stage, resumed, saved, options=FLAT)
    assert state_of(stage, resumed) == {name: expected[name] for name, _ in stage.named_parameters()}
    assert bits([group["params"] for group in resumed.param_groups]) == bits(groups)
    assert trained(resumed).report.step == 4


def test_parameters_in_another_order():
    model = layers(0, 1)
    optimizer = trained(fs.AdamW(model.parameters(), state_format="int8"))
    resumed = fs.AdamW(list(model.parameters())[::-1], state_format="int8")
    set_optimizer_state_dict(model, resumed, saved_by(model, optimizer))
    assert state_of(model, resumed) == state_of(model, optimizer)


@pytest.mark.parametrize("options", [FULL, FLAT, None], ids=["full", "flattened", "sharded"])
def test_the_template_does_not_hide_a_missing_array(options):
    model = layers(0)
    saved = saved_by(model, trained(fs.AdamW(model.parameters())), options)
    if options is FLAT:
        del saved["state.l0.bias.exp_avg"]
    else:
        del saved["state"]["l0.bias"]["exp_avg"]
    with pytest.raises(ValueError, match="lacks exp_avg"):
        set_optimizer_state_dict(model, fs.AdamW(model.parameters()), saved, options=options)


@pytest.mark.parametrize("form", ["named", "flattened", "numbered"])
def test_a_folder_loads_into_another_format(form, tmp_path):
    model = layers(0, 1)
    optimizer = trained(fs.AdamW(model.parameters(), lr=0.5, betas=(0.5, 0.6)))
    options = FLAT if form == "flattened" else None
    saved = optimizer.state_dict() if form == "numbered" else saved_by(model, optimizer, options)
    dcp.save({"model": model, "run": {"optimizer": saved}}, checkpoint_id=tmp_path)
    direct, resumed = (fs.AdamW(model.parameters(), state_format="int8") for _ in range(2))
    direct.load_state_dict(optimizer.state_dict())
    resumed.load_distributed(model, tmp_path)
    assert snapshot(resumed) == snapshot(direct)


def test_a_folder_that_does_not_say_which_optimizer_is_refused(tmp_path):
    model = layers(1)
    slow, fast, resumed = (trained(fs.AdamW(model.parameters(), lr=rate)) for rate in (0.1, 0.2, 0.3))
    dcp.save({"slow": saved_by(model, slow), "fast": saved_by(model, fast)}, checkpoint_id=tmp_path / "two")
    dcp.save({"model": model}, checkpoint_id=tmp_path / "none")
    for folder, message in [("two", r"\['fast', 'slow'\] as key="), ("none", "no optimizer"), ("lost", "is no folder")]:
        with pytest.raises(ValueError, match=message):
            resumed.load_distributed(model, tmp_path / folder)
    resumed.load_distributed(model, tmp_path / "two", key="fast")
    assert snapshot(resumed) == snapshot(fast)


def test_another_rule_is_named_though_the_groups_differ_too():
    model = layers(0, 2)
    with pytest.raises(ValueError, match="the checkpoint is of the rule 'Adam' and 'Muon', not of 'Adam'"):
        fs.AdamW(model.named_parameters()).load_state_dict(trained(fs.Muon.for_model(model)).state_dict())
