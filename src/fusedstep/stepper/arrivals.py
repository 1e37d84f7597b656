"""Takes gradients out of `.grad` as backward completes them, and hands them on a bucket at a time."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence

import torch

from fusedstep.parallel import shards


def bucket_bytes(all_gradients: int) -> int:
    """A bucket is full once it has this many of the gradients' bytes: few launches, and little memory held."""
    return min(all_gradients // 24, 2**28)


def is_trained(param: torch.Tensor) -> bool:
    return param.requires_grad and not torch.nn.parameter.is_lazy(param)


class Arrivals:
    """Those of one backward. `take` gets each bucket's gradients by their parameter's `id`, and then they are freed."""

    def __init__(self, params: Sequence[torch.Tensor], take: Callable[[dict[int, torch.Tensor]], None]) -> None:
        self._params = params
        self._take = take
        self._limit = bucket_bytes(sum(param.nbytes for param in params))
        self._lock = threading.RLock()  # autograd has a thread for each GPU
        self._gradients: dict[int, torch.Tensor] = {}
        self._bytes = 0
        self._param_of: dict[int, torch.Tensor] = {}  # by the `id` of the tensor that takes its gradient
        self._stream: torch.cuda.Stream | None = None

    @contextlib.contextmanager
    def hooked(
        self,
        hook: Callable[[torch.Tensor], None],
        grad_target: Callable[[torch.Tensor], torch.Tensor | None] = lambda param: param,
    ) -> Iterator[None]:
        """`hook` is `add`, or calls it.

        `grad_target` gives the tensor in whose `.grad` a parameter's gradient arrives.
        """
        with contextlib.ExitStack() as handles:
            for param in self._params:
                if (target := grad_target(param)) is not None and target.requires_grad:
                    self._param_of[id(target)] = param
                    handles.enter_context(target.register_post_accumulate_grad_hook(hook))
            yield

    def add(self, target: torch.Tensor) -> None:
        if target.grad is None:
            return
        with self._lock:
            param = self._param_of.get(id(target), target)
            if target.is_cuda and shards.is_distributed(target):
                self._follow_stream(torch.cuda.current_stream(target.device))
            if id(param) in self._gradients:  # a nested backward has given it a second one
                self.flush()
            self._gradients[id(param)] = target.grad
            target.grad = None
            self._bytes += param.nbytes  # of the whole tensor, so that all ranks make the same buckets
            if self._bytes >= self._limit:
                self.flush()

    def _follow_stream(self, stream: torch.cuda.Stream) -> None:
        """FSDP2 calls hooks on the stream that has reduced the gradient, which is not the same for all modules."""
        if self._stream is not None and stream != self._stream:
            stream.wait_stream(self._stream)
            for gradient in shards.all_local([*self._gradients.values()]):
                if gradient.is_cuda:
                    gradient.record_stream(stream)
        self._stream = stream

    def flush(self) -> None:
        gradients, self._gradients, self._bytes = self._gradients, {}, 0
        if gradients:
            self._take(gradients)
