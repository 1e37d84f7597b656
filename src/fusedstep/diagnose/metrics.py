"""A report as plain Python values, for loggers and trackers. `extras` may hold anything."""

from __future__ import annotations

import dataclasses
import math
import numbers
import re
import sys
import zlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from fusedstep.parallel import shards

if TYPE_CHECKING:
    from fusedstep.report import StepReport

_MOST_ELEMENTS = 1000
_LONGEST_NAME = 200  # MLflow takes keys of 250 characters, and a file's name has at most 255 bytes
# MLflow's file store makes a file of "lr" and a folder of "lr/group1", so no section may have the name of a figure.
_SECTIONS = {"lr": "group_lr", "grad_norm": "tensor_grad_norm"}


def plain(value: object, within: tuple[int, ...] = ()) -> Any:
    """None, a bool, a number, a string, or lists and string-keyed dicts of those. `within` has the containers' ids."""
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if id(value) in within:
        return "..."
    within = (*within, id(value))
    if isinstance(value, torch.Tensor):
        tensor = shards.local(value).detach()  # the whole of a DTensor would take a collective
        if tensor.is_meta or tensor.numel() > _MOST_ELEMENTS:
            return f"<{tensor.dtype} tensor of shape {list(tensor.shape)}>"
        return plain(tensor.to_dense().item() if tensor.numel() == 1 else tensor.to_dense().tolist(), within)
    if isinstance(value, np.ndarray | np.bool_):
        if value.size > _MOST_ELEMENTS:
            return f"<{value.dtype} array of shape {list(value.shape)}>"
        return plain(value.item() if value.size == 1 else value.tolist(), within)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): plain(item, within) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [plain(item, within) for item in value]
    return str(value)


def steps_per_second(report: StepReport) -> float | None:
    return 1 / report.seconds if report.seconds else None


def scalars(report: StepReport) -> dict[str, float]:
    """Every number of the report, under a flat name. What it lacks is left out."""
    figures: dict[str, object] = {"loss": report.loss, "loss_scale": report.loss_scale, "skipped": not report.applied}
    figures |= {"steps_per_second": steps_per_second(report), **dict(_flat("extras", plain(report.extras)))}
    figures |= {"grad_norm": report.grad_norm, "clip_factor": report.clip_factor}
    figures |= {f"lr/group{i}" if i else "lr": rate for i, rate in enumerate(report.lr)}
    if len(report.optimizers) > 1:
        figures |= {f"optimizers/{key}/grad_norm": own.grad_norm for key, own in report.optimizers.items()}
    for name, stats in report.tensors.items():
        figures |= {f"{norm}/{name}": value for norm, value in vars(stats).items()}
    return {key: _float(value) for key, value in figures.items() if isinstance(value, int | float)}


def portable_scalars(report: StepReport) -> dict[str, float]:
    """The same numbers, each under a name or under "section/name", in characters that every tracker takes."""
    figures: dict[str, float] = {}
    for key, value in scalars(report).items():
        section, slash, name = key.partition("/")
        if not report.applied and key != "skipped":  # a skip has the step number of the last update
            key = f"skipped_step/{_portable_name(key)}"
        elif slash:
            key = f"{_SECTIONS.get(section, section)}/{_portable_name(name)}"
        figures[key] = value
    return figures


def _portable_name(name: str) -> str:
    """A name that has to change ends in a checksum of what it was, so that two names do not become one."""
    if re.fullmatch(r"\w([\w.-]*\w)?", name) and len(name.encode()) <= _LONGEST_NAME:
        return name
    readable = "_".join(re.findall(r"\w[\w.-]*", name)).encode()[:_LONGEST_NAME].decode(errors="ignore")
    return f"{readable}_{zlib.crc32(name.encode(errors='backslashreplace')):08x}"


def _flat(key: str, value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, dict):
        for inner, item in value.items():
            yield from _flat(f"{key}/{inner}", item)
    else:
        yield key, value


def _float(number: float) -> float:
    return math.nan if isinstance(number, int) and abs(number) > sys.float_info.max else float(number)
