"""Finds the DistributedDataParallel wrappers around a module, for programs that pass `model=ddp.module`.

A module has no way back to the wrapper that reduces its gradients, so this searches the garbage collector's objects.
It stays only because released programs rely on it. New code takes the wrapper itself.
"""

from __future__ import annotations

import gc

from torch import nn
from torch.nn.parallel import DistributedDataParallel


def wrappers_around(module: nn.Module) -> list[DistributedDataParallel]:
    # `isinstance` would ask each object for its `__class__`, which a proxy answers by running code.
    wrappers = (thing for thing in gc.get_objects() if issubclass(type(thing), DistributedDataParallel))
    # A wrapper whose constructor raised has no reducer.
    return [ddp for ddp in wrappers if hasattr(ddp, "reducer") and module in ddp.modules()]
