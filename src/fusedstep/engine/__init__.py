"""Runs a step: checks the tensors, records a plan, executes it and reads its result. See docs/architecture.md."""
