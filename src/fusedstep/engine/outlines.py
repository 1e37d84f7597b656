"""What every trainable parameter's update will look like, worked out before any has a gradient.

Ranks may differ in their gradients, but they must make the same collectives. So those are laid out from the outlines.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from dataclasses import dataclass

import torch

from fusedstep.compiler import passes
from fusedstep.compiler.formats import floats
from fusedstep.compiler.programs import Round
from fusedstep.compiler.rule import Rule, for_tensor, static
from fusedstep.engine.params import Groups


@dataclass(frozen=True, eq=False)
class Outline:
    """The parameters that share a static rule and the type of their arithmetic."""

    rule: Rule
    needs: passes.Needs
    rounds: list[Round]
    indices: list[int]


def of(groups: Groups, clamps: bool, others_differ: bool) -> list[Outline]:
    """A parameter that does not suit its rule is left out. It is refused if it ever has a gradient.

    Where other ranks have other parameters, each group's rule has an outline, even if the group is empty here.
    """
    outlines: dict[tuple[Rule, torch.dtype], Outline] = {}
    by_kind: dict[object, Outline | None] = {}
    for index, (g, param) in enumerate(zip(groups.param_list.groups, groups.param_list.params, strict=True)):
        if torch.nn.parameter.is_lazy(param) or param.is_nested:
            continue
        kind = g, param.shape, param.dtype, param.device, type(param)
        if kind not in by_kind:
            by_kind[kind] = _find(outlines, groups.options[g].rule, param, clamps)
        if (outline := by_kind[kind]) is not None:
            outline.indices.append(index)
    for options in groups.options if others_differ else ():
        _find(outlines, options.rule, torch.empty(2, 2, dtype=torch.float32, device="meta"), clamps)
    return list(outlines.values())


def _find(
    outlines: dict[tuple[Rule, torch.dtype], Outline], rule: Rule, param: torch.Tensor, clamps: bool
) -> Outline | None:
    if param.dtype.to_real() not in floats.DTYPES:
        return None
    with contextlib.suppress(ValueError):
        key = static(for_tensor(rule, param)), floats.arithmetic(param.dtype.to_real())
        if key not in outlines:
            outlines[key] = Outline(key[0], passes.needs(key[0]), passes.outline(key[0], clamps, key[1]), [])
        return outlines[key]
    return None


def sums_over_tensors(outlines: Collection[Outline]) -> tuple[str, ...]:
    """The singles that take the rules' sums over all tensors."""
    return tuple(sorted({f"sum.{name}" for outline in outlines for each in outline.rounds for name in each.joins}))


def reported(outlines: Collection[Outline]) -> dict[str, list[int]]:
    """The numbers that the rules report, each with the parameters that have it."""
    found: dict[str, list[int]] = {}
    for outline in outlines:
        for name in outline.needs.reports:
            found.setdefault(name, []).extend(outline.indices)
    return found
