"""Runs tests on the simulator from a process that does not have it."""

import os
import subprocess
import sys
from pathlib import Path

from simulator.requirements import missing


def run_pytest(*arguments, architecture=90, devices=1, timeout=900):
    """Runs pytest in a child process and returns its output. If the child fails, so does the calling test.

    Where the simulator cannot run, the calling test is skipped, except in CI, where it fails.
    """
    import pytest

    if reason := missing():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    tests = str(Path(__file__).parent.parent)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [tests, os.environ.get("PYTHONPATH")]))
    environment["SIMULATOR_ARCHITECTURE"] = str(architecture)
    environment["SIMULATOR_DEVICES"] = str(devices)
    environment.setdefault("OMP_NUM_THREADS", "1")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "simulator.plugin", "-p", "no:cacheprovider", *arguments]
    child = subprocess.run(command, env=environment, text=True, capture_output=True, timeout=timeout)
    if child.returncode:
        output = child.stdout + child.stderr
        pytest.fail(f"pytest on the simulator ended with {child.returncode}:\n{output}", pytrace=False)
    return child.stdout
