"""A user's rule with state of another shape, maxima of lines, and a periodic call."""

from dataclasses import dataclass

import torch

from fusedstep import rules


def sketch(g, old, beta):
    """The first three rows of g·gᵀ, averaged."""
    return torch.lerp(g.repeat(1, 3, 1)[:, :3] @ g.mT, old, beta)


def whiten(sketched):
    sketched = sketched / (1 + sketched.abs().amax((1, 2), keepdim=True))
    return torch.linalg.inv(torch.eye(sketched.shape[2], device=sketched.device) + sketched.mT @ sketched)


@dataclass(frozen=True)
class SketchRule(rules.Rule):
    beta: float = 0.8

    def __post_init__(self):
        if not 0 <= self.beta <= 1:
            raise ValueError("beta must be between 0 and 1")

    def moments(self):
        return rules.Moment("sketch", shape=(3, "rows")), rules.Moment("inverse", shape=("rows", "rows"))

    def update(self, w, g, s, step):
        s.sketch = rules.matrix(sketch, g, s.sketch, self.beta, like=s.sketch)
        s.inverse = rules.matrix(whiten, s.sketch, like=s.inverse, when=step.count % 2 == 1)
        u = rules.matrix(torch.matmul, s.inverse, g)
        rows = rules.row_max(abs(g))
        return w - step.lr * u * rules.column_max(rows) / (1 + rows * rules.column_max(g * g))


class Sketch(rules.RuleOptimizer, rule=SketchRule, lr=0.1):
    pass
