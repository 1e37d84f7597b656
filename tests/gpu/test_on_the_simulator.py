"""Runs the tests that are marked `gpu` on the simulator, in child processes, where there is no GPU to run them."""

from pathlib import Path

import pytest
import simulator
import torch

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU runs these tests itself")

TESTS = Path(__file__).parents[1]
# Most of the time is Triton's, a second a kernel, so the files that need many further kernels are `slow`.
SLOW = ["test_low_bit.py", "test_random_runs.py"]


def run(paths, *arguments, **settings):
    output = simulator.run_pytest(*(TESTS / path for path in paths), "-m", "gpu and not slow", *arguments, **settings)
    assert " passed" in output
    assert "skipped" not in output.splitlines()[-1]


def test_what_is_particular_to_gpus():
    run(["gpu"], architecture=86, devices=2)


def test_the_contract_the_trajectories_and_the_faults(paths_with_gpu_tests):
    """All the other tests that are marked `gpu`, wherever they are."""
    elsewhere = [TESTS / name for name in ("gpu", *SLOW)]
    paths = [path for path in paths_with_gpu_tests if not any(map(path.is_relative_to, elsewhere))]
    run(paths, *(f"--ignore={path}" for path in elsewhere), "-k", "not only_empty_tensors or SGD", architecture=86)


@pytest.mark.slow
def test_the_rest_on_the_oldest_architecture():
    """The rules' variants, every rule in the low-bit formats, and a few random runs."""
    run(SLOW, architecture=75, timeout=3600)
    run(["test_contract.py"], "-m", "gpu and slow", architecture=75, timeout=3600)


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
def test_several_ranks(devices):
    run(["distributed/test_on_gpus.py"], "-m", "gpu", architecture=86, devices=devices, timeout=3600)


@pytest.mark.slow
def test_offloading_under_trainers():
    run(["ecosystem/test_sums_under_trainers.py"], "-m", "gpu", architecture=86)
