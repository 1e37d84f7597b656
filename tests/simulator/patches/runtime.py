"""The module that `torch.cuda.cudart()` returns."""

import enum

import torch

from simulator.library import native


class cudaError(enum.IntEnum):
    success = 0
    invalid_value = 1
    host_memory_already_registered = 712
    host_memory_not_registered = 713


def cudaGetErrorString(error):
    return cudaError(error).name.replace("_", " ")


def cudaHostRegister(address, size, flags):
    if not address or size <= 0:
        return cudaError.invalid_value
    is_new = native().sim_register_host(address, size)
    return cudaError.success if is_new else cudaError.host_memory_already_registered


def cudaHostUnregister(address):
    """Does not wait for the device, since CUDA does not promise that it would. Queued work on the memory faults."""
    return cudaError.success if native().sim_unregister_host(address) else cudaError.host_memory_not_registered


def cudaMemGetInfo(index):
    return torch.accelerator.get_memory_info(index)
