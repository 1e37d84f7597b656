"""For what cannot be queued: runs the stream's queue, and then does the work on copies in host memory."""

import contextlib

import torch
from torch.utils._pytree import tree_leaves, tree_map

from simulator.counters import uncounted
from simulator.library import native


def overload_named(name):
    """The operation with a name such as `aten::add.Tensor`."""
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def _is_cuda(value):
    return isinstance(value, torch.Tensor) and value.is_cuda


class RoundTrip:
    def __init__(self, arguments):
        self.device = next(value.device for value in tree_leaves(arguments) if _is_cuda(value))
        self._originals = {}

    @contextlib.contextmanager
    def hidden(self, name):
        """A real device would make none of these copies and waits, so the counters must not show them."""
        native().sim_finish_current_stream(self.device.index, name.encode())
        with uncounted():
            yield

    def to_host(self, values):
        def move(value):
            if not _is_cuda(value):
                return value
            copy = value.cpu()
            self._originals[id(copy)] = copy, value
            return copy

        return tree_map(move, values)

    def write_back(self, copies):
        for copy in tree_leaves(copies):
            if id(copy) not in self._originals:
                continue
            original = self._originals[id(copy)][1]
            if original.is_sparse and original._values().shape == copy._values().shape and original.shape == copy.shape:
                # An operation in place keeps the addresses of a sparse tensor's parts.
                original._indices().copy_(copy._indices())
                original._values().copy_(copy._values())
                original._coalesced_(copy.is_coalesced())
            elif original.is_sparse:
                original.sparse_resize_and_clear_(copy.shape, copy.sparse_dim(), copy.dense_dim()).copy_(copy)
            else:
                original.resize_(copy.shape).copy_(copy)

    def to_device(self, results):
        def move(value):
            if id(value) in self._originals:
                return self._originals[id(value)][1]
            return value.to(self.device) if isinstance(value, torch.Tensor) else value

        return tree_map(move, results)
