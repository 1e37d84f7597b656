"""Turns programs into machine code for this CPU, and keeps that code on disk."""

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

from fusedstep.backends.numba import pass_ir, scalar_ir
from fusedstep.compiler.programs import Program, ScalarProgram


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str

    @property
    def converts_half(self) -> bool:
        """Without the instructions, LLVM would call a library function that the process does not have."""
        return "+f16c" in self.features.split(",") or self.triple.startswith(("aarch64", "arm64"))


@dataclass(frozen=True)
class NativeModule:
    """Machine code, loaded into this process."""

    engine: llvm.ExecutionEngine

    @cache  # noqa: B019 (kernels are kept for good)
    def address(self, name: str) -> int:
        return int(self.engine.get_function_address(name))


@cache
def target() -> Target:
    """This CPU, unless Numba's variables name another. As in Numba, a "generic" one has no extensions."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    cpu = os.environ.get("NUMBA_CPU_NAME", llvm.get_host_cpu_name())
    features = os.environ.get("NUMBA_CPU_FEATURES", "" if cpu.lower() == "generic" else None)
    if features is None:
        features = ""
        with contextlib.suppress(RuntimeError):  # LLVM cannot tell on every system
            features = llvm.get_host_cpu_features().flatten()
    return Target(llvm.get_process_triple(), cpu, features)


@cache
def kernel(program: Program | ScalarProgram) -> NativeModule:
    triple = target().triple
    return load(pass_ir.module(program, triple) if isinstance(program, Program) else scalar_ir.module(program, triple))


@cache
def load(text: str) -> NativeModule:
    host = target()
    name = hashlib.sha256(f"{llvmlite.__version__} {host} {text}".encode()).hexdigest()
    machine, context = machine_for(host), llvm.create_context()
    code = _read(name)
    if code is None:
        code = machine.emit_object(parse(text, machine, context))
        _write(name, code)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly("", context), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return NativeModule(engine)


def machine_for(target: Target) -> llvm.TargetMachine:
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, codemodel="jitdefault", jit=True
    )


def parse(text: str, machine: llvm.TargetMachine, context: llvm.ContextRef) -> llvm.ModuleRef:
    module = llvm.parse_assembly(text, context)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    return module


def _directory() -> Path:
    if chosen := os.environ.get("FUSEDSTEP_CACHE_DIR"):
        return Path(chosen)
    parent = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME")
    return Path(parent or Path.home() / ".cache", "fusedstep")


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
