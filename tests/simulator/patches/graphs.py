"""`torch.cuda.CUDAGraph`. Torch's own `torch.cuda.graph` works with it."""

import itertools
import weakref

from simulator.library import native

_numbers = itertools.count(1)
_pools = weakref.WeakValueDictionary()


def new_pool_handle():
    return 0, next(_numbers)


class _Pool:
    """The memory of one or more captures. It stays reserved until the last graph that shares it is gone."""

    def __init__(self, handle):
        self.handle = handle
        self.number = next(_numbers)
        weakref.finalize(self, native().sim_release_pool, self.number)


class CUDAGraph:
    def __init__(self, keep_graph=False):
        self._number = next(_numbers)
        self._pool = None
        self._is_captured = False
        weakref.finalize(self, native().sim_release_graph, self._number)

    def capture_begin(self, pool=None, capture_error_mode="global", check_input_liveness=False):
        if self._is_captured:
            raise RuntimeError("This CUDAGraph instance already owns a captured graph")
        handle = pool or new_pool_handle()
        self._pool = _pools.setdefault(handle, _Pool(handle))
        native().sim_begin_capture(self._number, self._pool.number)

    def capture_end(self):
        native().sim_end_capture()
        self._is_captured = True

    def instantiate(self):
        pass

    def replay(self):
        if not self._is_captured:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture")
        native().sim_replay(self._number)

    def reset(self):
        native().sim_release_graph(self._number)
        self._pool = None
        self._is_captured = False

    def pool(self):
        if not self._is_captured:
            raise RuntimeError("Called CUDAGraph::pool without a preceding successful capture")
        return self._pool.handle
