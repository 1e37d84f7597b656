"""A simulated CUDA device for a CPU build of torch. See README.md.

Importing this package imports neither torch nor Triton, and changes nothing.
"""

from simulator.child import run_pytest
from simulator.counters import Counts, count, finish
from simulator.installation import install, is_installed
from simulator.kernels import loaded_kernels
from simulator.requirements import missing

__all__ = ["Counts", "count", "finish", "install", "is_installed", "loaded_kernels", "missing", "run_pytest"]
