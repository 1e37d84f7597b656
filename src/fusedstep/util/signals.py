"""Holds back signal handlers, so that neither Ctrl-C nor a handler that saves a checkpoint sees half a step."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable
from itertools import compress
from operator import itemgetter
from types import FrameType
from typing import Any

_SIGNALS = sorted(int(number) for number in signal.valid_signals() if number < 32)  # not the real-time ones
# The public functions wrap these to turn handlers into enums, which takes ten times as long as the calls do.
_native: Any = vars(signal).get("_signal", signal)
_sigaction: Any = ctypes.PyDLL(None).sigaction if os.name == "posix" else lambda *_: 0
_Action = ctypes.c_char * 512  # room for any system's `struct sigaction`
_essence = itemgetter(slice(16), slice(136, 140))  # on Linux: the handler and the mask, and the flags
_pythons: dict[int, object] = {}  # what Python itself sets for each signal, which needs no putting back


class Uninterrupted:
    """A context. Signals that arrive in it are handled when it ends.

    Setting a Python handler also resets the process's own, to which faulthandler, say, may be chained. So that one is
    put back each time.
    """

    def __enter__(self) -> None:
        self._handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
        self._held: list[tuple[int, object]] = []  # each with the process's own handler
        self._caught: dict[int, FrameType | None] = {}
        try:
            for number in compress(_SIGNALS, map(callable, map(_native.getsignal, _SIGNALS))):
                _sigaction(number, None, action := _Action())
                self._handlers[number] = _native.getsignal(number)
                is_pythons = _essence(action) == _pythons.get(number)
                self._held.append((number, None if is_pythons else action))
                _native.signal(number, self._catch)
                if not is_pythons:
                    _sigaction(number, action, pythons := _Action())
                    if sys.platform == "linux":
                        _pythons[number] = _essence(pythons)
        except BaseException as error:  # from a handler that is not held yet
            self.__exit__()
            # Only the main thread may set handlers, and only there are they run.
            if threading.current_thread() is threading.main_thread() or not isinstance(error, ValueError):
                raise

    def __exit__(self, *_: object) -> None:
        held = self._held
        try:
            while held:
                number, action = held[-1]
                if _native.getsignal(number) == self._catch:  # or a hook has set a handler of its own, which stays
                    _native.signal(number, self._handlers[number])
                    if action is not None:
                        _sigaction(number, action, None)
                held.pop()
        finally:
            if held:  # a handler that was put back has raised
                self.__exit__()
            elif self._caught:
                self._deliver()

    def _catch(self, number: int, frame: FrameType | None) -> None:
        if self._held:
            self._caught[number] = frame
        else:  # that hook took this for the handler before its own, and has put it back or calls it
            self._handlers[number](number, frame)

    def _deliver(self) -> None:
        with contextlib.ExitStack() as calls:  # one that raises does not silence the others
            for number, frame in reversed(self._caught.items()):
                calls.callback(self._handlers[number], number, frame)
