"""`fusedstep demo`. docs/demo.md describes it."""

from fusedstep.cli.demo.command import add_arguments, run

__all__ = ["add_arguments", "run"]
