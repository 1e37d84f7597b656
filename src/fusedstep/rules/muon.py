"""Muon (Jordan et al., 2024), with the scale of Liu et al., arXiv 2502.16982, and NorMuon (Li et al., 2510.05491)."""

from __future__ import annotations

import dataclasses
import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Self, Unpack

from fusedstep.compat import added_groups
from fusedstep.compiler.matrix_calls import MOST_IN_HALF, matrix_in_half
from fusedstep.compiler.rule import DeviceRule
from fusedstep.optimizer import own_arguments
from fusedstep.options import OPTIONS, Group, GroupOptions, Keywords, KeywordsButCapturable, show_keywords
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
    where,
)
from fusedstep.rules.adam import AdamRule
from fusedstep.rules.cautious import agreeing, descend
from fusedstep.rules.newton_schulz import Coefficients, NewtonSchulz, polar_express
from fusedstep.rules.routing.routed import ADAMW, BETAS, OF_ANY_GROUP, Routed
from fusedstep.util import checks, signatures

_MOST_PARTS = 65536  # of a split matrix
_SCALES = ("original", "match_rms_adamw", "spectral_unclamped")
_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32, "float64": torch.float64}
_NO_EPS = 1e-20  # below this, ε is too small to bring a matrix whose momentum fades to rest
_NORMUON_BETA2 = 0.95
# Where `for_model` departs from the constructor. With next to no ε, an update does not depend on the gradients' scale.
_FOR_MODEL: dict[str, Any] = {"adjust_lr_fn": "match_rms_adamw", "eps": 1e-30}
# The options of a group that have an effect, by its `use_muon`.
_OF_BOTH = (*OF_ANY_GROUP, "use_muon", "caution", "cautious_decay")
_OF_MUON = ("momentum", "nesterov", "ns_coefficients", "ns_steps", "ns_dtype", "adjust_lr_fn", "beta2", "normuon")
_OPTIONS_OF = {
    True: (*_OF_BOTH, *_OF_MUON, "batched", "split", "split_dim", "split_repeats"),
    False: (*_OF_BOTH, "betas", "is_embedding"),
}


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
    repeats: int  # of the pattern of `shares`; the pieces at one place in the pattern make one part
    scale: str

    never_raises: ClassVar[bool] = True

    def __call__(self, x: Tensor) -> Tensor:
        axis = 1 + self.dim
        whole = _squared_scale(self.scale, *x.shape[1:])
        patterns = x.unflatten(axis, (self.repeats, -1))
        unit = patterns.shape[axis + 1] // sum(self.shares)
        pieces = patterns.split([unit * share for share in self.shares], axis + 1)
        parts: Sequence[Tensor] = [piece.flatten(axis, axis + 1) for piece in pieces]
        if len(set(self.shares)) == 1:
            parts = self.iteration(torch.cat(list(parts))).chunk(len(parts))
        else:
            parts = [self.iteration(part) for part in parts]
        scaled = [p.to(x.dtype) * math.sqrt(_squared_scale(self.scale, *p.shape[1:]) / whole) for p in parts]
        return torch.cat([part.unflatten(axis, (self.repeats, -1)) for part in scaled], axis + 1).reshape(x.shape)


