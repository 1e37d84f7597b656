"""The CPU back end, named `numba`: explicit vector code for this CPU, compiled by llvmlite."""
