"""Helpers that know nothing of optimizers."""
