"""Plain float64 loops for every optimizer, written from the papers. Nothing here imports fusedstep.

    oracle = Oracle("AdamW", params, lr=0.1, clip=("global", 1.0))
    outcome = oracle.step([p.grad for p in params])
    oracle.weights[0], oracle.state[0]["exp_avg"], oracle.average[0], outcome.grad_norm

`params` is a list of tensors or of groups, as in torch. They are copied to the CPU in float64; a complex tensor
becomes pairs of reals (see `wide`). `clip` is None, a number, ("global", limit[, p]), ("tensor", limit),
("lagged", limit) or ("value", limit).
"""

import math
from dataclasses import dataclass, field

import torch
from oracle_rules import ADAM_FAMILY, DEFAULTS, RULES, adam_direction, bert_factor, prodigy_estimate

SHARED = {"weight_decay": 0, "maximize": False, "is_embedding": False}


def wide(tensor):
    """A dense float64 copy on the CPU, with a last dimension of 2 in place of a complex dtype."""
    tensor = tensor.detach().cpu()
    if tensor.is_sparse:
        dense = torch.zeros(tensor.shape, dtype=torch.float64)
        return dense.index_put_(tuple(tensor._indices()), tensor._values().double(), accumulate=True)
    tensor = tensor.resolve_conj().resolve_neg()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).to(torch.float64, copy=True).contiguous()


def norm(tensors, p=2):
    values = torch.cat([torch.zeros(1, dtype=torch.float64), *(t.reshape(-1).abs() for t in tensors)])
    largest = values.max().item()
    if p == math.inf or largest == 0 or not math.isfinite(largest):
        return largest
    return largest * ((values / largest) ** p).sum().item() ** (1 / p)


def shrink(size, limit):
    """The factor of torch's `clip_grad_norm_`."""
    return min(1.0, limit / (size + 1e-6))


@dataclass
class Outcome:
    applied: bool
    grad_norm: float
    clip_factor: float | None = None
    tensors: dict = field(default_factory=dict)  # index: (grad_norm, weight_norm, update_norm)


