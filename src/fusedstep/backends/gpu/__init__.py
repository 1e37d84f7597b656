"""The `triton` back end. Only `compiler.py` cannot be imported where Triton is missing."""
