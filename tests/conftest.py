import gc
import importlib.util
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import simulator
import torch

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

_GPU_FILES = pytest.StashKey[set]()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Tests of the Triton back end are GPU tests. Without a GPU, gpu/test_on_the_simulator.py runs those."""
    for item in items:
        if hasattr(item, "callspec") and item.callspec.params.get("backend") == "triton":
            item.add_marker(pytest.mark.gpu)
    items.sort(key=lambda item: item.path.name != "test_on_the_simulator.py")  # late, these would leave a core idle
    config.stash[_GPU_FILES] = {item.path for item in items if item.get_closest_marker("gpu")}
    if not simulator.is_installed():
        lacking = "simulated" if torch.cuda.is_available() else "gpu"
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(lacking)])
        items[:] = [item for item in items if not item.get_closest_marker(lacking)]


@pytest.fixture
def paths_with_gpu_tests(pytestconfig):
    """A run of the whole suite has seen every mark, and knows the files. Any other run names the whole folder."""
    is_whole = pytestconfig.args_source is pytest.Config.ArgsSource.TESTPATHS
    return sorted(pytestconfig.stash[_GPU_FILES]) if is_whole else [Path(__file__).parent]


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """Hides what is already there from the collector. Trainer collects at each run, and the imports made that slow."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["numba", "torch", "triton"])
def backend(request):
    return request.param


@pytest.fixture
def device(backend):
    """Where the tensors of a test with the `backend` fixture belong."""
    return torch.device("cuda", 0) if backend == "triton" else torch.device("cpu")


_TORCHVISION = "ops ops.misc transforms transforms.functional datasets models models.feature_extraction"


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
