"""Explains a run: which tensors caused a skip, where a NaN began, and a report's numbers for trackers."""
