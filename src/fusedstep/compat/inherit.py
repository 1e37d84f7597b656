"""Carries an optimizer's keywords over to one that is built from its parameter groups, as Horovod's wrapper is.

torch keeps every option in the groups. `clip`, `schedule` and the others are not there, since groups get saved. So a
group's progress entry leads back to its optimizer, and names the keywords in case that optimizer is gone.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from fusedstep.engine.engine import Engine
from fusedstep.options import Settings
from fusedstep.state import progress

_engines: weakref.WeakKeyDictionary[Engine, type] = weakref.WeakKeyDictionary()


def _given(settings: Settings) -> list[str]:
    return [key for key, default in vars(Settings()).items() if getattr(settings, key) != default]


def offer(engine: Engine, family: type) -> None:
    """Call it whenever the engine has a new progress entry. `family` is the optimizer's nearest class of ours."""
    _engines[engine] = family
    record: Any = engine.store.progress
    if given := _given(engine.settings):
        record[progress.KEYWORDS] = " ".join(given)


def keywords(groups: Iterable[object], family: type) -> tuple[dict[str, Any], int]:
    """Those of the optimizer of this family that all these groups belong to, and the steps that it has taken."""
    records = [group.get(progress.KEY) if isinstance(group, Mapping) else None for group in groups]
    records = [record for record in records if record is not None]
    for engine, kind in list(_engines.items()) if records else ():
        if kind is family and all(record is engine.store.progress for record in records):
            found = {key: getattr(engine.settings, key) for key in _given(engine.settings)}
            return found, engine.store.progress["step"]
    return {}, 0


def warn_of_lost(group: Mapping[str, Any], settings: Settings, chosen: Collection[str]) -> None:
    """`chosen` are the keywords that the user has passed to the new optimizer, whatever their values."""
    record = group[progress.KEY]
    had = str(record.get(progress.KEYWORDS, "")).split() if isinstance(record, Mapping) else []
    if lost := [f"{key}=" for key in had if key not in (*chosen, *_given(settings))]:
        warnings.warn(
            f"this parameter group comes from an optimizer with {', '.join(lost)}, which this one lacks: "
            "a group cannot carry such keywords, so pass them to the constructor again",
            stacklevel=4,
        )
