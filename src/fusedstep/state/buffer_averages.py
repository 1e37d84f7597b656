"""The moving average of a model's buffers, such as BatchNorm's running statistics, for `ema_buffers=`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from fusedstep.compiler.formats import floats
from fusedstep.options import Settings
from fusedstep.state.names import unwrapped
from fusedstep.util import checks, devices

KEY = "buffers"  # in the first saved group's progress entry


def _live(settings: Settings) -> dict[str, torch.Tensor]:
    """Counters and other integers have no average. Modules may replace their buffers, so they are looked up anew."""
    named = () if settings.ema_buffers is None else settings.ema_buffers.named_buffers()
    return {
        unwrapped(name): buffer
        for name, buffer in named
        if buffer.dtype in floats.DTYPES and buffer.layout is torch.strided and not torch.nn.parameter.is_lazy(buffer)
    }


class BufferAverages:
    """A buffer's average starts at its value at the first update, and again if its shape changes."""

    def __init__(self, averages: dict[str, torch.Tensor] | None = None) -> None:
        self.averages = averages or {}

    def _of(self, name: str, buffer: torch.Tensor) -> torch.Tensor:
        found = self.averages.get(name)
        found = buffer.detach() if found is None or found.shape != buffer.shape else found
        return found.to(buffer.device, floats.arithmetic(buffer.dtype))

    def by_id(self, settings: Settings) -> dict[int, torch.Tensor]:
        return {id(buffer): self._of(name, buffer) for name, buffer in _live(settings).items()}

    def advance(self, settings: Settings, step: int) -> None:
        averages, share = {}, 1 - settings.decay(step)
        with devices.outside_autograd():
            for name, buffer in _live(settings).items():
                old = self._of(name, buffer)
                new = old.lerp(buffer.to(old.dtype), share)
                averages[name] = new.where(new.isfinite(), buffer)  # a mask may hold infinities
        self.averages = averages

    def save(self, settings: Settings) -> dict[str, torch.Tensor]:
        """It has every buffer from the start, as a distributed checkpoint loads only what its template has."""
        return {name: self._of(name, buffer).clone() for name, buffer in _live(settings).items()}

    @classmethod
    def load(cls, saved: Any, settings: Settings) -> BufferAverages:
        if not isinstance(saved, Mapping):
            raise ValueError(f"the checkpoint's averages of buffers are a {type(saved).__name__}, not a dict")
        if saved and settings.ema is not None and settings.ema_buffers is None:
            raise ValueError("the checkpoint's average covers the model's buffers: pass ema_buffers=model")
        live = {} if settings.ema_buffers is None else dict(settings.ema_buffers.named_buffers())
        live = {unwrapped(name): buffer for name, buffer in live.items()}
        averages = {}
        for name, average in saved.items() if settings.ema is not None else ():
            if name not in live:
                raise ValueError(f"the checkpoint has an average of {checks.shown(name)}, which the model lacks")
            is_dense = isinstance(average, torch.Tensor) and average.layout is torch.strided and not average.is_meta
            if not is_dense or average.dtype not in floats.DTYPES:
                raise ValueError(f"the checkpoint's average of {name} is no floating-point tensor")
            if not torch.nn.parameter.is_lazy(live[name]) and average.shape != live[name].shape:
                wanted = list(live[name].shape)
                raise ValueError(f"the checkpoint's average of {name} has shape {list(average.shape)}, not {wanted}")
            averages[name] = average.detach().clone()
        return cls(averages)
