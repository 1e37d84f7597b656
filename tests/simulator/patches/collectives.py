"""Lets a gloo process group take cuda tensors. Each collective is complete when its call returns."""

import warnings

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from simulator import library
from simulator.patches.round_trip import RoundTrip, overload_named

_library = torch.library.Library("c10d", "IMPL")


def _finished_work(result):
    future = torch.futures.Future()
    future.set_result(result)
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()


def _kernel(operation):
    only_reads = operation.name() in ("c10d::send", "c10d::barrier")

    def kernel(*arguments):
        trip = RoundTrip(arguments)
        library.counters().collectives += 1
        with trip.hidden(operation.name()):
            copies = trip.to_host(arguments)
            returned = operation(*copies)
            *results, work = returned if isinstance(returned, tuple) else [returned]
            dist.Work.unbox(work).wait()
            # The outputs of every collective are its first argument, though their schemas do not say so.
            if not only_reads:
                trip.write_back(copies[0])
            work = _finished_work(tree_leaves(arguments[0]))
            return (*trip.to_device(results), work) if results else work

    return kernel


def install():
    if not dist.is_available():
        return
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
            if name.startswith("c10d::"):
                _library.impl(name, _kernel(overload_named(name)), "CUDA", allow_override=True)
