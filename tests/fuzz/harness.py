"""What the fuzzers share. They need `pip install atheris`, and are not part of `make test`: see README.md here."""

import dis
import sys
import warnings

import atheris

with atheris.instrument_imports(include=["fusedstep"]):
    import fusedstep as fs

__all__ = ["atheris", "fs", "is_refusal", "run"]


def is_refusal(error):
    """A short ValueError or TypeError that fusedstep itself has raised, and not something that it called."""
    frame = error.__traceback__
    while frame.tb_next:
        frame = frame.tb_next
    is_ours = frame.tb_frame.f_globals["__name__"].startswith("fusedstep")
    was_meant = frame.tb_frame.f_code.co_code[frame.tb_lasti] == dis.opmap["RAISE_VARARGS"]
    return isinstance(error, ValueError | TypeError) and is_ours and was_meant and len(str(error)) < 10_000


def run(test):
    warnings.simplefilter("ignore")
    atheris.Setup([*sys.argv, "-len_control=0", "-max_len=96"], test)
    atheris.Fuzz()
