"""Ranks that have the same matrices can share the work on them, but only in a step in which they really do.

Under `no_sync`, local SGD or an edit of `.grad` they do not, and after such a step their momenta differ too. So the
ranks compare a checksum of the matrices themselves, each time.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from fusedstep.compat import internals
from fusedstep.parallel import ranks, reducer
from fusedstep.util import devices

_unsynced: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()  # whose last training forward ran under `no_sync`


class Copies(NamedTuple):
    """Parameters, by `id`, that DDP keeps on every rank in `group`."""

    group: dist.ProcessGroup
    ids: frozenset[int]
    wrapper: weakref.ref[Any]

    @classmethod
    def under_ddp(cls, model: torch.nn.Module) -> Copies | None:
        for module in model.modules():
            if isinstance(module, DistributedDataParallel) and module.process_group.size() > 1:
                named = module.module.named_parameters()
                ids = frozenset(id(p) for key, p in named if p.requires_grad and key not in module.parameters_to_ignore)
                return cls(module.process_group, ids, weakref.ref(module))
        return None

    def watch(self) -> None:
        """From now on `step_together` knows of `no_sync`."""
        if (ddp := self.wrapper()) is not None:
            reducer.hook_once(ddp, _note_sync)

    def step_together(self) -> bool:
        """If not, the other ranks may not be stepping at all, so they cannot even be asked."""
        ddp = self.wrapper()
        return ddp is not None and not reducer.may_join(ddp) and (reducer.is_driven(ddp) or ddp not in _unsynced)


@internals.uncompiled
def _note_sync(ddp: Any, *_: object) -> None:
    if torch.is_grad_enabled():
        (_unsynced.discard if ddp.require_backward_grad_sync else _unsynced.add)(ddp)


def have_the_same(stacks: Sequence[torch.Tensor], label: int, group: dist.ProcessGroup, device: torch.device) -> bool:
    """Whether all ranks have these bits, and this label. It waits for the device."""
    checksum = devices.upload(torch.tensor([label], device=devices.CPU).numpy(), device)
    for stack in (stack for stack in stacks if stack.numel()):
        bits = stack.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[stack.itemsize])
        # Sums of integers do not depend on their order. Those of rows wrap around, and miss pairs of flipped signs.
        rows = (bits.sum(-1, dtype=bits.dtype).long() + 2 * bits[..., 0].long()).flatten()
        checksum = checksum * 31 + (rows * torch.arange(1, 2 * len(rows), 2, device=device)).sum()
    return len(set(ranks.gather(checksum, group).flatten().tolist())) == 1
