"""The `torch` back end, which runs programs as torch's own operations, on any device."""
