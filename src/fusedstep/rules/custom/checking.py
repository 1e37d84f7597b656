"""Checks an optimizer's kernels against an eager float64 run of the same rule."""

from __future__ import annotations

import copy
import importlib.util
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fusedstep.optimizer import Optimizer

_SHAPES = ((37, 131), (131, 37), (6, 4, 3, 3), (70,))


def check(
    optimizer: type[Optimizer],
    *,
    shapes: Sequence[Sequence[int]] = _SHAPES,
    steps: int = 6,
    tolerance: float = 1e-3,
    **options: Any,
) -> dict[str, float]:
    """Runs `optimizer(params, **options)` on every back end that this machine has, in fp32 and in bf16 with masters.

    Each run is saved and resumed halfway. Returns each one's error, as a share of the distance that a tensor moved in
    the float64 run, and raises AssertionError if one is above `tolerance`.
    """
    generator = torch.Generator().manual_seed(0)
    draws = [[torch.randn(tuple(shape), generator=generator).bfloat16() for shape in shapes] for _ in range(steps + 1)]
    start, gradients = [x / 64 for x in draws[0]], draws[1:]

    def run(backend: str, device: str, dtype: torch.dtype) -> list[torch.Tensor]:
        params = [torch.nn.Parameter(x.to(device, dtype, copy=True)) for x in start]
        live = optimizer(params, backend=backend, **options)
        for k, given in enumerate(gradients):
            if k == steps // 2 and dtype is not torch.float64:
                saved, live = copy.deepcopy(live.state_dict()), optimizer(params, backend=backend, **options)
                live.load_state_dict(saved)
            live.apply_gradients((g.to(device, dtype), p) for g, p in zip(given, params, strict=True))
        return [live.master(param).detach().cpu().double() for param in params]

    expected, errors = run("torch", "cpu", torch.float64), {}
    moved = [float((end - x).norm()) for end, x in zip(expected, start, strict=True)]
    if not all(end.isfinite().all() for end in expected) or not any(moved):
        raise AssertionError(f"in float64, {optimizer.__name__} left the weights as they were, or made them non-finite")
    for backend, device in _backends():
        for dtype in (torch.float32, torch.bfloat16):
            pairs = zip(run(backend, device, dtype), expected, moved, strict=True)
            shares = torch.stack([_error(found, end) / (distance or 1) for found, end, distance in pairs])
            errors[f"{backend} on {device}, {str(dtype).removeprefix('torch.')}"] = float(shares.max())
    if wrong := [f"{name}: {error:.2g}" for name, error in errors.items() if not error <= tolerance]:
        raise AssertionError(f"{optimizer.__name__} differs from its float64 run. {'; '.join(wrong)}")
    return errors


def _error(found: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Without the worst element in a thousand, unless it is non-finite: a rule may jump, as a sign does at a tie."""
    errors = (found - expected).abs().flatten().sort().values
    norm: torch.Tensor = errors[: len(errors) - len(errors) // 1000].norm()
    return norm + 0 * errors.sum()


def _backends() -> Iterator[tuple[str, str]]:
    yield from (("numba", "cpu"), ("torch", "cpu"))
    if torch.cuda.is_available():
        yield "torch", "cuda"
        if importlib.util.find_spec("triton") is not None:
            yield "triton", "cuda"
    if torch.backends.mps.is_available():
        yield "torch", "mps"
