"""The `triton` back end. Only `backend.py` is safe to import where Triton is missing."""
