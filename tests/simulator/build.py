"""Compiles the native code and translated kernels, once, into a cache that processes share."""

import hashlib
import os
import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from simulator.requirements import package_directory

NATIVE = Path(__file__).with_name("native")
# Triton's launcher links against this name, so the simulator's one library goes by it.
DRIVER = "libcuda.so.1"


def cache_directory():
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("SIMULATOR_CACHE") or Path(base, "fusedstep-simulator")).absolute()


def cached(name, inputs, make):
    """Returns the path of a file that depends on the texts in `inputs`. If need be, `make(path)` writes it first."""
    directory = cache_directory() / hashlib.sha256("\0".join(inputs).encode()).hexdigest()[:24]
    path = directory / name
    if path.exists():
        return path
    import fcntl  # here, so that `missing()` can be asked on Windows

    directory.mkdir(parents=True, exist_ok=True)
    with open(directory / "lock", "w") as lock:
        # The lock saves the second process the work. The rename keeps anyone from loading half a file.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=directory) as scratch:
                make(Path(scratch, name))
                os.replace(Path(scratch, name), path)
    return path


def device_library():
    versions = [package_directory("torch") / "version.py", _cuda_headers() / "cuda.h"]
    sources = [Path(__file__), *sorted(NATIVE.rglob("*.h")), *sorted(NATIVE.rglob("*.cpp"))]
    return cached(DRIVER, [path.read_text("utf-8") for path in versions + sources], _build_device_library)


def kernel_library(source):
    # Optimizing would take longer than most tests run a kernel for. The other flags keep the arithmetic as written.
    flags = ["-O0", "-fwrapv", "-ffp-contract=off", "-frounding-math", "-fexceptions", "-fPIC", "-shared", "-nostdlib"]
    command = ["gcc", *flags, "-pipe", f"-I{NATIVE / 'device'}", "-xc", "-"]
    header = (NATIVE / "device" / "kernel.h").read_text()
    return cached("kernel.so", [source, header, *flags], lambda path: _compile(command, source, path))


def _cuda_headers():
    return package_directory("triton") / "backends" / "nvidia" / "include"


def _build_device_library(path):
    torch, cuda_headers = package_directory("torch"), _cuda_headers()
    cxx = ["g++", "-std=c++20", "-fPIC", "-c", "-xc++", "-"]
    # Torch's headers take most of the time, so each directory is compiled as one unit, which reads them once.
    torch_flags = ["-O0", "-DAT_PER_OPERATOR_HEADERS", f"-I{torch / 'include'}"]
    units = [
        ([*cxx, *torch_flags], _all_of("torch"), path.with_name("torch.o")),
        ([*cxx, "-O2", "-frounding-math", f"-I{cuda_headers}"], _all_of("device"), path.with_name("device.o")),
        (["gcc", "-fPIC", "-c", "-xc", "-"], _unsupported_calls(cuda_headers), path.with_name("unsupported.o")),
    ]
    with ThreadPoolExecutor(2) as pool:
        objects = list(pool.map(lambda unit: _compile(*unit), units))
    libraries = [f"-L{torch / 'lib'}", "-lc10", "-ltorch_cpu"]
    _compile(["g++", "-shared", f"-Wl,-soname,{DRIVER}", *objects, *libraries], "", path)


def _all_of(directory):
    return "".join(f'#include "{path}"\n' for path in sorted((NATIVE / directory).glob("*.cpp")))


def _unsupported_calls(cuda_headers):
    """Triton's launcher loads only if every call that it names exists. Those in driver.cpp override these."""
    names = set(re.findall(r"\bcu[A-Z]\w+", (cuda_headers / "cuda.h").read_text()))
    not_supported = 801
    return "".join(f"__attribute__((weak)) int {name}() {{ return {not_supported}; }}\n" for name in sorted(names))


def _compile(command, source, output):
    result = subprocess.run([*command, "-o", output], input=source, text=True, capture_output=True)
    if result.returncode:
        raise RuntimeError(f"the simulator could not build {output.name}:\n{result.stderr}")
    return output
