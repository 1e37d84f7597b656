"""Translates the PTX that Triton emits into C, one line for each instruction."""

from simulator.ptx.program import translate

__all__ = ["translate"]
