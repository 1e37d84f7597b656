"""A wrapper rebuilds an optimizer from its groups. The keywords follow, or there is a warning."""

import copy
import warnings

import pytest
import torch
from twin import step_with

import fusedstep as fs

pytestmark = pytest.mark.filterwarnings("error")


def first():
    optimizer = fs.SGD([torch.zeros(1)], lr=1.0, clip=0.5, schedule=lambda step: 1 / step, stats=True)
    move(optimizer)
    return optimizer


def move(optimizer):
    [weight] = optimizer.param_groups[0]["params"]
    step_with(optimizer, [torch.ones_like(weight.zero_())])
    return pytest.approx(-weight.item(), rel=1e-4)


def reloaded(optimizer):
    optimizer.load_state_dict(optimizer.state_dict())
    return optimizer


@pytest.mark.parametrize("before", [lambda optimizer: optimizer, copy.deepcopy, reloaded])
@pytest.mark.parametrize("groups", [lambda groups: groups, lambda groups: (dict(group) for group in groups)])
def test_the_keywords_and_the_schedules_place_survive(groups, before):
    old = before(first())
    new = type("Wrapper", (type(old),), {})(groups(old.param_groups))
    assert move(new) == 0.5 / 2
    assert new.report.tensors
    assert move(old) == 0.5 / 2


def test_a_keyword_that_is_passed_again_wins():
    old = first()
    assert move(fs.SGD(old.param_groups, clip=None, schedule=lambda step: 1 / step)) == 1


def test_inherited_keywords_are_checked_against_the_groups_and_not_the_defaults():
    bert = fs.BertAdam([torch.zeros(1)], lr=0.1, max_grad_norm=-1, clip=0.5)
    with pytest.warns(UserWarning, match="AdamW trains everything"):
        muon = fs.Muon.for_model(torch.nn.Linear(1, 1, bias=False), 0.1, clip=0.5)
    for old in (bert, muon):
        new = type(old)(old.param_groups, lr=0.1)
        gradients = [torch.ones_like(p) for group in new.param_groups for p in group["params"]]
        assert step_with(new, gradients).clip_factor == pytest.approx(0.5, rel=1e-4)


ROUTES = {
    "another rule": lambda old: fs.Adam(old.param_groups),
    "copied groups": lambda old: fs.SGD(copy.deepcopy(old.param_groups)),
    "an added group": lambda old: fs.SGD([torch.zeros(1)]).add_param_group(old.param_groups[0]),
}


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_keywords_that_cannot_follow_are_named(route):
    with pytest.warns(UserWarning, match="clip=, schedule=, stats="):
        route(first())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        route(fs.SGD([torch.zeros(1)]))
