"""Whether the simulator can run here, found out without importing torch or Triton."""

import importlib.util
import shutil
import sys
import sysconfig
from pathlib import Path


def package_directory(name):
    spec = importlib.util.find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


def missing():
    """Returns the reason why the simulator cannot run, or None if it can."""
    if sys.platform != "linux":
        return "the simulator needs Linux"
    for program in ("gcc", "g++"):
        if not shutil.which(program):
            return f"the simulator needs {program}"
    for package in ("torch", "triton"):
        if not package_directory(package):
            return f"the simulator needs {package}"
    libraries = package_directory("torch") / "lib"
    if (libraries / "libtorch_cuda.so").exists() or (libraries / "libtorch_hip.so").exists():
        return "the simulator needs a CPU build of torch"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "the simulator needs Python's headers, for Triton's launcher"
    return None
