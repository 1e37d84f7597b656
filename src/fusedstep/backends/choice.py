"""How programs run. Back ends know no algorithm and no format."""

from __future__ import annotations

import warnings
from functools import cache

import torch

from fusedstep.backends import probe
from fusedstep.backends.base import Backend
from fusedstep.backends.numba.numba_backend import NumbaBackend
from fusedstep.backends.torch.torch_backend import TorchBackend
from fusedstep.backends.triton import needs
from fusedstep.backends.triton.triton_backend import TritonBackend
from fusedstep.compiler.programs import Program, ScalarProgram
from fusedstep.util import devices

NAMES = ("auto", "numba", "triton", "torch")
CPU, TORCH = NumbaBackend(), TorchBackend()
_TRIED = ("cpu", "cuda")


def require(name: str, tensor_devices: set[torch.device]) -> None:
    """Raises if the back end of this name cannot run here, or on none of these devices."""
    if name in ("auto", "torch"):
        return
    try:
        wanted = "cpu" if name == "numba" else _triton().device_type
    except ImportError as error:
        raise ValueError(f"backend='triton' cannot run here: Triton is not installed ({error})") from error
    if wanted == "cuda" and not torch.cuda.is_available():
        raise ValueError("backend='triton' cannot run here: there is no GPU (TRITON_INTERPRET=1 runs it on the CPU)")
    if tensor_devices and all(device.type != wanted for device in tensor_devices):
        found = ", ".join(sorted(map(str, tensor_devices)))
        raise ValueError(f"backend={name!r} runs on {wanted} tensors, but the parameters are on {found}")


def choose(name: str, program: Program | ScalarProgram, device: torch.device) -> Backend:
    """The back end that `name` stands for on `device`, with `program` compiled. Failing that, it is torch."""
    backend: Backend = TORCH
    if name == "triton" and _triton().device_type == device.type:
        backend = _triton()
    elif name in ("auto", "numba") and device.type == "cpu":
        backend = CPU if CPU.can_compile(program) else TORCH
    elif name == "auto" and device.type == "cuda":
        backend = _probed(program, device)
    elif device.type not in _TRIED and isinstance(program, Program):
        backend = _probed_torch(program, device)
    backend.compile(program, device)
    return backend


@cache
def _triton() -> TritonBackend:
    return TritonBackend()


_warned: set[str] = set()


@cache
def _probed(program: Program | ScalarProgram, device: torch.device) -> Backend:
    try:
        if _triton().device_type != device.type:
            raise RuntimeError("TRITON_INTERPRET is set, and Triton's interpreter takes CPU tensors only")
        probe.check(_triton(), program, device)
    except Exception as error:  # Triton's failures have no common class
        _warn(f"fusedstep uses the slower torch back end on {device}", error, needs.advice())
        return TORCH
    return _triton()


@cache
def _probed_torch(program: Program, device: torch.device) -> Backend:
    """For MPS and other devices on which torch's operations are less well tried."""
    try:
        probe.check(TORCH, program, device)
    except (ArithmeticError, RuntimeError, TypeError) as error:
        _warn(f"fusedstep computes on the CPU, slowly, as torch's operations fail on {device}", error)
        return TorchBackend(computes_on=devices.CPU)
    return TORCH


def _warn(what: str, error: BaseException, advice: str = "") -> None:
    error = (error.__cause__ or error) if advice else error  # without the advice that the back end has added
    if what not in _warned:
        _warned.add(what)
        warnings.warn(f"{what}. {advice}The error was {type(error).__name__}: {error}", RuntimeWarning, stacklevel=3)
