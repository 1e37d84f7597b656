"""The cheap way to measure fp32 gradients: torch's own norms, which make no temporaries."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from fusedstep.compat import internals
from fusedstep.compiler.programs import GRADIENT, Array, Program
from fusedstep.util import devices

_SOUND = 1e-12, 1e12  # a largest element in this range keeps a sum of squares within fp32's
_SERIAL = 2**14  # elements: torch gives no work this short to several threads


def totals(program: Program, gradients: Sequence[torch.Tensor], home: torch.device) -> list[torch.Tensor] | None:
    """Each of the program's totals, as a float64 for each gradient, on `home`. None if they cannot be had this way."""
    has_float64 = devices.sum_type(gradients[0].device) == "f64"
    peaks = torch.stack(internals.for_each("norm")(gradients, math.inf))
    norms = _norms([_shortened(gradient, has_float64) for gradient in gradients], has_float64)
    peaks, squares = devices.move(peaks, home).double(), devices.move(norms, home).double().square()
    if not has_float64 and not all(peak == 0 or _SOUND[0] < peak < _SOUND[1] for peak in peaks.tolist()):
        return None
    results = []
    for total in program.totals.values():
        result = peaks if total.kind == "max" else squares * total.plain_factor
        is_narrow = total.value.type == "f32"
        results.append(result.masked_fill(result > torch.finfo(torch.float32).max, math.inf) if is_narrow else result)
    return results


def _norms(tensors: Sequence[torch.Tensor], in_float64: bool) -> torch.Tensor:
    return torch.stack(internals.for_each("norm")(tensors, 2, torch.float64 if in_float64 else None))


def _shortened(tensor: torch.Tensor, in_float64: bool) -> torch.Tensor:
    """It has the same norm. On a CPU, the last bits of a long one in torch 2.16 depend on the number of threads."""
    is_long = tensor.is_cpu and tensor.numel() > _SERIAL
    return _norms(tensor.reshape(-1).split(_SERIAL), in_float64) if is_long else tensor


def measures(program: Program) -> bool:
    """Whether all it does is to take an fp32 gradient's largest size, and sums of its squares."""
    is_alone = program.arrays == {GRADIENT: Array(torch.float32)} and not program.stores
    return is_alone and all(total.plain_factor for total in program.totals.values())
