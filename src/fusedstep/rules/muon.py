"""Muon (Jordan et al., 2024), with the scale of Liu et al., arXiv 2502.16982, and NorMuon (Li et al., 2510.05491)."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusedstep.optimizer import Keywords, Optimizer, engine_of, own_arguments
from fusedstep.options import Group, GroupOptions
from fusedstep.rules import (
    Kind,
    Moment,
    Rule,
    State,
    Step,
    Value,
    column_mean,
    lerp,
    matrix,
    maximum,
    routing,
    row_mean,
    sqrt,
)
from fusedstep.rules.adam import AdamRule
from fusedstep.rules.cautious import agreeing, descend
from fusedstep.rules.newton_schulz import Coefficients, NewtonSchulz, polar_express
from fusedstep.util import checks

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

_MOST_PARTS = 65536  # of a split matrix
_SCALES = ("original", "match_rms_adamw", "spectral_unclamped")
_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32, "float64": torch.float64}
_BETAS = (0.9, 0.95)
_ADAMW = {"betas": _BETAS, "eps": 1e-8}


def _squared_scale(kind: str, rows: Any, columns: Any, larger: Any = max) -> Any:
    if kind == "match_rms_adamw":
        return 0.04 * larger(rows, columns)
    return larger(rows / columns, 1) if kind == "original" else rows / columns


@dataclass(frozen=True)
class Split:
    """Orthogonalises the parts of a fused matrix one by one, and gives each the scale that its own shape asks for."""

    iteration: NewtonSchulz
    shares: tuple[int, ...]
    dim: int
    scale: str

    def __call__(self, x: Tensor) -> Tensor:
        unit, whole = x.shape[1 + self.dim] // sum(self.shares), _squared_scale(self.scale, *x.shape[1:])
        parts = x.split([unit * share for share in self.shares], 1 + self.dim)
        if len(set(self.shares)) == 1:
            parts = self.iteration(torch.cat(parts)).chunk(len(parts))
        else:
            parts = tuple(map(self.iteration, parts))
        scaled = [p.to(x.dtype) * math.sqrt(_squared_scale(self.scale, *p.shape[1:]) / whole) for p in parts]
        return torch.cat(scaled, 1 + self.dim)


@dataclass(frozen=True)
class MuonRule(Rule):
    momentum: float
    weight_decay: float
    beta2: float | None
    nesterov: bool
    scale: str
    batched: bool
    orthogonalise: NewtonSchulz | Split
    caution: bool
    cautious_decay: bool

    saves_count = False

    def matrices(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape if self.batched else (shape[0], math.prod(shape[1:]))

    def for_shape(self, shape: tuple[int, ...]) -> Rule:
        if len(shape) < 2:
            raise ValueError("Muon only supports 2D parameters and larger; put others in a group with use_muon=False")
        if isinstance(split := self.orthogonalise, Split) and self.matrices(shape)[split.dim - 2] % sum(split.shares):
            raise ValueError(f"dimension {split.dim} of its matrices cannot be split in the ratio {split.shares}")
        return self

    def moments(self) -> tuple[Moment, ...]:
        by_row = Moment("second_momentum_buffer", Kind.SQUARE, per="row")
        return (Moment("momentum_buffer"),) if self.beta2 is None else (Moment("momentum_buffer"), by_row)

    def update(self, w: Value, g: Value, s: State, step: Step) -> Value:
        s.momentum_buffer = lerp(g, s.momentum_buffer, self.momentum)
        u = matrix(
            self.orthogonalise, lerp(g, s.momentum_buffer, self.momentum) if self.nesterov else s.momentum_buffer
        )
        if self.beta2 is not None:  # all rows get about the same size, and the matrix keeps its norm
            squares, size = row_mean(u * u), step.rows * step.columns
            s.second_momentum_buffer = lerp(squares, s.second_momentum_buffer, self.beta2)
            root = sqrt(s.second_momentum_buffer) + 1e-10
            u = u * (sqrt(column_mean(squares) * size) / (sqrt(column_mean(squares / root**2) * size) + 1e-10) / root)
        if self.caution:
            u = agreeing(u, g)
        rate = step.lr * sqrt(_squared_scale(self.scale, step.rows, step.columns, maximum))
        return descend(w, rate * u, step.lr * self.weight_decay, self.cautious_decay)


class Muon(Optimizer):
    """`torch.optim.Muon`, and AdamW for the groups with `use_muon=False`. `for_model` makes those groups.

    A tensor of more than two dimensions is the matrix (first, rest), or with `batched=True` a batch of matrices.
    `split=3`, or a ratio such as `(4, 1, 1)`, takes a fused matrix apart along `split_dim`.
    """

    _more_options = tuple(_ADAMW)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients | Sequence[Coefficients] | str = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        ns_dtype: torch.dtype | str | None = None,
        beta2: float | None = None,
        use_muon: bool = True,
        batched: bool = False,
        split: int | Sequence[int] | None = None,
        split_dim: int = 0,
        caution: bool = False,
        cautious_decay: bool = False,
        maximize: bool = False,
        capturable: bool = False,
        **keywords: Unpack[Keywords],
    ) -> None:
        super().__init__(params, own_arguments(locals()), keywords)

    @classmethod
    def for_model(
        cls,
        model: torch.nn.Module,
        lr: float | Tensor = 1e-3,
        *,
        overrides: Mapping[str, str | Mapping[str, Any]] = {},
        adamw: Mapping[str, Any] = {},
        **options: Any,
    ) -> Self:
        """Muon for the hidden matrices and AdamW for the rest, both at the rate that AdamW would have.

        `overrides` maps a name, or a pattern with `*`, to "muon", to "adamw" or to options of a group. `adamw` has
        options for the AdamW groups.

        >>> model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 10))
        >>> fs.Muon.for_model(model, lr=3e-3).routing
        {'0.weight': 'muon', '0.bias': 'adamw', '1.bias': 'adamw', '1.weight': 'adamw'}
        """
        adamw = {key: options.pop(key) for key in ("betas",) if key in options} | dict(adamw)
        # With next to no ε, an update does not depend on the scale of the gradients.
        options = {"adjust_lr_fn": "match_rms_adamw", "eps": 1e-30, **options}
        optimizer = cls(routing.groups(model, overrides, adamw), lr, **options)
        engine_of(optimizer).attach(model)
        return optimizer

    @property
    def routing(self) -> dict[str, str]:
        """Each parameter's name, with "muon" or "adamw"."""
        param_list = self._engine.groups.read_params(self.param_groups)
        kinds = ["muon" if group["use_muon"] else "adamw" for group in self.param_groups]
        return {name: kinds[g] for name, g in zip(param_list.names, param_list.groups, strict=True)}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict) and not param_group.get("use_muon", self.defaults["use_muon"]):
            param_group.update(_ADAMW | param_group)
        super().add_param_group(param_group)

    def _check_shapes(self, group: dict[str, Any], options: GroupOptions) -> None:
        names = group.get("param_names") or ["a parameter"] * len(group["params"])
        for name, param in zip(names, group["params"], strict=True):
            if not torch.nn.parameter.is_lazy(param):
                options.for_param(name, param)

    @classmethod
    def _rule(cls, group: Group) -> Rule:
        decay, eps, cautions = group.number("weight_decay"), group.number("eps"), group.cautions()
        if not group.flag("use_muon"):
            betas = _BETAS if group.get("betas") is None else group.betas()
            return AdamRule(*betas, eps, None, decay, False, False, *cautions)
        scale = "original" if group["adjust_lr_fn"] is None else group["adjust_lr_fn"]
        scale = checks.choice("adjust_lr_fn", scale, _SCALES)
        iteration = NewtonSchulz(_table(group), eps, _dtype(group["ns_dtype"]))
        return MuonRule(
            group.number("momentum", high=1),
            decay,
            None if group["beta2"] is None else group.number("beta2", high=1, below=True),
            group.flag("nesterov"),
            scale,
            group.flag("batched"),
            iteration if group["split"] is None else Split(iteration, *_split(group), scale),
            *cautions,
        )


