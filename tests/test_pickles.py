"""Public classes keep their true modules, so tools find their source, while their pickles name only public names."""

import copy
import inspect
import pickle
import pickletools

import pytest
import torch

import fusedstep as fs

EXPORTED = [getattr(package, name) for package in (fs, fs.loggers, fs.rules) for name in package.__all__]


class Mine(fs.SGD):
    pass


def stepped(cls=fs.SGD):
    param = torch.nn.Parameter(torch.ones(2))
    param.grad = torch.tensor([3.0, 4.0])
    optimizer = cls([param], lr=0.5, stats=True, spike_guard=fs.SpikeGuard(sigmas=5))
    optimizer.step()
    return optimizer


def modules_named(content):
    """Of a pickle of protocol 2, which spells each name out."""
    names = [argument for opcode, argument, _ in pickletools.genops(content) if opcode.name == "GLOBAL"]
    return {name.split()[0] for name in names if name.startswith("fusedstep")}


@pytest.mark.parametrize("cls", list(filter(inspect.isclass, EXPORTED)), ids=lambda cls: cls.__name__)
def test_the_source_of_a_public_class_is_found(cls):
    assert f"class {cls.__name__}" in inspect.getsource(cls)


@pytest.mark.parametrize(
    ("make", "describe"),
    [
        (stepped, lambda found: (type(found), found.defaults, found.param_groups[0]["params"][0].tolist())),
        (lambda: stepped().report, lambda found: (isinstance(found, fs.StepReport), found.grad_norm, found.tensors)),
        (lambda: fs.DivergedError("why", ("w",)), lambda found: (type(found), str(found), found.tensors)),
        (lambda: fs.LossScale(init=8), repr),
        (lambda: fs.rules.Moment("v", fs.rules.Kind.SQUARE), lambda found: (found, id(found.kind))),
    ],
    ids=["optimizer", "lazy report", "error", "loss scale", "moment"],
)
def test_an_instance_is_pickled_and_copied_by_its_public_name(make, describe):
    original = make()
    assert modules_named(pickle.dumps(original, 2)) == {"fusedstep"}
    copies = [pickle.loads(pickle.dumps(original, protocol)) for protocol in (2, pickle.HIGHEST_PROTOCOL)]
    for found in (*copies, copy.deepcopy(original), copy.copy(original)):
        assert found is not original and describe(found) == describe(original)


def test_a_users_subclass_keeps_its_class():
    optimizer = stepped(Mine)
    assert type(pickle.loads(pickle.dumps(optimizer))) is type(copy.deepcopy(optimizer)) is Mine
    assert modules_named(pickle.dumps(optimizer, 2)) == {"fusedstep"}


def test_a_class_of_a_later_release_is_refused_by_name():
    with pytest.raises(ValueError, match=r"'fusedstep\.Later', which this release lacks"):
        pickle.loads(pickle.dumps(fs.LossScale(), 0).replace(b"fusedstep.LossScale", b"fusedstep.Later"))
