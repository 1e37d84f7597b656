"""`fusedstep export`: a Trainer's checkpoint as a model folder with the fp32 masters or the EMA."""

from fusedstep.cli.export.export_command import add_arguments, run

__all__ = ["add_arguments", "run"]