@dataclass(frozen=True)
class MuonRule(DeviceRule):
    momentum: float
    weight_decay: float
    beta2: float | None
    nesterov: bool
    scale: str
    batched: bool
    orthogonalise: NewtonSchulz | Split
    caution: bool
    cautious_decay: bool
    evens: Literal["row", "column", "longer_side"]  # what NorMuon evens out; `for_shape` settles the last
    rests: bool  # a matrix whose gradient is all zeros only decays
    in_half: bool = False  # the passes write and read the iteration's fp16 themselves; `for_tensor` settles it

    saves_count = False

    def matrices(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape if self.batched else (shape[0], math.prod(shape[1:]))

    def for_shape(self, shape: tuple[int, ...]) -> Rule:
        if len(shape) < 2:
            raise ValueError("Muon only supports 2D parameters and larger; put others in a group with use_muon=False")
        sides = self.matrices(shape)[-2:]
        if isinstance(split := self.orthogonalise, Split) and sides[split.dim] % (sum(split.shares) * split.repeats):
            times = f", {split.repeats} times over" if split.repeats > 1 else ""
            raise ValueError(
                f"dimension {split.dim} of its matrices cannot be split in the ratio {split.shares}{times}"
            )
        if self.evens == "longer_side":
            return dataclasses.replace(self, evens="row" if sides[0] >= sides[1] else "column")
        return self

    def for_tensor(self, param: Tensor) -> Rule:
        """A pass can scale only a whole tensor, so that must be one matrix, on one rank, and not be split."""
        is_one_matrix = type(param) in (Tensor, torch.nn.Parameter) and len(self.matrices(tuple(param.shape))) == 2
        is_half = isinstance(self.orthogonalise, NewtonSchulz) and self.orthogonalise.dtype in (None, torch.float16)
        fits = param.is_cuda and param.dtype is not torch.float64 and param.numel() < MOST_IN_HALF
        return dataclasses.replace(self, in_half=True) if is_one_matrix and is_half and fits else self

    def moments(self) -> tuple[Moment, ...]:
        by_line = Moment("second_momentum_buffer", Kind.SQUARE, per="column" if self.evens == "column" else "row")
        return (Moment("momentum_buffer"),) if self.beta2 is None else (Moment("momentum_buffer"), by_line)

    def update(self, w: Value, g: Value, s: State, step: Step) -> Value:
        s.momentum_buffer = lerp(g, s.momentum_buffer, self.momentum)
        x = lerp(g, s.momentum_buffer, self.momentum) if self.nesterov else s.momentum_buffer
        if self.in_half and isinstance(self.orthogonalise, NewtonSchulz):
            u = matrix_in_half(dataclasses.replace(self.orthogonalise, eps=1.0), x, self.orthogonalise.eps)
        else:
            u = matrix(self.orthogonalise, x)
        if self.beta2 is not None:  # all rows, or all columns, get about the same size, and the matrix keeps its norm
            along, across = (column_mean, row_mean) if self.evens == "column" else (row_mean, column_mean)
            squares = along(u * u)
            size = step.rows * step.columns
            s.second_momentum_buffer = lerp(squares, s.second_momentum_buffer, self.beta2)
            root = sqrt(s.second_momentum_buffer) + 1e-10
            u = u * (sqrt(across(squares) * size) / (sqrt(across(squares / root**2) * size) + 1e-10) / root)
        if self.caution:
            u = agreeing(u, g)
        rate = step.lr * sqrt(_squared_scale(self.scale, step.rows, step.columns, maximum))
        if self.rests:
            activity = column_mean(row_mean(g != 0)) if self.batched else step.grad_norm
            rate = where(activity > 0, rate, 0)
        return descend(w, rate * u, step.lr * self.weight_decay, self.cautious_decay)


class ForModelKeywords(Keywords, total=False):
    """What `Muon.for_model` passes on, for editors and type checkers: AdamW's `betas`, and Muon's own arguments."""

    betas: tuple[float, float]
    weight_decay: float
    momentum: float
    nesterov: bool
    ns_coefficients: Coefficients | Sequence[Coefficients] | str
    eps: float
    ns_steps: int
    adjust_lr_fn: str | None
    ns_dtype: torch.dtype | str | None
    beta2: float | None
    normuon: bool | str
    use_muon: bool
    batched: bool
    split: int | Sequence[int] | None
    split_dim: int
    split_repeats: int
    caution: bool
    cautious_decay: bool
    maximize: bool


class Muon(Routed):
    """Muon, which steps along the orthogonal matrix nearest to the momentum. It suits a model's hidden matrices.

    It has the arguments, defaults and state of `torch.optim.Muon`. Groups with `use_muon=False` get AdamW instead, and
    `Muon.for_model` sorts a model's parameters into such groups.

    A weight w with the gradient g changes as follows:

        b = μ·b + (1 − μ)·g
        u = NewtonSchulz(μ·b + (1 − μ)·g)
        w = (1 − lr·λ)·w − lr·scale·u

    NewtonSchulz divides a matrix X by its norm, and then repeats X = a₁·X + a₂·(XXᵀ)·X + a₃·(XXᵀ)²·X. A tensor of more
    than two dimensions is the matrix (first, rest).

    Args:
        params: The parameters, `(name, parameter)` pairs, or parameter groups.
        lr: The learning rate.
        weight_decay: The weight decay λ.
        momentum: The momentum μ.
        nesterov: With False, b itself is orthogonalised.
        ns_coefficients: The numbers a₁, a₂ and a₃, or three such for each pass, or "polar_express".
        eps: The floor of the norm by which a matrix is divided. Below 1e-20, a matrix whose gradient is all zeros
            only decays. An AdamW group has its own, 1e-8 by default.
        ns_steps: The number of passes of the iteration.
        adjust_lr_fn: The scale: √max(rows / columns, 1) for None or "original", 0.2·√max(rows, columns) for
            "match_rms_adamw", and √(rows / columns) for "spectral_unclamped".
        ns_dtype: The dtype of the iteration. None is fp16 on a GPU, and fp32 elsewhere.
        beta2: The decay of NorMuon's average of squares, 0.95 by default. A number also turns NorMuon on.
        normuon: True turns on NorMuon, which evens out the rows of u. "longer_side" evens out the columns of a matrix
            that has more columns than rows, and the rows of any other.
        use_muon: With False, a group gets AdamW, with `betas=(0.9, 0.95)` unless it has its own.
        batched: Takes the last two dimensions as matrices, and the others as a batch.
        split: Takes a fused matrix apart into this many equal parts, or in a ratio such as `(4, 1, 1)`.
        split_dim: 0 splits the rows, and 1 the columns.
        split_repeats: How often the pattern of `split` repeats, where the parts are interleaved, as head by head.
        caution: Drops the elements of an update that disagree with the gradient's sign, and scales up the rest.
        cautious_decay: Decays a weight only where the update shrinks it too.
        maximize: Maximizes the objective instead of minimizing it.
        capturable: Allows the step to be captured in a CUDA graph.

    Example:
        >>> import torch
        >>> import fusedstep as fs
        >>> weight = torch.nn.Parameter(torch.zeros(2, 2))
        >>> optimizer = fs.Muon([weight], lr=0.1)
        >>> weight.grad = torch.tensor([[3.0, 0.0], [0.0, -40.0]])
        >>> optimizer.step()
        >>> weight.detach().diagonal().round(decimals=2)  # both moved about as far
        tensor([-0.1100,  0.0700])

    Reference:
        Jordan et al., "Muon: An optimizer for hidden layers in neural networks", 2024. The scale that matches AdamW is
        from Liu et al., arXiv 2502.16982, and NorMuon from Li et al., arXiv 2510.05491.
    """

    rule_name = "muon"
    _more_options = (*ADAMW, added_groups.RATIO, "normuon", "split_repeats")
    _implied: ClassVar[Mapping[str, Any]] = {"normuon": False, "split_repeats": 1, added_groups.RATIO: None}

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
        normuon: bool | str = False,
        use_muon: bool = True,
        batched: bool = False,
        split: int | Sequence[int] | None = None,
        split_dim: int = 0,
        split_repeats: int = 1,
        caution: bool = False,
        cautious_decay: bool = False,
        maximize: bool = False,
        capturable: bool = False,
        **keywords: Unpack[KeywordsButCapturable],
    ) -> None:
        defaults = own_arguments(locals())
        for key in ("normuon", "split_repeats"):
            if defaults[key] is self._implied[key]:
                del defaults[key]
        super().__init__(params, defaults, **keywords)
        self._router = self._model = None  # only now: in torch 2.16, Dynamo loses what is set before that call

    @classmethod
    def for_model(
        cls,
        model: torch.nn.Module,
        lr: float | Tensor = 1e-3,
        *,
        overrides: Mapping[str, str | Mapping[str, Any]] = {},
        adamw: Mapping[str, Any] = {},
        embedding_lr: float | None = None,
        head_lr: float | None = None,
        vector_lr: float | None = None,
        split_heads: bool = False,
        **options: Unpack[ForModelKeywords],
    ) -> Self:
        """Muon for the hidden matrices and AdamW for the rest, both at the learning rate that AdamW would have.

        It also takes the arguments of `Muon`. Two of them have other defaults here: `adjust_lr_fn="match_rms_adamw"`
        gives Muon's update the size of AdamW's, and `eps=1e-30` makes it independent of the gradients' scale.

        Args:
            model: The model. Its embeddings, output head and vectors go to AdamW, and frozen parameters are left out.
            lr: The learning rate of all tensors that are not given another.
            overrides: Maps a parameter's name, or a pattern with `*`, to "muon", to "adamw" or to options of a group.
            adamw: Options of the AdamW groups, such as `{"lr": 1e-3}`.
            embedding_lr: The learning rate of embeddings and other tables, and of a head that is tied to one.
            head_lr: The learning rate of the output layers.
            vector_lr: The learning rate of vectors, and of tables of gains or biases.
            split_heads: Orthogonalises the queries, keys and values of each attention head by themselves.
            betas: AdamW's decays, unless `adamw` has its own.

        Example:
            >>> import torch
            >>> import fusedstep as fs
            >>> model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 10))
            >>> fs.Muon.for_model(model, lr=3e-3).routing
            {'0.weight': 'muon', '0.bias': 'adamw', '1.bias': 'adamw', '1.weight': 'adamw'}
        """
        arguments: dict[str, Any] = {**_FOR_MODEL, **options}
        if "betas" in arguments:
            adamw = {"betas": arguments.pop("betas"), **adamw}
        rates = {"embedding_lr": embedding_lr, "head_lr": head_lr, "vector_lr": vector_lr}
        router = routing.Router.checked(overrides, adamw, rates, split_heads, cls.rule_name)
        return cls._routed(model, router, _OPTIONS_OF, {"lr": lr, **arguments})

    def _check_shapes(self, group: dict[str, Any], options: GroupOptions) -> None:
        names = group.get("param_names") or ["a parameter"] * len(group["params"])
        for name, param in zip(names, group["params"], strict=True):
            if not torch.nn.parameter.is_lazy(param):
                options.for_param(name, param)

    @classmethod
    def _rule(cls, group: Group) -> Rule:
        weight_decay = group.number("weight_decay")
        eps = group.number("eps")
        caution, cautious_decay = group.cautions()
        if not group.flag("use_muon"):
            beta1, beta2 = BETAS if group.get("betas") is None else group.betas()
            return AdamRule(
                beta1=beta1,
                beta2=beta2,
                eps=eps,
                l2=None,
                decay=weight_decay,
                amsgrad=False,
                eps_hat=False,
                caution=caution,
                cautious_decay=cautious_decay,
            )
        scale = "original" if group["adjust_lr_fn"] is None else group["adjust_lr_fn"]
        scale = checks.choice("adjust_lr_fn", scale, _SCALES)
        iteration = NewtonSchulz(_table(group), eps, _dtype(group["ns_dtype"]), in_place=True)
        normuon_beta2, evens = _normuon(group)
        return MuonRule(
            momentum=group.number("momentum", high=1),
            weight_decay=weight_decay,
            beta2=normuon_beta2,
            nesterov=group.flag("nesterov"),
            scale=scale,
            batched=group.flag("batched"),
            orthogonalise=iteration if group["split"] is None else Split(iteration, *_split(group), scale=scale),
            caution=caution,
            cautious_decay=cautious_decay,
            evens=evens,
            rests=eps < _NO_EPS,
        )


