"""What the operating system says about this machine and this process."""

from __future__ import annotations

import contextlib
import platform
import subprocess
from importlib import metadata
from pathlib import Path

import torch


def describe(device: torch.device) -> dict[str, str | int]:
    name = _field("/proc/cpuinfo", "model name") or platform.processor() or platform.machine()
    found: dict[str, str | int] = {"cpu": f"{name} ({torch.backends.cpu.get_cpu_capability()})"}
    found["threads"] = torch.get_num_threads()
    if device.type == "cuda":
        found["gpu"] = torch.cuda.get_device_name(device)
    for package in ("fusedstep", "triton" if device.type == "cuda" else "llvmlite"):
        with contextlib.suppress(metadata.PackageNotFoundError):  # run from a checkout
            found[package] = metadata.version(package)
    if commit := _commit():
        found["commit"] = commit
    return found | {"torch": str(torch.__version__), "python": platform.python_version()}


def _commit() -> str | None:
    """Of the checkout that the package runs from, if it does. It ends in "-dirty" if the package has been edited."""
    package = Path(__file__).parents[2]

    def git(*arguments: str) -> str:
        return subprocess.run(["git", *arguments], cwd=package, check=True, capture_output=True, text=True).stdout

    if package.parent.name == "src" and (package.parents[1] / ".git").exists():
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            return git("rev-parse", "--short", "HEAD").strip() + "-dirty" * bool(git("status", "--porcelain", "."))
    return None


def free_memory(device: torch.device) -> int | None:
    """In bytes; None where it is not known."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]
    free = _bytes("/proc/meminfo", "MemAvailable")
    with contextlib.suppress(OSError, ValueError):  # a container may have a lower limit; "max" means that it has none
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free or limit, limit - (resident() or 0))
    return free


def resident() -> int | None:
    return _bytes("/proc/self/status", "VmRSS")


def peak_resident() -> int | None:
    """Unlike `getrusage`, this does not inherit the parent's peak."""
    return _bytes("/proc/self/status", "VmHWM")


def _bytes(file: str, key: str) -> int | None:
    kibibytes = _field(file, key)
    return None if kibibytes is None else 1024 * int(kibibytes.split()[0])


def _field(file: str, key: str) -> str | None:
    with contextlib.suppress(OSError):
        for line in Path(file).read_text().splitlines():
            name, _, value = line.partition(":")
            if name.strip() == key:
                return value.strip()
    return None
