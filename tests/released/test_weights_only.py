"""A program that allowed one of our classes in `torch.load(weights_only=True)` still reads its old and new files."""

import copyreg
import io
import pickle

import pytest
import torch

import fusedstep as fs


@pytest.mark.parametrize("value", [fs.LossScale(init=4), fs.SpikeGuard(warmup=3)], ids=str)
@pytest.mark.parametrize("is_old", [False, True])
def test_an_allowed_class_loads(value, is_old, monkeypatch):
    file = io.BytesIO()
    with monkeypatch.context() as patch:
        if is_old:  # as release 107d6d7 pickled it
            patch.setattr(type(value), "__module__", "fusedstep")
            patch.delitem(copyreg.dispatch_table, type(value))
        torch.save(value, file)
    assert (b"unpickle" not in file.getvalue()) == is_old
    file.seek(0)
    with torch.serialization.safe_globals([type(value)]):
        assert torch.load(file, weights_only=True) == value


def test_an_optimizer_is_not_allowed_by_itself():
    file = io.BytesIO()
    torch.save(fs.SGD([torch.ones(1)]), file)
    file.seek(0)
    with pytest.raises(pickle.UnpicklingError):
        torch.load(file, weights_only=True)
