"""Holds back signal handlers, so that neither Ctrl-C nor a handler that saves a checkpoint sees half a step."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

_NAMES = ("SIGINT", "SIGTERM", "SIGALRM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_SIGNALS = [int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name)]
# The public functions wrap these to turn handlers into enums, which takes ten times as long as the calls do.
_native: Any = vars(signal).get("_signal", signal)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # Python runs handlers on the main thread only
        yield
        return
    handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
    caught: dict[int, FrameType | None] = {}
    try:
        for number in _SIGNALS:
            if callable(handler := _native.getsignal(number)):
                handlers[number] = handler
                _native.signal(number, caught.__setitem__)
        yield
    finally:
        for number, handler in reversed(handlers.items()):
            _native.signal(number, handler)
        for number, frame in caught.items():
            handlers[number](number, frame)
