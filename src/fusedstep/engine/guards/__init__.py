"""The checks that let kernels trust their addresses."""
