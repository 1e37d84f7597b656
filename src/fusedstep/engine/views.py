"""Other values in place of the weights, for a while."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import torch

from fusedstep import checks, programs
from fusedstep.engine import entries, interrupts, shards
from fusedstep.engine.core import Owner, Survey
from fusedstep.engine.layout import COUNT, ROW_COUNTS, Layout
from fusedstep.engine.plan import check_weight
from fusedstep.engine.update import mark_written
from fusedstep.rule import Step
from fusedstep.tracing import prelude
from fusedstep.tracing.program import scalar


def master(owner: Owner, param: torch.Tensor) -> torch.Tensor:
    roster = owner._engine.roster(owner.param_groups)
    if id(param) not in roster.by_id:
        raise ValueError("master() was given a tensor that is not among this optimizer's parameters")
    name = roster.names[roster.by_id[id(param)]]
    check_weight(name, param)
    with torch.no_grad():
        return entries.Adopter(name, param, owner._engine.state.get(param, {})).master()


def predicted(owner: Owner, steps: float) -> contextlib.AbstractContextManager[None]:
    steps = checks.number("steps", steps)
    for group in owner.param_groups:
        rule = owner._options(group).rule
        if rule.symbolic().direction({m.key: scalar(m.key) for m in rule.moments()}, Step.symbolic()) is None:
            raise ValueError(f"predicted() needs SGD with momentum or the Adam family, not this {type(owner).__name__}")

    def write(survey: Survey, i: int) -> None:
        param, group = survey.roster.params[i], survey.roster.groups[i]
        options, source = survey.options[group], survey.state[param]
        layout = Layout.of(param, options, False, ROW_COUNTS in source)
        entry = entries.Adopter(survey.roster.names[i], param, source).bind(options.rule, layout)
        if count := int(entry[COUNT]):
            t = shards.local(entry[ROW_COUNTS]).clamp(min=1).cpu() if ROW_COUNTS in entry else count
            inputs: dict[str, prelude.Column] = {"lr": survey.rates[group], "t": t, "count": count + 1, "steps": steps}
            program = programs.predict(options.rule.static(), layout.weights, layout.moments)
            entries.run(program, layout.operand(param, entry), inputs | options.rule.inputs())

    return _replaced(owner, "predicted", write if steps else lambda survey, i: None)


def averaged(owner: Owner) -> contextlib.AbstractContextManager[None]:
    if owner._engine.settings.ema is None:
        raise ValueError("averaged() needs an optimizer that was made with ema=, such as ema=0.999")

    def write(survey: Survey, i: int) -> None:
        param = survey.roster.params[i]
        if (average := survey.state[param].get(programs.AVERAGE)) is not None:
            shards.local(param).copy_(shards.unwrap(average, param))

    return _replaced(owner, "averaged", write)


@contextlib.contextmanager
def _replaced(owner: Owner, name: str, write: Callable[[Survey, int], None]) -> Iterator[None]:
    engine = owner._engine
    if engine.view is not None:
        raise RuntimeError(f"{name}() cannot be entered inside {engine.view}()")
    survey = Survey.of(owner)
    originals: list[tuple[torch.Tensor, torch.Tensor]] = []
    shards.drop_gathered_copies(survey.roster.params)
    engine.view = name
    try:
        with entries.outside_autograd():
            for i, param in enumerate(survey.roster.params):
                if survey.state.get(param):
                    originals.append((param, shards.local(param).clone()))
                    write(survey, i)
        mark_written([param for param, _ in originals])
        yield
    finally:
        with interrupts.uninterrupted(), entries.outside_autograd():
            engine.view = None
            shards.drop_gathered_copies(survey.roster.params)
            for param, original in originals:
                shards.local(param).copy_(original)
            mark_written([param for param, _ in originals])
