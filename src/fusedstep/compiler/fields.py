"""The fields of a step: the named float64 numbers through which the host and the programs talk to each other.

A *single* is one number for the whole step, and a *column* has one for each tensor. A program reads them with
`single(name)` and `column(name)`. Those that the host writes or reads are declared here, and any other field exists
because an earlier program writes it. Reading a field of neither kind is an error when the plan is recorded.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from fusedstep.compiler.programs import GRADIENT


class Inputs(NamedTuple):
    """The singles that the host sends with each step. `inputs_of` in engine/step.py fills them in."""

    step: float  # updates applied so far
    skips: float  # steps skipped in a row
    last_norm: float  # the L2 norm of the gradients at the last update
    seed_high: float  # the two halves of the rounding noise's seed
    seed_low: float
    spike_threshold: float  # a larger norm is a spike
    may_be_template: float  # 1 if there is no state and every learning rate is 0
    clip_limit: float
    ema_decay: float
    # A caller that knows one of these passes it by name, as a number or as a tensor on any device.
    loss_scale: float = 1.0
    divisor: float = 1.0  # the gradients are sums over this much weight
    overflowed: float = 0.0  # GradScaler has found an infinity
    has_weight: float = 1.0  # 0 if no rank had anything in its window
    joint_limit: float = math.inf  # on one L2 norm over all optimizers of a Stepper


SPARSE_COLUMNS = (
    "row_count",  # of a sparse gradient
    "row_index",  # the address of its indices
    "row_scratch",  # the address of 8 bytes for each row and each result of the row program
)

INPUT_COLUMNS = (
    GRADIENT,  # its address
    "present",  # 1 if the tensor has a gradient at this step
    "lr",
    "tensor_limit",  # the group's own limit on each tensor's gradient norm
    *SPARSE_COLUMNS,
)
"""The columns that the host sends with each step, besides a "rule.<option>" for each float option of the rule."""


class SumInputs(NamedTuple):
    """The singles of the plan that adds a micro-batch's gradients to a Stepper's sums. They choose its noise."""

    seed_high: float
    seed_low: float
    step: float


SUM_COLUMNS = (
    GRADIENT,
    "present",
    "weight",  # of the micro-batch
    "adds",  # 0 where the sum starts afresh
    "stream",  # of noise
)
"""The columns of that plan."""


class Constants(NamedTuple):
    """The columns that are sent once, when a tensor joins the plan."""

    param_index: float
    first_element: float  # where this rank's shard begins in the whole tensor
    ceiling: float  # the rule would overflow on a larger element of the gradient
    size: float  # the elements of the whole tensor, on all ranks
    rows: float  # of each of its matrices
    columns: float


class Verdict(NamedTuple):
    """The singles of a step's result. `decide` writes them, and the host reads them."""

    applied: float
    nonfinite: float
    spike: float
    sums_overflowed: float  # the step is non-finite because one of the rule's sums over all tensors is
    is_template: float  # a distributed checkpoint took this step only to see the state
    grad_norm: float
    l2_norm: float
    clip_factor: float
    scale: float  # the loss scale that the gradients carried
    # The inputs of the same names for the next step.
    next_step: float
    next_skips: float
    next_last_norm: float


PROGRESS = ("step", "skips", "last_norm")
"""The inputs that one step hands to the next. They end a `Verdict`, in this order."""

RESULT_COLUMNS = (
    "norm",  # of the gradient; negative where there is none
    "fault",  # 1 if this gradient is non-finite, or too large
    "go",  # 1 if the tensor is updated
)
STATS_COLUMNS = ("weight_squares", "unseen_squares", "change_squares")
"""These join the result under `stats=True`."""

REPORTED = "reported"
"""So does a column "reported.<name>" for each number that a rule gives to `step.report`."""

MEASURES = (
    "peak",
    "squares",
    "powers",
    "large_squares",
    "small_squares",
    "unit",
    "rescaled_squares",
    "rescaled_powers",
)
"""The totals that `passes.measure` may take of a gradient. Those that it does not take stay 0."""
