"""The `triton` back end. Only `build.py` cannot be imported where Triton is missing."""
