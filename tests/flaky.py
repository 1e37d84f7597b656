"""A rule with two calls of a matrix function that raises when a test says so."""

from dataclasses import dataclass, replace

import torch

from fusedstep import rules

FAILURES = []


def flaky(x):
    """It raises once for each entry of `FAILURES` that is True."""
    if FAILURES and FAILURES.pop(0):
        raise torch.linalg.LinAlgError("singular")
    return x.flip(1)


@dataclass(frozen=True)
class FlakyRule(rules.Rule):
    is_matrix: bool = True

    def for_shape(self, shape):
        return replace(self, is_matrix=len(shape) > 1)

    def moments(self):
        return (rules.Moment("m"), rules.Moment("size", per="row")) if self.is_matrix else ()

    def update(self, w, g, s, step):
        if not self.is_matrix:
            return w - step.lr * g / rules.norm(g)
        s.m, s.size = s.m + g, s.size + rules.row_mean(g)
        return w - step.lr * rules.matrix(flaky, rules.matrix(flaky, s.m) + s.size)


class Flaky(rules.RuleOptimizer, rule=FlakyRule, lr=0.1):
    pass