def _table(group: Group) -> tuple[Coefficients, ...]:
    given, passes = group["ns_coefficients"], checks.integer("ns_steps", group["ns_steps"])
    if passes >= 100:
        raise ValueError(f"invalid ns_steps: {passes} (it must be below 100)")
    if isinstance(given, str):
        checks.choice("ns_coefficients", given, ["polar_express"])
        return polar_express(passes)
    rows = given if isinstance(given, Sequence) and given and isinstance(given[0], Sequence) else [given] * passes
    if len(rows) != passes or not all(isinstance(row, Sequence) and len(row) == 3 for row in rows):
        raise ValueError(
            f"invalid ns_coefficients: {checks.shown(given)} (it must be three numbers, or three for each of ns_steps)"
        )
    numbers = ([checks.number("ns_coefficients", x, low=-math.inf) for x in row] for row in rows)
    return tuple((a, b, c) for a, b, c in numbers)


def _dtype(given: object) -> torch.dtype | None:
    return None if given is None else _DTYPES[checks.choice("ns_dtype", str(given).removeprefix("torch."), _DTYPES)]


def _split(group: Group) -> tuple[tuple[int, ...], int]:
    given, dim = group["split"], checks.integer("split_dim", group["split_dim"])
    if dim > 1:
        raise ValueError(f"invalid split_dim: {dim} (it must be 0 for rows, or 1 for columns)")
    is_ratio = isinstance(given, Sequence) and len(given) > 0
    parts = len(given) if is_ratio else checks.integer("split", given, low=1)
    if parts > _MOST_PARTS:
        raise ValueError(f"invalid split: {checks.shown(given)} (it must make at most {_MOST_PARTS:,} parts)")
    shares = [checks.integer("split", x, low=1) for x in given] if is_ratio else [1] * parts
    common = math.gcd(*shares)
    return tuple(share // common for share in shares), dim
