"""How a program runs over tensors. Back ends know no algorithm and no format."""

from __future__ import annotations

import warnings
from functools import cache

import torch

from fusedstep.backends.base import Backend, Operand
from fusedstep.backends.cpu.backend import NumbaBackend
from fusedstep.backends.gpu import probe
from fusedstep.backends.gpu.backend import TritonBackend
from fusedstep.backends.portable import TorchBackend
from fusedstep.tracing.program import Program

NAMES = ("auto", "numba", "triton", "torch")
NUMBA, TORCH = NumbaBackend(), TorchBackend()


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


def choose(name: str, program: Program, operand: Operand, gradient: torch.Tensor) -> Backend:
    """The back end for one tensor: the one asked for if it can take the tensor, else torch."""
    backend: Backend = TORCH
    if name == "triton":
        backend = _triton()
    elif name == "numba" or (name == "auto" and gradient.is_cpu):
        backend = NUMBA
    elif name == "auto" and gradient.is_cuda and not operand.by_row:
        backend = _probed(program, gradient.device)
    return backend if backend.takes(program, operand, gradient) else TORCH


def confirm(name: str, chosen: Backend, program: Program, device: torch.device) -> Backend:
    """The back end for a further program over tensors that went to `chosen`."""
    return _probed(program, device) if name == "auto" and isinstance(chosen, TritonBackend) else chosen


@cache
def _triton() -> TritonBackend:
    return TritonBackend()


_warned: set[str] = set()


@cache
def _probed(program: Program, device: torch.device) -> Backend:
    try:
        probe.check(_triton(), program, device)
    except Exception as error:  # Triton's failures have no common class
        if not _warned:
            _warned.add("triton")
            message = f"fusedstep uses the slower torch back end on {device}: {type(error).__name__}: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return TORCH
    return _triton()
