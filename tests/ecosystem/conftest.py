import importlib.util
import sys
from unittest import mock

import pytest
import torch

_TORCHVISION = "ops ops.misc transforms transforms.functional datasets models models.feature_extraction"


@pytest.fixture(autouse=True)
def fresh_accelerate():
    yield
    if (accelerate := sys.modules.get("accelerate")) is not None:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        accelerate.state.GradientState._reset_state()


@pytest.fixture(scope="session")
def timm():
    """The real timm. Where torchvision is missing, timm's image transforms, which no test uses, get a stand-in."""
    names = [] if importlib.util.find_spec("torchvision") else ["", *(f".{name}" for name in _TORCHVISION.split())]
    stand_in = mock.MagicMock(FrozenBatchNorm2d=type("FrozenBatchNorm2d", (torch.nn.Module,), {}))
    sys.modules.update({f"torchvision{name}": stand_in for name in names})
    try:
        for module in ("timm.optim", "timm.scheduler"):
            pytest.importorskip(module)
    finally:
        for name in names:
            del sys.modules[f"torchvision{name}"]
    return sys.modules["timm"]
