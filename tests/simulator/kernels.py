"""Translates each kernel as Triton loads it. Triton's compiler, ptxas and launcher run unchanged."""

import ctypes
import os
import sys
from pathlib import Path
from typing import NamedTuple

from simulator import build, library, ptx


class LoadedKernel(NamedTuple):
    name: str
    ptx: str


_loaded = []


def loaded_kernels():
    """The name and PTX of each kernel that Triton has loaded in this process, oldest first."""
    return list(_loaded)


def connect_triton():
    # The ordinary test suite sets this where it finds no GPU, and its child processes inherit it.
    if os.environ.pop("TRITON_INTERPRET", "0") != "0" and "triton" in sys.modules:
        raise RuntimeError("Triton was imported with TRITON_INTERPRET set: install the simulator before that")
    os.environ["TRITON_LIBCUDA_PATH"] = str(build.device_library().parent)
    import triton

    triton.knobs.runtime.kernel_load_start_hook.add(_translate)


def _translate(module, function, name, files, digest):
    (path,) = (path for filename, path in files.items() if filename.endswith(".ptx"))
    text = Path(path).read_text()
    compiled = ctypes.CDLL(build.kernel_library(ptx.translate(text)))
    library.native().sim_announce_kernel(ctypes.addressof(ctypes.c_char.in_dll(compiled, "kernel")))
    _loaded.append(LoadedKernel(name, text))
