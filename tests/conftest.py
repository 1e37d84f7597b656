import os

import pytest
import torch

# Triton reads this when it is imported. With a GPU, the same tests run on real CUDA tensors instead.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

TRITON_DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["numba", "torch", "triton"])
def backend(request):
    if request.param == "triton":
        pytest.importorskip("triton")
    return request.param


@pytest.fixture
def device(backend):
    """Where the tensors of a test with the `backend` fixture belong."""
    return torch.device(TRITON_DEVICE if backend == "triton" else "cpu")
