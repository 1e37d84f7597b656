"""The `numba` back end, which compiles programs for this CPU with llvmlite."""
