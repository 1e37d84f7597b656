"""Supplies the native functions under `torch.cuda`, so that torch's own Python code runs on top of them."""

from types import SimpleNamespace

import torch

from simulator import library
from simulator.patches import graphs, runtime, streams


def _exchange_device(index):
    return -1 if index < 0 else torch._C._accelerator_exchangeDevice(index)


def _properties(index):
    settings = library.settings()
    major, minor = divmod(settings.architecture, 10)
    return SimpleNamespace(
        name=f"Simulated sm_{settings.architecture}",
        major=major,
        minor=minor,
        total_memory=settings.total_memory,
        multi_processor_count=settings.multiprocessors,
        max_threads_per_multi_processor=2048,
        regs_per_multiprocessor=65536,
        warp_size=32,
        is_integrated=0,
    )


def _pinned_statistics():
    usage = library.usage(library.HOST)
    return {
        "active_bytes": {"current": usage.allocated, "peak": usage.peak},
        "allocated_bytes": {"current": usage.reserved, "peak": usage.peak_reserved},
    }


def _set_sync_debug_mode(mode):
    library.settings().sync_debug_mode = mode


def _default_generator(index):
    generator = torch.Generator(torch.device("cuda", index))
    generator.manual_seed(torch.initial_seed())
    library.native().sim_set_default_generator(generator._cdata)
    return generator


def install():
    # `torch.accelerator` reaches the simulator by itself, so most of these hand over to it.
    # Dynamo wants each function to be an object of its own, hence the lambdas.
    core, native = torch._C, library.native()
    vars(core).update(
        _cuda_getDeviceCount=lambda: library.settings().devices,
        _cuda_getDevice=lambda: core._accelerator_getDeviceIndex(),
        _cuda_setDevice=lambda index: core._accelerator_setDeviceIndex(index),
        _cuda_canDeviceAccessPeer=lambda index, peer: False,
        _cuda_getArchFlags=lambda: f"sm_{library.settings().architecture}",
        _cuda_synchronize=lambda: torch.accelerator.synchronize(),
        _cuda_sleep=lambda cycles: None,
        _cuda_getCurrentStream=streams.current,
        _cuda_getDefaultStream=streams.default,
        _cuda_getCurrentRawStream=lambda index: core._accelerator_getStream(index).stream_id,
        _cuda_setStream=lambda **identity: core._accelerator_setStream(torch.Stream(**identity)),
        _cuda_set_sync_debug_mode=_set_sync_debug_mode,
        _cuda_get_sync_debug_mode=lambda: library.settings().sync_debug_mode,
        _cuda_memoryStats=lambda index: core._accelerator_getDeviceStats(index),
        _cuda_resetPeakMemoryStats=lambda index: core._accelerator_resetPeakStats(index),
        _cuda_resetAccumulatedMemoryStats=lambda index: None,
        _cuda_hostMemoryStats=_pinned_statistics,
        _cuda_emptyCache=lambda: core._accelerator_emptyCache(),
        _host_emptyCache=lambda: native.sim_empty_pinned_cache(),
        _accelerator_emptyHostCache=lambda: native.sim_empty_pinned_cache(),
    )
    vars(torch.cuda).update(
        _initialized=True,
        _cudart=runtime,
        _exchange_device=lambda index: _exchange_device(index),
        _maybe_exchange_device=lambda index: _exchange_device(index),
        _get_device_properties=_properties,
    )
    torch.cuda.default_generators = tuple(map(_default_generator, range(library.settings().devices)))
    for module in (torch.cuda, torch.cuda.streams):
        module.Stream, module.Event = streams.Stream, streams.Event
    for module in (torch.cuda, torch.cuda.graphs):
        module.CUDAGraph = graphs.CUDAGraph
    torch.cuda.graphs._graph_pool_handle = graphs.new_pool_handle
    torch.cuda.graphs._cuda_isCurrentStreamCapturing = lambda: native.sim_is_capturing()
