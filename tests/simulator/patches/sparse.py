"""Sparse COO tensors on the device."""

import torch

from simulator import library
from simulator.patches.round_trip import RoundTrip, overload_named

_library = torch.library.Library("aten", "IMPL")
_SPARSE_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.SparseCPU)

# Their CPU kernels handle the indices and values only through other operations, so they work on any device.
_PORTABLE = """
    _sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors empty empty_like zeros zero_ clone copy_
    copy_sparse_to_sparse_ resize_as_sparse_ sparse_resize_ sparse_resize_and_clear_ _indices _values indices values
    _nnz _dimI _dimV sparse_dim dense_dim is_coalesced _coalesced_ is_pinned view_as_real view_as_complex
"""
# A real device makes the host wait for these, to learn how many elements the result has.
_WAITING = ("_coalesce", "_to_sparse")


def _portable_kernel(operation):
    def kernel(*arguments, **options):
        # A new sparse tensor makes its empty parts on the current device.
        devices = [options.get("device"), *(x.device for x in arguments if isinstance(x, torch.Tensor))]
        with torch.cuda.device(next((device for device in devices if device and device.type == "cuda"), None)):
            return operation.redispatch(_SPARSE_CPU, *arguments, **options)

    return kernel


def _round_trip_kernel(operation, waits):
    declared = operation._schema.arguments
    written = [argument.name for argument in declared if argument.alias_info and argument.alias_info.is_write]

    def kernel(*arguments, **options):
        trip = RoundTrip((arguments, options))
        if waits:
            library.native().sim_synchronize_current_stream(trip.device.index, operation.name().encode())
        library.counters().operations += 1
        with trip.hidden(operation.name()):
            arguments, options = trip.to_host((arguments, options))
            results = operation(*arguments, **options)
            by_name = dict(zip((argument.name for argument in declared), arguments, strict=False)) | options
            trip.write_back([by_name[name] for name in written])
            return trip.to_device(results)

    return kernel


def install():
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("SparseCPU"):
        if not name.startswith("aten::"):
            continue
        operation, packet = overload_named(name), name.removeprefix("aten::").partition(".")[0]
        if packet in _PORTABLE.split():
            _library.impl(name, _portable_kernel(operation), "SparseCUDA")
        else:
            _library.impl(name, _round_trip_kernel(operation, packet in _WAITING), "SparseCUDA")
    for name in ("aten::_to_sparse", "aten::_to_sparse.sparse_dim"):
        _library.impl(name, _round_trip_kernel(overload_named(name), waits=True), "CUDA")
