"""The native library, through ctypes. Its functions are in native/torch/exports.cpp."""

import ctypes
import functools
from ctypes import POINTER, c_bool, c_char_p, c_int64, c_void_p

from simulator import build

MAX_DEVICES = 8
HOST = -1


def _numbers(names):
    return [(name, c_int64) for name in names.split()]


class Settings(ctypes.Structure):
    _fields_ = _numbers("devices architecture multiprocessors total_memory sync_debug_mode")


class Counters(ctypes.Structure):
    _fields_ = _numbers(
        "launches operations uploads downloads replays collectives pins waits event_waits bytes_to_device bytes_to_host"
    )


class Usage(ctypes.Structure):
    _fields_ = _numbers("allocated peak reserved peak_reserved")


# Each function's result, then its arguments. A result that is a string is the message of an error.
_SIGNATURES = {
    "sim_settings": [POINTER(Settings)],
    "sim_counters": [POINTER(Counters)],
    "sim_usage": [POINTER(Usage), c_int64],
    "sim_install": [c_char_p],
    "sim_announce_kernel": [None, c_void_p],
    "sim_set_default_generator": [None, c_void_p],
    "sim_finish_everything": [c_char_p],
    "sim_finish_current_stream": [c_char_p, c_int64, c_char_p],
    "sim_synchronize_current_stream": [c_char_p, c_int64, c_char_p],
    "sim_resize_storage": [c_char_p, c_void_p, c_int64],
    "sim_empty_pinned_cache": [c_char_p],
    "sim_register_host": [c_bool, c_void_p, c_int64],
    "sim_unregister_host": [c_bool, c_void_p],
    "sim_is_capturing": [c_bool],
    "sim_begin_capture": [c_char_p, c_int64, c_int64],
    "sim_end_capture": [c_char_p],
    "sim_replay": [c_char_p, c_int64],
    "sim_release_graph": [None, c_int64],
    "sim_release_pool": [None, c_int64],
}


def _raise_if_failed(message, function, arguments):
    if message is not None:
        raise RuntimeError(message.decode())


@functools.cache
def native():
    """Builds and loads the library. Torch must have been imported, since the library links to it."""
    # Translated kernels find the functions of kernel.h among the global symbols.
    library = ctypes.CDLL(build.device_library(), ctypes.RTLD_GLOBAL)
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
        if result is c_char_p:
            function.errcheck = _raise_if_failed
    return library


def settings():
    return native().sim_settings().contents


def counters():
    return native().sim_counters().contents


def usage(place):
    """The memory of the device with this index, or with `HOST`, pinned memory."""
    return native().sim_usage(place).contents
