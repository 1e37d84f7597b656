"""Ready-made loggers for `Stepper(loggers=...)`. A logger is any callable that takes a `StepReport`."""

from fusedstep.loggers.console import Console
from fusedstep.loggers.json_lines import JsonLines
from fusedstep.loggers.tensorboard import TensorBoard

__all__ = ["Console", "JsonLines", "TensorBoard"]
