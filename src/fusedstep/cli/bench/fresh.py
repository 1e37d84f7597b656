"""Calls a function in a new Python process, which has compiled nothing and allocated nothing."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

_Result = TypeVar("_Result")


def together(*calls: Callable[[], _Result]) -> list[_Result]:
    """Makes the calls at once, each in a process of its own. They must be picklable."""
    with ProcessPoolExecutor(len(calls), multiprocessing.get_context("spawn")) as pool:
        return [future.result() for future in [pool.submit(call) for call in calls]]


def alone(call: Callable[[], _Result]) -> _Result:
    return together(call)[0]
