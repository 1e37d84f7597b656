"""The language in which an optimizer's mathematics is written, and one module for each of ours.

docs/rules.md teaches it.
"""

from fusedstep.compiler.draws import rand_like, randn_like
from fusedstep.compiler.formats.moments import Kind
from fusedstep.compiler.matrix_calls import matrix
from fusedstep.compiler.reductions import (
    column_max,
    column_mean,
    every,
    mean,
    norm,
    row_max,
    row_mean,
    sum_over_tensors,
    total,
)
from fusedstep.compiler.rule import Moment, Rule, State, Step
from fusedstep.compiler.values import (
    Number,
    Value,
    atan2,
    clamp,
    cos,
    exp,
    floor,
    lerp,
    log,
    maximum,
    minimum,
    sign,
    sqrt,
    where,
)
from fusedstep.rules.custom.checking import check
from fusedstep.rules.custom.eager import Eager
from fusedstep.rules.custom.rule_optimizer import RuleOptimizer
from fusedstep.rules.newton_schulz import NewtonSchulz

__all__ = [
    "Eager",
    "Kind",
    "Moment",
    "NewtonSchulz",
    "Number",
    "Rule",
    "RuleOptimizer",
    "State",
    "Step",
    "Value",
    "atan2",
    "check",
    "clamp",
    "column_max",
    "column_mean",
    "cos",
    "every",
    "exp",
    "floor",
    "lerp",
    "log",
    "matrix",
    "maximum",
    "mean",
    "minimum",
    "norm",
    "rand_like",
    "randn_like",
    "row_max",
    "row_mean",
    "sign",
    "sqrt",
    "sum_over_tensors",
    "total",
    "where",
]
