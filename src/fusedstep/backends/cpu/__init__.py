"""The `numba` back end: explicit vector code for this CPU, compiled by Numba's LLVM."""
