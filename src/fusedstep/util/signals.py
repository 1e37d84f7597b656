"""Holds back signal handlers, so that neither Ctrl-C nor a handler that saves a checkpoint sees half a step."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Mapping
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
_get_handler, _set_handler = _native.getsignal, _native.signal

_Handler = Callable[[int, FrameType | None], object]


class Uninterrupted:
    """A context. Signals that arrive in it are handled when it ends.

    Setting a Python handler also resets the process's own, to which faulthandler, say, may be chained. So that one is
    put back each time.
    """

    _caught: Mapping[int, FrameType | None] = {}
    _restored = 0  # how many of the handlers are back

    def __enter__(self) -> None:
        self._held: list[tuple[int, _Handler, object]] = []  # each with the process's own handler, if that is needed
        try:
            for number in compress(_SIGNALS, map(callable, map(_get_handler, _SIGNALS))):
                _sigaction(number, None, action := _Action())
                is_pythons = _essence(action) == _pythons.get(number)
                self._held.append((number, _get_handler(number), None if is_pythons else action))
                _set_handler(number, self._catch)
                if not is_pythons:
                    _sigaction(number, action, pythons := _Action())
                    if sys.platform == "linux":
                        _pythons[number] = _essence(pythons)
        except BaseException as error:  # from a handler that is not held yet
            self.__exit__()
            # Only the main thread may set handlers, and only there are they run.
            if threading.current_thread() is threading.main_thread() or not isinstance(error, ValueError):
                raise

    def __exit__(self, kind: object = None, error: object = None, traceback: object = None) -> None:
        try:
            for number, handler, action in self._held[self._restored :]:
                if _get_handler(number) == self._catch:  # or a hook has set a handler of its own, which stays
                    _set_handler(number, handler)
                    if action is not None:
                        _sigaction(number, action, None)
                self._restored += 1
        except BaseException:  # from a handler that was put back
            self.__exit__()
            raise
        if self._caught:
            self._deliver()

    def _catch(self, number: int, frame: FrameType | None) -> None:
        if self._restored < len(self._held):
            self._caught = {**self._caught, number: frame}
        else:  # that hook took this for the handler before its own, and has put it back or calls it
            self._handler(number)(number, frame)

    def _handler(self, number: int) -> _Handler:
        return next(handler for held, handler, _ in self._held if held == number)

    def _deliver(self) -> None:
        with contextlib.ExitStack() as calls:  # one that raises does not silence the others
            for number, frame in reversed([*self._caught.items()]):
                calls.callback(self._handler(number), number, frame)
