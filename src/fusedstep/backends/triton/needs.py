"""What Triton needs at run time: it compiles its driver and its launchers as C extensions of Python."""

from __future__ import annotations

import importlib.util
import os
import shutil
import sys
import sysconfig
from pathlib import Path


def advice() -> str:
    """A sentence on what to install, with a space after it. It is empty if nothing is seen to be missing."""
    missing = []
    if importlib.util.find_spec("triton") is None:
        missing.append(f"Triton (pip install {'triton-windows' if sys.platform == 'win32' else 'triton'})")
    if sys.platform != "win32":  # Triton's build for Windows brings a compiler
        if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
            missing.append("a C compiler (apt install gcc, or set CC)")
        if not Path(sysconfig.get_path("include"), "Python.h").exists():
            missing.append(f"Python's headers (apt install python3.{sys.version_info.minor}-dev)")
    return f"For the fused kernels, install {' and '.join(missing)}. " if missing else ""
