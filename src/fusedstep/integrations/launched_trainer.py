"""What a Trainer, or a subclass of it, becomes under `fusedstep run`."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from fusedstep.integrations import arguments, takeover
from fusedstep.integrations.huggingface import FusedTrainer
from fusedstep.integrations.link import unwrap
from fusedstep.util import text

if TYPE_CHECKING:
    from fusedstep.integrations.startup.sitecustomize import ScriptRun


class LaunchedTrainer(FusedTrainer):
    """A `FusedTrainer` that takes the command's spec in place of `optim_args`, and says what it trains with."""

    _fused_launch: ClassVar[ScriptRun]

    def fused_spec(self) -> str:
        return str(self.args.optim_args) if arguments.have_a_spec(self.args) else ""

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        if self.optimizer is not None:
            return super().create_optimizer(*args, **kwargs)
        launch, configured = self._fused_launch, self.args.optim_args
        self.args.optim_args = launch.spec or configured
        launch.trainer = self
        try:
            optimizer = super().create_optimizer(*args, **kwargs)
        finally:
            launch.trainer = None
        name = type(self).__name__
        if (ours := unwrap(optimizer)) is None:
            launch.say(
                f"kept {name}'s {type(optimizer).__name__}; a spec that names a rule, such as adamw, replaces it"
            )
            return optimizer
        line = f"replaced {name}'s optimizer with {takeover.described(ours, self.fused_spec())}"
        if configured and configured != self.args.optim_args:
            line += f", and left out optim_args ({text.one_line(configured)})"
        launch.replaced(line)
        return optimizer


@functools.cache
def combined(cls: type, launch: ScriptRun) -> type:
    """A subclass of both, under the name of the script's class."""
    if issubclass(cls, LaunchedTrainer):
        return cls
    members = {"__module__": cls.__module__, "__doc__": cls.__doc__, "_fused_launch": launch}
    return type(cls.__name__, (LaunchedTrainer, cls), members)
