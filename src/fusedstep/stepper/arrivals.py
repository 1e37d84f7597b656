"""Takes gradients out of `.grad` as backward completes them, and hands them on a bucket at a time."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence

import torch

from fusedstep.parallel import ranks, shards
from fusedstep.parallel.replicas import Replicas


def bucket_bytes(all_gradients: int) -> int:
    """A bucket is full once it has this many of the gradients' bytes: few launches, and little memory held."""
    return min(all_gradients // 24, 2**28)


def is_trained(param: torch.Tensor) -> bool:
    return param.requires_grad and not torch.nn.parameter.is_lazy(param)


def check(option: str, params: Sequence[torch.Tensor], replicas: Replicas | None, has_model: bool) -> None:
    """Refuses the ways of training in which a gradient is not yet the true one when it arrives."""

    def refuse(what: str, why: str) -> None:
        raise ValueError(f"{option} does not work with {what}: {why}")

    if replicas is not None:
        refuse(replicas.name, "a gradient would be taken before it is reduced across ranks")
    if not has_model and ranks.are_several():
        refuse("several ranks and no model=", "the model may be under DDP, which reduces gradients only later")
    if any(map(shards.is_distributed, params)):
        refuse("DTensor parameters (FSDP2)", "each tensor would need a collective of its own")


class Arrivals:
    """Those of one backward. `take` gets each bucket's gradients by their parameter's `id`, and then they are freed."""

    def __init__(self, params: Sequence[torch.Tensor], take: Callable[[dict[int, torch.Tensor]], None]) -> None:
        self._params = params
        self._take = take
        self._limit = bucket_bytes(sum(param.nbytes for param in params))
        self._lock = threading.RLock()  # autograd has a thread for each GPU
        self._gradients: dict[int, torch.Tensor] = {}
        self._bytes = 0

    @contextlib.contextmanager
    def hooked(self, hook: Callable[[torch.Tensor], None]) -> Iterator[None]:
        """`hook` is `add`, or calls it."""
        with contextlib.ExitStack() as handles:
            for param in self._params:
                handles.enter_context(param.register_post_accumulate_grad_hook(hook))
            yield

    def add(self, param: torch.Tensor) -> None:
        if param.grad is None:
            return
        with self._lock:
            if id(param) in self._gradients:  # a nested backward has given it a second one
                self.flush()
            self._gradients[id(param)] = param.grad
            param.grad = None
            self._bytes += param.nbytes
            if self._bytes >= self._limit:
                self.flush()

    def flush(self) -> None:
        gradients, self._gradients, self._bytes = self._gradients, {}, 0
        if gradients:
            self._take(gradients)