def _show_keywords_of_for_model() -> None:
    for_model = vars(Muon)["for_model"].__func__
    betas = inspect.Parameter("betas", inspect.Parameter.KEYWORD_ONLY, default=BETAS, annotation=tuple[float, float])
    muons = [each for each in signatures.named(Muon) if each.name not in OPTIONS]
    muons = [each.replace(default=_FOR_MODEL.get(each.name, each.default)) for each in muons]
    signatures.add_keywords(for_model, [betas, *muons])
    show_keywords(for_model, for_model)


_show_keywords_of_for_model()


def _table(group: Group) -> tuple[Coefficients, ...]:
    given = group["ns_coefficients"]
    passes = checks.integer("ns_steps", group["ns_steps"])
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


def _normuon(group: Group) -> tuple[float | None, Literal["row", "longer_side"]]:
    given = group.get("normuon", False)
    if not isinstance(given, bool | None) and given != "longer_side":
        raise ValueError(
            f"invalid normuon: {checks.shown(given)} (it must be True, False or 'longer_side'; beta2 is its decay)"
        )
    evens: Literal["row", "longer_side"] = "longer_side" if given == "longer_side" else "row"
    if group["beta2"] is not None:
        return group.number("beta2", high=1, below=True), evens
    return (_NORMUON_BETA2 if given else None), evens


def _split(group: Group) -> tuple[tuple[int, ...], int, int]:
    given = group["split"]
    dim = checks.integer("split_dim", group["split_dim"])
    if dim > 1:
        raise ValueError(f"invalid split_dim: {dim} (it must be 0 for rows, or 1 for columns)")
    is_ratio = isinstance(given, Sequence) and len(given) > 0
    parts = len(given) if is_ratio else checks.integer("split", given, low=1)
    if parts > _MOST_PARTS:
        raise ValueError(f"invalid split: {checks.shown(given)} (it must make at most {_MOST_PARTS:,} parts)")
    shares = [checks.integer("split", x, low=1) for x in given] if is_ratio else [1] * parts
    common = math.gcd(*shares)
    repeats = checks.integer("split_repeats", group.get("split_repeats", 1), low=1)
    return tuple(share // common for share in shares), dim, repeats
