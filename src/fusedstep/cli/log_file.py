"""Reads a log that `JsonLines` wrote, within stated limits."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fusedstep.util import checks, text

LIMITS = "16 GiB, with 10 million lines of up to 16 MiB, 10,000 damaged lines and 1 million tensors"
_LARGEST_FILE = 16 * 2**30
_LONGEST_LINE = 16 * 2**20
_MOST_LINES = 10_000_000
_MOST_DAMAGED = 10_000
_MOST_TENSORS = 1_000_000
_LARGEST = 1e100  # an axis overflows near either end of float64's range, so sizes are held within this factor of 1


class Record(NamedTuple):
    step: int
    skip: str | None  # its reason
    loss: float
    rates: tuple[float, ...]
    grad_norm: float
    names: tuple[str, ...]  # of the tensors that have statistics
    norms: np.ndarray  # of their gradients


def read(path: Path, note: Callable[[str], None]) -> list[Record]:
    """Where a resumed run has logged steps again, the later records stand. `note` is told of what is passed over."""
    records: list[Record] = []
    damaged: list[str] = []
    first_fault = ""
    shared: dict[tuple[str, ...], tuple[str, ...]] = {}  # so that the records share their names
    tensors: set[str] = set()
    replaced = 0
    for number, line in _lines(path):
        try:
            record = _record(json.loads(line))
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
            first_fault = first_fault or f"line {number} {_fault(error)}"
            damaged.append(str(number))
            if len(damaged) > _MOST_DAMAGED:
                raise ValueError(f"{path} has over {_MOST_DAMAGED:,} damaged lines: {first_fault}") from None
            continue
        while records and records[-1].step >= record.step + (record.skip is not None):
            records.pop()
            replaced += 1
        if record.names not in shared:
            shared[record.names] = record.names
            tensors.update(record.names)
            if len(tensors) > _MOST_TENSORS:
                raise ValueError(f"{path} names over {_MOST_TENSORS:,} tensors, which is the limit")
        records.append(record._replace(names=shared[record.names]))
    if not records:
        reason = first_fault or "it is empty"
        raise ValueError(f"{path} has no record of a step, as fusedstep.loggers.JsonLines writes them: {reason}")
    if damaged:
        note(f"{first_fault}; passed over damaged line{'s' * (len(damaged) > 1)} {text.listed(damaged, 10)}")
    if replaced:
        note(f"the log goes back to an earlier step, so later records replace {replaced:,} of the earlier ones")
    return records


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Those that are not blank, with their numbers."""
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise ValueError(f"{path} is larger than {_LARGEST_FILE // 2**30} GiB, which is the limit")
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE + 1), ""), 1):
                if len(line) > _LONGEST_LINE:
                    raise ValueError(f"line {number} of {path} is longer than the limit, {_LONGEST_LINE // 2**20} MiB")
                if number > _MOST_LINES:
                    raise ValueError(f"{path} has over {_MOST_LINES:,} lines, which is the limit")
                if not line.isspace():
                    yield number, line
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None


def _fault(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError | RecursionError):
        return "is not JSON"
    if isinstance(error, KeyError):
        return f"lacks the key {error}"
    return f"is no record of a step ({error!s:.200})"


def _record(fields: Any) -> Record:
    step = checks.integer("step", fields["step"])
    checks.number("step", step, high=2**53, below=True)
    tensors = fields.get("tensors") or {}
    return Record(
        step,
        None if fields["applied"] else str(fields.get("reason")),
        _number(fields.get("loss")),
        tuple(map(_number, fields["lr"])),
        _number(fields["grad_norm"]),
        tuple(tensors),
        np.array([_number(stats["grad_norm"]) for stats in tensors.values()]),
    )


def _number(value: Any) -> float:
    number = math.nan if value is None else float(value)
    if not math.isfinite(number):
        return math.nan
    return number and math.copysign(min(max(abs(number), 1 / _LARGEST), _LARGEST), number)
