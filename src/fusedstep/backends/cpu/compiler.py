"""Turns programs into machine code for the CPU that Numba is set to, and keeps that code on disk."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
from numba.core import codegen, config

from fusedstep.backends.cpu import source
from fusedstep.tracing.program import Program


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str

    @property
    def x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def converts_half(self) -> bool:
        """Without the instructions, LLVM would call a library function that the process does not have."""
        return "+f16c" in self.features.split(",") or self.triple.startswith(("aarch64", "arm64"))


@dataclass(frozen=True)
class Kernel:
    address: int  # of `void work(int64 *job)`
    owner: object  # keeps the code mapped


@cache
def target() -> Target:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    cpu = llvm.get_host_cpu_name() if config.CPU_NAME is None else config.CPU_NAME
    features = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    return Target(llvm.get_process_triple(), cpu, features)


@cache
def kernel(program: Program) -> Kernel:
    host = target()
    text = source.module(program, host.x86)
    name = hashlib.sha256(f"{llvmlite.__version__} {host} {text}".encode()).hexdigest()
    machine = llvm.Target.from_triple(host.triple).create_target_machine(
        cpu=host.cpu, features=host.features, opt=2, codemodel="jitdefault", jit=True
    )
    context = llvm.create_context()
    code = _read(name)
    if code is None:
        module = llvm.parse_assembly(text, context)
        module.triple, module.data_layout = host.triple, str(machine.target_data)
        module.verify()
        code = machine.emit_object(module)
        _write(name, code)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly("", context), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return Kernel(engine.get_function_address("work"), engine)


def _directory() -> Path:
    if chosen := os.environ.get("FUSEDSTEP_CACHE_DIR"):
        return Path(chosen)
    return Path(config.CACHE_DIR or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fusedstep")


def _seal(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def _read(name: str) -> bytes | None:
    """The cached code, unless it is missing or damaged."""
    try:
        content = (_directory() / name).read_bytes()
    except (OSError, RuntimeError):  # RuntimeError: there is no home directory
        return None
    seal, code = content[:32], content[32:]
    return code if seal == _seal(name, code) else None


def _write(name: str, code: bytes) -> None:
    """Writes whole or not at all, so processes may race. A cache that cannot be written only costs time."""
    with contextlib.suppress(OSError, RuntimeError):
        directory = _directory()
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory) as scratch:
            draft = Path(scratch, name)
            draft.write_bytes(_seal(name, code) + code)
            draft.replace(directory / name)
