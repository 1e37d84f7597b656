"""`pytest -p simulator.plugin` runs ordinary tests on the simulated device."""

import pytest
import torch

import simulator

# On import, because a conftest.py may ask whether there is a GPU.
simulator.install()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A fault in work that a test left in a queue fails that test, and not the next one to wait."""
    try:
        return (yield)
    finally:
        simulator.finish()


@pytest.fixture(autouse=True)
def _fresh_device():
    """Keeps a test from depending on those before it. A failed capture, for one, leaves its own stream current."""
    yield
    torch.cuda.set_sync_debug_mode("default")
    for index in reversed(range(torch.cuda.device_count())):
        torch.cuda.set_stream(torch.cuda.default_stream(index))
    torch.cuda.empty_cache()
    torch.accelerator.empty_host_cache()
