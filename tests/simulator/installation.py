"""Gives this process its simulated devices."""

import os

from simulator import kernels, library
from simulator.requirements import missing

ARCHITECTURES = (75, 80, 86, 89, 90)

_installed = None


def is_installed():
    return _installed is not None


def install(architecture=None, devices=None):
    """Makes `torch.cuda.is_available()` true, for the rest of the process.

    Call it before or after `import torch`, but before the first backward pass, at which torch counts its devices.
    The defaults are `SIMULATOR_ARCHITECTURE` (90) and `SIMULATOR_DEVICES` (1).
    """
    global _installed
    if _installed:
        if architecture not in (None, _installed[0]) or devices not in (None, _installed[1]):
            raise RuntimeError("the simulator is already installed with other settings")
        return
    if reason := missing():
        raise RuntimeError(reason)
    architecture = int(os.environ.get("SIMULATOR_ARCHITECTURE", 90) if architecture is None else architecture)
    devices = int(os.environ.get("SIMULATOR_DEVICES", 1) if devices is None else devices)
    if architecture not in ARCHITECTURES:
        raise ValueError(f"architecture must be one of {ARCHITECTURES}, not {architecture}")
    if not 1 <= devices <= library.MAX_DEVICES:
        raise ValueError(f"devices must be from 1 to {library.MAX_DEVICES}, not {devices}")

    kernels.connect_triton()
    # These import torch, which `import simulator` must not.
    from simulator.patches import collectives, cuda, operations, sparse, storages

    settings = library.settings()
    settings.architecture, settings.devices = architecture, devices
    settings.multiprocessors, settings.total_memory = 4, 16 * 2**30
    # The native library leaves alone the operations that have a CUDA kernel already, so Python's go first.
    for patch in (operations, sparse, collectives):
        patch.install()
    library.native().sim_install()
    for patch in (cuda, storages):
        patch.install()
    _installed = architecture, devices
