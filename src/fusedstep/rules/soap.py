"""SOAP (Vyas et al., arXiv 2409.11321), with the options and the state of nikhilvyas/SOAP."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Self, Unpack

from fusedstep.compat import added_groups
from fusedstep.optimizer import own_arguments
from fusedstep.options import Group, Keywords
from fusedstep.rules import Kind, Moment, Rule, State, Step, Value, lerp, matrix, mean, routing, sqrt, where
from fusedstep.rules.adam import AdamRule
from fusedstep.rules.eigenbases import Axes, eigenvectors, observe, refresh, rotate
from fusedstep.rules.routing.routed import OF_ANY_GROUP, Routed
from fusedstep.util import checks

_OF_SOAP = ("shampoo_beta", "precondition_frequency", "max_precond_dim", "merge_dims", "precondition_1d")
_OPTIONS_OF = {
    True: (*OF_ANY_GROUP, "use_soap", "betas", *_OF_SOAP, "normalize_grads", "data_format", "correct_bias", "batched"),
    False: (*OF_ANY_GROUP, "use_soap", "betas", "is_embedding"),
}


@dataclass(frozen=True)
class SOAPRule(Rule):
    beta1: float
    beta2: float
    shampoo_beta: float
    eps: float
    weight_decay: float
    period: float
    longest: int  # a longer dimension has no factor
    merges: bool
    factors_vectors: bool
    normalizes: bool
    channels_last: bool
    corrects_bias: bool
    batched: bool
    axes: Axes | None = None  # `for_shape` sets it for a tensor that has a factor

    def matrices(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return super().matrices(shape if self.batched or len(shape) < 2 else (shape[0], math.prod(shape[1:])))

    def for_shape(self, shape: tuple[int, ...]) -> Rule:
        sizes = own = shape[-2:] if self.batched else shape
        moves = self.merges and self.channels_last and len(own) == 4
        if self.merges and len(own) > 1:
            sizes = _merged((own[0], own[3], own[1], own[2]) if moves else own, self.longest)
        factored = tuple(
            k for k, size in enumerate(sizes) if size <= self.longest and (own[1:] or self.factors_vectors)
        )
        return dataclasses.replace(self, axes=Axes(own, moves, sizes, factored) if factored and all(shape) else None)

    def moments(self) -> tuple[Moment, ...]:
        sizes = {k: self.axes.sizes[k] for k in self.axes.factored} if self.axes else {}
        shaped = (Moment(f"{stem}{k}", shape=(size, size)) for stem in ("GG", "Q") for k, size in sizes.items())
        return Moment("exp_avg"), Moment("exp_avg_sq", Kind.SQUARE), *shaped

    def update(self, w: Value, g: Value, s: State, step: Step) -> Value:
        t, axes = step.count - 1, self.axes
        keys = [moment.key for moment in self.moments()[2:]]
        factors, bases = ([getattr(s, key) for key in keys if key.startswith(stem)] for stem in ("GG", "Q"))
        if axes:
            g, *factors = matrix(observe, g, axes, self.shampoo_beta, *factors, *bases, like=(g, *factors))
        m = lerp(g, s.exp_avg, where(t > 0, self.beta1, 1))
        v = lerp(g * g, s.exp_avg_sq, where(t > 0, self.beta2, 1))
        u = m / (sqrt(v) + where(t > 0, self.eps, 1))
        if axes:
            u = matrix(rotate, u, axes, True, *bases)
            bases = matrix(eigenvectors, *factors, like=bases, when=t == 0)
            is_due = (t > 0) & (t % self.period == 0)
            m, v, *bases = matrix(refresh, m, v, axes, *factors, *bases, like=(m, v, *bases), when=is_due)
        for key, new in zip(("exp_avg", "exp_avg_sq", *keys), (m, v, *factors, *bases), strict=True):
            setattr(s, key, new)
        if self.normalizes:
            u = u / (sqrt(mean(u * u)) + 1e-30)
        correction = sqrt(1 - self.beta2**t) / (1 - self.beta1**t) if self.corrects_bias else 1
        return (w - where(t > 0, step.lr * correction, 0) * u) * where(t > 0, 1 - step.lr * self.weight_decay, 1)


def _merged(shape: tuple[int, ...], longest: int) -> tuple[int, ...]:
    sizes = [1]
    for size in shape:
        if sizes[-1] == 1 or sizes[-1] * size <= longest:
            sizes[-1] *= size
        else:
            sizes.append(size)
    return tuple(size for size in sizes if size > 1) or (1,)


class SOAP(Routed):
    """SOAP, which is Adam in the eigenbasis of Shampoo's preconditioner. It takes fewer steps, and much more memory.

    It has the arguments and defaults of nikhilvyas/SOAP, and loads its checkpoints. Groups with `use_soap=False` get
    AdamW instead, and `SOAP.for_model` sorts a model's parameters into such groups. A group with `batched=True` takes
    the last two dimensions as matrices, and the others as a batch.

    Each dimension of a tensor has a factor F and a basis Q. A tensor's first step sets Q to the eigenvectors of F, and
    moves nothing. After that, a matrix w with the gradient g changes as follows:

        r = Q₀ᵀ·g·Q₁
        m = β₁·m + (1 − β₁)·r
        v = β₂·v + (1 − β₂)·r²
        w = (w − lr·Q₀·(m / (√v + ε))·Q₁ᵀ)·(1 − lr·λ)
        F₀ = β·F₀ + (1 − β)·g·gᵀ, and F₁ likewise with gᵀ·g

    Args:
        params: The parameters, `(name, parameter)` pairs, or parameter groups.
        lr: The learning rate.
        betas: The decays β₁ and β₂.
        shampoo_beta: The decay β of the factors. A negative number stands for β₂.
        eps: The term ε.
        weight_decay: The weight decay λ.
        precondition_frequency: The number of steps between two refreshes of the bases.
        max_precond_dim: A dimension that is longer than this has no factor.
        merge_dims: Joins neighbouring dimensions for as long as their product is at most `max_precond_dim`.
        precondition_1d: Gives vectors a factor too.
        normalize_grads: Divides each tensor's update by its root mean square.
        data_format: With "channels_last", `merge_dims` takes a tensor of four dimensions to be in NHWC order.
        correct_bias: Multiplies the rate by √(1 − β₂ᵗ) / (1 − β₁ᵗ).
        maximize: Maximizes the objective instead of minimizing it.

    Example:
        >>> import torch
        >>> import fusedstep as fs
        >>> weight = torch.nn.Parameter(torch.zeros(2, 2))
        >>> optimizer = fs.SOAP([weight], lr=0.1)
        >>> weight.grad = torch.tensor([[3.0, 0.0], [0.0, -40.0]])
        >>> for _ in range(2):  # the first step only finds the bases
        ...     optimizer.step()
        >>> weight.detach().diagonal().round(decimals=2)
        tensor([-0.1000,  0.1000])

    Reference:
        Vyas et al., "SOAP: Improving and Stabilizing Shampoo using Adam", arXiv 2409.11321.
    """

    rule_name = "soap"
    _more_options = ("use_soap", "batched", added_groups.RATIO)
    _implied: ClassVar[Mapping[str, Any]] = {"use_soap": True, "batched": False, added_groups.RATIO: None}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 3e-3,
        betas: tuple[float, float] = (0.95, 0.95),
        shampoo_beta: float = -1,
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        precondition_frequency: int = 10,
        max_precond_dim: int = 10000,
        merge_dims: bool = False,
        precondition_1d: bool = False,
        normalize_grads: bool = False,
        data_format: str = "channels_first",
        correct_bias: bool = True,
        *,
        maximize: bool = False,
        **keywords: Unpack[Keywords],
    ) -> None:
        super().__init__(params, own_arguments(locals()), **keywords)
        self._router = self._model = None

    @classmethod
    def for_model(
        cls,
        model: torch.nn.Module,
        lr: float | Tensor = 3e-3,
        *,
        overrides: Mapping[str, str | Mapping[str, Any]] = {},
        adamw: Mapping[str, Any] = {},
        embedding_lr: float | None = None,
        head_lr: float | None = None,
        vector_lr: float | None = None,
        **options: Any,
    ) -> Self:
        """SOAP for the hidden matrices and AdamW for the rest, so that no factor has the size of a vocabulary.

        It sorts the parameters as `Muon.for_model` does, but splits no matrix. It also takes the arguments of `SOAP`.

        Args:
            model: The model. Its embeddings, output head and vectors go to AdamW, and frozen parameters are left out.
            lr: The learning rate of all tensors that are not given another.
            overrides: Maps a parameter's name, or a pattern with `*`, to "soap", to "adamw" or to options of a group.
            adamw: Options of the AdamW groups, whose `betas` are otherwise (0.9, 0.95).
            embedding_lr: The learning rate of embeddings and other tables, and of a head that is tied to one.
            head_lr: The learning rate of the output layers.
            vector_lr: The learning rate of vectors, and of tables of gains or biases.

        Example:
            >>> import torch
            >>> import fusedstep as fs
            >>> model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 10))
            >>> fs.SOAP.for_model(model).routing
            {'0.weight': 'soap', '0.bias': 'adamw', '1.bias': 'adamw', '1.weight': 'adamw'}
        """
        rates = {"embedding_lr": embedding_lr, "head_lr": head_lr, "vector_lr": vector_lr}
        router = routing.Router.checked(overrides, adamw, rates, False, cls.rule_name)
        return cls._routed(model, router, _OPTIONS_OF, {"lr": lr, **options})

    @classmethod
    def _rule(cls, group: Group) -> Rule:
        (beta1, beta2), eps, decay = group.betas(), group.number("eps"), group.number("weight_decay")
        if not checks.flag("use_soap", group.get("use_soap", True)):
            return AdamRule(
                beta1, beta2, eps, None, decay, amsgrad=False, eps_hat=False, caution=False, cautious_decay=False
            )
        shampoo_beta = group.number("shampoo_beta", low=-math.inf, high=1)
        data_format = checks.choice("data_format", group["data_format"], ("channels_first", "channels_last"))
        return SOAPRule(
            beta1=beta1,
            beta2=beta2,
            shampoo_beta=beta2 if shampoo_beta < 0 else shampoo_beta,
            eps=eps,
            weight_decay=decay,
            period=float(checks.integer("precondition_frequency", group["precondition_frequency"], low=1)),
            longest=checks.integer("max_precond_dim", group["max_precond_dim"]),
            merges=group.flag("merge_dims"),
            factors_vectors=group.flag("precondition_1d"),
            normalizes=group.flag("normalize_grads"),
            channels_last=data_format == "channels_last",
            corrects_bias=group.flag("correct_bias"),
            batched=checks.flag("batched", group.get("batched", False)),
        )

    @classmethod
    def _migrate(cls, entry: dict[str, Any], group: dict[str, Any], param: Tensor) -> dict[str, Any]:
        """The original keeps lists, does not count a tensor's first step, and goes by the options of that step."""
        if not isinstance(entry.get("GG"), list):
            return entry
        for stem in ("GG", "Q"):
            entry |= {f"{stem}{k}": x for k, x in enumerate(entry.pop(stem, None) or ()) if isinstance(x, Tensor)}
        group["precondition_frequency"] = entry.pop("precondition_frequency", group["precondition_frequency"])
        if (beta := entry.pop("shampoo_beta", None)) is not None and (
            group["shampoo_beta"] >= 0 or beta != group["betas"][1]
        ):
            group["shampoo_beta"] = beta
        return entry | {"step": entry["step"] + 1} if "step" in entry else entry
