"""Hands generated source to Triton, which keeps its own cache on disk."""

from __future__ import annotations

import hashlib
import linecache
from collections.abc import Callable
from functools import cache
from typing import Any

import triton
import triton.language

from fusedstep.backends.base import SparsePass
from fusedstep.backends.triton import pass_source, row_source, scalar_source, source
from fusedstep.compiler.programs import Program, ScalarProgram


def options(nvidia: bool) -> dict[str, Any]:
    # Without fused multiply-adds a rule gives the same bits in every format, so masters equal an fp32 run's weights.
    return {"num_warps": source.THREADS // (32 if nvidia else 64), "enable_fp_fusion": False}


def fitted_options(nvidia: bool, spills: Callable[[dict[str, Any]], int]) -> dict[str, Any]:
    """The options for one kernel. `spills` compiles it with those that it is given.

    ptxas may spill a few registers to reach a round number of them. Lifting its limit stops that, but makes any
    kernel take more registers, so that fewer threads run at once.
    """
    plain = options(nvidia)
    roomy = plain | {"maxnreg": 255}
    spilled = spills(plain)
    return roomy if nvidia and spilled and spills(roomy) < spilled else plain


def interpreting() -> bool:
    return bool(triton.knobs.runtime.interpret)


@cache
def kernel(program: Program | ScalarProgram, nvidia: bool) -> Any:
    return _jit(pass_source.kernel(program, nvidia) if isinstance(program, Program) else scalar_source.kernel(program))


@cache
def rows(program: SparsePass) -> Any:
    return _jit(row_source.kernel(program))


@cache
def fold(program: Program) -> Any:
    return _jit(pass_source.fold(program))


@cache
def _jit(text: str) -> Any:
    name = f"fusedstep_kernel_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    # Triton reads a kernel's source through `inspect`. An entry without a time stays in the line cache for good.
    linecache.cache[f"{name}.py"] = (len(text), None, text.splitlines(keepends=True), f"{name}.py")
    scope: dict[str, Any] = {"__name__": __name__, "tl": triton.language}
    exec(compile(text, f"{name}.py", "exec", dont_inherit=True), scope)
    return triton.jit(scope["kernel"])