class Oracle:
    """Tensors are known by their index over all groups. `weights` and `groups` may be edited between steps."""

    def __init__(self, name, params, *, clip=None, schedule=None, ema=None, **options):
        self.name, self.ema = name, ema
        self.clip = ("global", clip) if isinstance(clip, int | float) else clip
        self.defaults = self._known(SHARED | DEFAULTS[name], options)
        if isinstance(schedule, str):
            self.defaults["schedule"], schedule = schedule, None
        self.of_options = dict(schedule) if isinstance(schedule, dict) else {}
        schedule = self.of_options.pop("lr", None) if self.of_options else schedule
        self.schedule = schedule or (lambda step: 1.0)
        self.own_schedule = name == "BertAdam" and schedule is None
        self.groups, self.group_of, self.weights, self.state, self.counts = [], [], [], [], []
        self.average, self.row_counts = {}, {}
        self.steps, self.lagged_factor = 0, 1.0
        self.shared = {}  # what a rule knows of all tensors
        params = list(params)
        for group in params if isinstance(params[0], dict) else [{"params": params}]:
            self.add_param_group(group)

    @staticmethod
    def _known(defaults, options):
        assert options.keys() <= defaults.keys(), f"the oracle has no {options.keys() - defaults.keys()}"
        return defaults | options

    def add_param_group(self, group):
        self.groups.append(self._known(self.defaults, {k: v for k, v in group.items() if k != "params"}))
        for param in group["params"]:
            self.group_of.append(self.groups[-1])
            self.weights.append(wide(param))
            self.state.append({})
            self.counts.append(0)

    def step(self, gradients):
        """`gradients` has a true gradient, dense or sparse, or None, for each tensor."""
        assert len(gradients) == len(self.weights)
        true = {i: wide(g) for i, g in enumerate(gradients) if g is not None}
        p = self.clip[2] if self.clip and len(self.clip) > 2 else 2
        total = norm(true.values(), p)
        if not true or not all(g.isfinite().all() for g in true.values()):
            return Outcome(False, total)
        clipped, factor = self._clipped(true, total)
        outcome = Outcome(True, total, factor)
        self.shared["global_norm"] = norm(clipped.values())
        if self.name == "Prodigy":
            signed = {i: -g if self.group_of[i]["maximize"] else g for i, g in clipped.items()}
            parts = [
                (self.weights[i], g, self.state[i], self._next_rate(i), self._options(i)) for i, g in signed.items()
            ]
            self.shared = prodigy_estimate(parts, self.shared)
        for i, g in clipped.items():
            before = self.weights[i]
            present = gradients[i]._indices()[0].cpu() if gradients[i].is_sparse else None
            self._update(i, g, present)
            outcome.tensors[i] = norm([true[i]]), norm([self.weights[i]]), norm([self.weights[i] - before])
        self.steps += 1
        return outcome

    def _clipped(self, true, total):
        kind, limit = self.clip[:2] if self.clip else (None, None)
        if kind == "value":
            return {i: g.clamp(-limit, limit) for i, g in true.items()}, None
        factors = {}
        for i, g in true.items():
            own_limit = (
                limit if kind == "tensor" else self.group_of[i]["max_grad_norm"] if self.name == "BertAdam" else -1
            )
            if kind == "global":
                factors[i] = shrink(total, limit)
            elif kind == "lagged":
                factors[i] = min(self.lagged_factor, shrink(norm([g]), limit))
            else:
                factors[i] = shrink(norm([g]), own_limit) if own_limit > 0 else 1.0
        if kind == "lagged":
            self.lagged_factor = shrink(total, limit)
        return {i: g * factors[i] for i, g in true.items()}, min(factors.values())

    def _options(self, i):
        group = self.group_of[i]
        return group | {key: group[key] * factor(self.steps + 1) for key, factor in self.of_options.items()}

    def _next_rate(self, i):
        options = self.group_of[i]
        factor = bert_factor(self.counts[i] + 1, options) if self.own_schedule else self.schedule(self.steps + 1)
        return options["lr"] * factor

    def _update(self, i, g, present):
        w, options, old, lr = self.weights[i], self._options(i), self.state[i], self._next_rate(i)
        self.counts[i] = t = self.counts[i] + 1
        # Masks over rows: those whose moments are written, and those whose weights are.
        written = moved = torch.tensor(True)
        if present is not None or options["is_embedding"] or i in self.row_counts:
            column = (len(w),) + (1,) * (w.dim() - 1)
            written = moved = torch.ones(column, dtype=torch.bool)
            if present is not None:
                written = moved = torch.zeros(column, dtype=torch.bool).index_fill_(0, present, True)
            if options["is_embedding"]:
                moved = written & (g != 0).reshape(len(w), -1).any(1).reshape(column)
            if self.name in ADAM_FAMILY:
                self.row_counts[i] = self.row_counts.get(i, t - 1) + moved.double()
                t = self.row_counts[i].clamp(min=1)
        new = dict(old)
        updated = RULES[self.name](w, -g if options["maximize"] else g, new, t, lr, options | self.shared)
        self.weights[i] = torch.where(moved, updated, w)
        start = options.get("initial_accumulator_value", 0)
        self.state[i] = {
            key: torch.where(written, torch.as_tensor(value, dtype=w.dtype), old.get(key, start))
            for key, value in new.items()
        }
        if self.ema is not None:
            average = self.average.get(i, w)
            self.average[i] = torch.where(written, self.ema * average + (1 - self.ema) * self.weights[i], average)

    def predicted(self, i, steps):
        """w − steps·η·d, with the rate of the next update."""
        s, options = self.state[i], self.group_of[i]
        if not s:
            return self.weights[i]
        t = self.row_counts[i].clamp(min=1) if i in self.row_counts else self.counts[i]
        if self.name == "SGD":
            direction = s["momentum_buffer"]
        elif self.name == "BertAdam":
            correction = (1 - options["b2"] ** t) ** 0.5 / (1 - options["b1"] ** t) if options["is_embedding"] else 1
            direction = correction * s["next_m"] / (s["next_v"].sqrt() + options["e"])
        else:
            direction = adam_direction(s, t, options)
        return self.weights[i] - steps * self._next_rate(i) * direction
