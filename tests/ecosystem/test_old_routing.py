"""A run that release 107d6d7 routed goes on as it was, however it was saved. tests/data/old_routing has the files."""

import shutil
from pathlib import Path

import pytest
import torch
from data.old_routing.write import ENDS_AT, SAVED_AT, Net, build, train, trainer
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from twin import snapshot

import fusedstep as fs

FOLDER = Path(__file__).parents[1] / "data" / "old_routing"

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture
def saved():
    return torch.load(FOLDER / "run.pt", weights_only=True)


LOADS = {
    "state dict": lambda model, optimizer, saved: optimizer.load_state_dict(saved["optimizer"]),
    "folder": lambda model, optimizer, saved: optimizer.load_distributed(model, FOLDER / "folder"),
    "sharded": lambda model, optimizer, saved: set_optimizer_state_dict(model, optimizer, saved["full"]),
    "full": lambda model, optimizer, saved: set_optimizer_state_dict(
        model, optimizer, saved["full"], options=StateDictOptions(full_state_dict=True)
    ),
}


@pytest.mark.parametrize("load", LOADS.values(), ids=LOADS)
def test_it_goes_on_under_its_scheduler(load, saved):
    model, optimizer, scheduler = build()
    assert optimizer.routing != saved["routing"]
    assert len(optimizer.param_groups) != len(saved["optimizer"]["param_groups"])
    model.load_state_dict(saved["weights"])
    load(model, optimizer, saved)
    scheduler.load_state_dict(saved["scheduler"])
    assert optimizer.routing == saved["routing"]
    assert "as a checkpoint or an edit has set it" in str(optimizer.routing)
    found = train(model, optimizer, scheduler, range(SAVED_AT, ENDS_AT))
    torch.testing.assert_close(found, saved["later"], rtol=0, atol=1e-6)
    assert optimizer.report.step == ENDS_AT


def test_its_pickle_goes_on(saved):
    model, optimizer = Net(), torch.load(FOLDER / "pickled.pt", weights_only=False)
    for group in optimizer.param_groups:
        for name, param in zip(group["param_names"], group["params"], strict=True):
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, param)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step), last_epoch=SAVED_AT - 1)
    assert optimizer.routing == saved["routing"]
    found = train(model, optimizer, scheduler, range(SAVED_AT, ENDS_AT))
    torch.testing.assert_close(found, saved["later"], rtol=0, atol=1e-6)


def test_trainer_resumes_it(saved, tmp_path):
    pytest.importorskip("transformers")
    resumed = trainer(tmp_path)
    resumed.train(resume_from_checkpoint=str(shutil.copytree(FOLDER / "trainer", tmp_path / "checkpoint-2")))
    torch.testing.assert_close(resumed.model.state_dict(), saved["trainer"], rtol=0, atol=1e-6)


def test_a_template_of_the_new_routing_is_refused_by_torch():
    model, optimizer, _ = build()
    with pytest.raises(dcp.CheckpointException, match="Missing key"):
        dcp.load({"optimizer": get_optimizer_state_dict(model, optimizer)}, checkpoint_id=FOLDER / "folder")


def test_a_damaged_one_leaves_the_groups_as_they_are(saved):
    _, optimizer, scheduler = build()
    before = snapshot(optimizer)
    del saved["optimizer"]["state"][0]["momentum_buffer"]
    with pytest.raises(ValueError, match="A_log lacks momentum_buffer"):
        optimizer.load_state_dict(saved["optimizer"])
    assert snapshot(optimizer) == before and len(scheduler.base_lrs) == len(optimizer.param_groups)


def test_groups_that_the_user_made_are_not_replaced(saved):
    optimizer = fs.Muon(Net().named_parameters(), use_muon=False)
    with pytest.raises(ValueError, match="the checkpoint is of the rule 'Adam' and 'Muon', not of 'Adam'"):
        optimizer.load_state_dict(saved["optimizer"])
