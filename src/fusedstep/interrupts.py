"""Holds back signal handlers, so that neither Ctrl-C nor a handler that saves a checkpoint sees half a step."""

from __future__ import annotations

import ctypes
import os
import signal
from collections.abc import Callable
from types import FrameType
from typing import Any

_NAMES = ("SIGINT", "SIGTERM", "SIGALRM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_SIGNALS = [int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name)]
# The public functions wrap these to turn handlers into enums, which takes ten times as long as the calls do.
_native: Any = vars(signal).get("_signal", signal)
_sigaction: Any = ctypes.PyDLL(None).sigaction if os.name == "posix" else lambda *_: 0
_Action = ctypes.c_char * 512  # room for any system's `struct sigaction`


class Uninterrupted:
    """A context. Signals that arrive in it are handled when it ends.

    Setting a Python handler also resets the process's own, to which faulthandler, say, may be chained. So that one is
    put back each time.
    """

    def __enter__(self) -> None:
        self._held: list[tuple[int, Callable[[int, FrameType | None], object], object]] = []
        self._caught: dict[int, FrameType | None] = {}
        try:
            for number in _SIGNALS:
                if callable(handler := _native.getsignal(number)):
                    _sigaction(number, None, action := _Action())
                    _native.signal(number, self._caught.__setitem__)
                    self._held.append((number, handler, action))
                    _sigaction(number, action, None)
        except BaseException as error:  # from a handler that is not held yet
            self.__exit__()
            # Only the main thread may set handlers, and only there are they run.
            if self._held or not isinstance(error, ValueError):
                raise

    def __exit__(self, *_: object) -> None:
        for number, handler, action in reversed(self._held):
            _native.signal(number, handler)
            _sigaction(number, action, None)
        for number, handler, _action in self._held if self._caught else ():
            if number in self._caught:
                handler(number, self._caught[number])
