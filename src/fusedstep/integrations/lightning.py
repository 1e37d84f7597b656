"""The adapter for Lightning. It imports neither `lightning` nor `pytorch_lightning`, and so serves both."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fusedstep import clip
from fusedstep.integrations import trainer_sums
from fusedstep.integrations.link import Link, offloads, set_mode, unwrap
from fusedstep.util import checks

if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer
else:
    Callback = LightningModule = object

_MODULE = ".core.module"  # where either package defines LightningModule
_ALGORITHMS: dict[str, type[clip.GlobalNorm | clip.Value]] = {"norm": clip.GlobalNorm, "value": clip.Value}


class _LightningMonitor(Callback):
    """Counts and logs the steps, and switches modes. It is a callback, as modules seldom call `super()` in hooks."""

    def __init__(self) -> None:
        # All by the optimizer's place in `trainer.optimizers`.
        self._links: dict[int, Link] = {}
        self._skips: Counter[int] = Counter()
        self._unlogged: set[int] = set()
        self.clipped: set[Link] = set()  # asked to clip since their last step began
        self._backward = contextlib.ExitStack()  # holds the sums' hooks while a backward runs

    def setup(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        """Goes first, so that callbacks which average, swap or save weights find the mode switched already."""
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        trainer.callbacks = sorted(callbacks, key=lambda callback: callback is not self)  # type: ignore[attr-defined]
        strategy = trainer.strategy
        if type(strategy).load_optimizer_state_dict.__qualname__.startswith(
            "Strategy."
        ):  # sharding ones have their own
            vars(strategy)["load_optimizer_state_dict"] = functools.partial(_load_optimizers, strategy)

    def teardown(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        vars(trainer.strategy).pop("load_optimizer_state_dict", None)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        obstacles = {
            trainer_sums.SEVERAL_RANKS: trainer.world_size > 1,
            trainer_sums.GRAD_SCALER: getattr(trainer.precision_plugin, "scaler", None) is not None,
            "manual optimization, as zero_grad() cannot clear the sums: use a Stepper": (
                not pl_module.automatic_optimization
            ),
        }
        for optimizer in trainer.optimizers:
            sums = trainer_sums.asked_for(pl_module, unwrap(optimizer), obstacles)
            if sums and (link := self.link(trainer, optimizer)) is not None:
                link.keep_sums(sums)

    def on_before_backward(self, *args: Any, **kwargs: Any) -> None:
        for link in self._links.values():
            if link.sums is not None:
                self._backward.enter_context(link.sums.folding())

    def on_after_backward(self, *args: Any, **kwargs: Any) -> None:
        self._backward.close()

    def on_before_zero_grad(self, *args: Any, **kwargs: Any) -> None:
        for link in self._links.values():
            if link.sums is not None:
                link.sums.clear()

    def link(self, trainer: Trainer, optimizer: object) -> Link | None:
        """The optimizer's link. None for another library's optimizer."""
        ours, known = unwrap(optimizer), [unwrap(other) for other in trainer.optimizers]
        if ours is None or ours not in known:
            return None
        place = known.index(ours)
        if place not in self._links or self._links[place].optimizer is not ours:
            self._links[place] = Link(ours, trainer.lightning_module)
        return self._links[place]

    def read_steps(self) -> None:
        for place, link in self._links.items():
            if link.read_step():
                self._skips[place] += not link.applied
                self._unlogged.add(place)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        if (link := self.link(trainer, optimizer)) is None:
            return
        if trainer.fit_loop._skip_backward and hasattr(link.optimizer, "train"):
            # SWA's last epoch ends with a step on stale gradients, which would move the weights off its average.
            optimizer.zero_grad()
            set_mode(optimizer, training=True)
        self.read_steps()
        link.expect_step()
        # A request to clip holds for one step. Automatic optimization makes it after this hook, manual code before.
        # It is withdrawn no sooner than here, so that Lightning has seen it, and left unscaling to the step.
        if pl_module.automatic_optimization or link not in self.clipped:
            link.hand_over(None)
        self.clipped.discard(link)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        self.read_steps()
        for place in () if trainer.barebones else sorted(self._unlogged):
            suffix = f"/{place}" if len(trainer.optimizers) > 1 else ""
            pl_module.log(f"grad_norm{suffix}", self._links[place].grad_norm)
            pl_module.log(f"skipped_steps{suffix}", float(self._skips[place]))
            for key, value in self._links[place].estimates().items():
                pl_module.log(f"{key}{suffix}", value)
        self._unlogged.clear()

    def on_train_batch_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if trainer.fit_loop._skip_backward:  # SWA's last epoch measures BatchNorm's statistics at its average
            return
        for optimizer in trainer.optimizers:
            set_mode(optimizer, training=True)

    def on_validation_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        for optimizer in trainer.optimizers:
            set_mode(optimizer, training=False)

    on_train_epoch_end = on_validation_start

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """No hook comes before Lightning collects the weights, so those of training are replaced here."""
        ours = [optimizer for optimizer in map(unwrap, trainer.optimizers) if optimizer is not None]
        if any(group.get("train_mode") for optimizer in ours for group in optimizer.param_groups):
            self.on_validation_start(trainer)
            checkpoint["state_dict"] = trainer.strategy.lightning_module_state_dict()
            if "optimizer_states" in checkpoint:
                checkpoint["optimizer_states"] = list(map(trainer.strategy.optimizer_state, trainer.optimizers))

    def on_train_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self.on_validation_start(trainer)
        for link in self._links.values():
            link.release()
        self._links, self._unlogged, self.clipped = {}, set(), set()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._backward.__exit__(type(exception), exception, exception.__traceback__)
        self.on_train_end(trainer)

    def state_dict(self) -> dict[str, Any]:
        return {"skipped_steps": dict(self._skips)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._skips = Counter(state_dict["skipped_steps"])


def _load_optimizers(strategy: Any, checkpoint: Mapping[str, Any]) -> None:
    """Lightning moves all state to the GPU after a load, where offloaded state may not fit. It has no hook for this."""
    if not any(map(offloads, strategy.optimizers)):
        type(strategy).load_optimizer_state_dict(strategy, checkpoint)
        return
    for optimizer, saved in zip(strategy.optimizers, checkpoint["optimizer_states"], strict=False):
        optimizer.load_state_dict(saved)


def _lightning_bases(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if base.__module__.endswith(_MODULE) and base.__name__ == "LightningModule"]


class FusedStepMixin(LightningModule):
    """Leaves Lightning's clipping to the fused step, and holds per-step schedulers when a step is skipped.

    List it first: `class Model(FusedStepMixin, LightningModule)`. It logs the true `grad_norm` and the count of
    `skipped_steps`. Another library's optimizer is left to Lightning.

    Attributes:
        sum_format: "fp32", "bf16" or "int8" adds each gradient to a sum in that format as it arrives, and frees it.
            An optimizer that `from_spec` has built can ask for it too.
        offload_sums: Whether those sums live in host memory.
    """

    sum_format: str | None = None
    offload_sums: bool = False

    _fused_has_monitor = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if any(cls.__mro__.index(base) < cls.__mro__.index(FusedStepMixin) for base in _lightning_bases(cls)):
            raise TypeError(f"{cls.__name__} must list FusedStepMixin before LightningModule, which otherwise hides it")

    def configure_callbacks(self) -> Sequence[Callback]:
        others = super().configure_callbacks() or []
        callbacks = list(others) if isinstance(others, Sequence) else [others]
        if self._find_monitor() is None:  # a second fit keeps the first one's counts
            # A trainer takes only callbacks of its own package.
            package = importlib.import_module(_lightning_bases(type(self))[0].__module__.removesuffix(_MODULE))
            callbacks.append(type("FusedStepMonitor", (_LightningMonitor, package.Callback), {})())
        self._fused_has_monitor = True
        return callbacks

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> int | None:
        if self._fused_has_monitor and self._find_monitor() is None:  # the Tuner has set the callbacks aside
            for optimizer in self.trainer.optimizers:
                set_mode(optimizer, training=True)
        return super().on_train_batch_start(batch, batch_idx)

    def clip_gradients(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Has the optimizer's next step clip. The gradients themselves are not changed."""
        monitor = None if self.fabric else self._fused_monitor()
        if monitor is None or (link := monitor.link(self.trainer, optimizer)) is None:
            super().clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)
            return
        limit = self.trainer.gradient_clip_val if gradient_clip_val is None else gradient_clip_val
        algorithm = (gradient_clip_algorithm or self.trainer.gradient_clip_algorithm or "norm").lower()
        kind = _ALGORITHMS[checks.choice("gradient_clip_algorithm", algorithm, _ALGORITHMS)]
        link.hand_over(kind(limit) if limit else None, f"gradient_clip_val={limit}")
        monitor.clipped.add(link)

    def lr_scheduler_step(self, scheduler: Any, metric: Any = None) -> None:
        """Steps the scheduler, unless it follows the optimizer step by step and the last step was skipped."""
        follows_steps = not self.automatic_optimization or any(
            config.scheduler is scheduler and config.interval == "step" and config.frequency == 1
            for config in self.trainer.lr_scheduler_configs
        )
        link = None
        if (monitor := self._fused_monitor()) is not None:
            link = monitor.link(self.trainer, getattr(scheduler, "optimizer", None))
            monitor.read_steps()
        if link is None or link.applied or not follows_steps:
            super().lr_scheduler_step(scheduler, metric)

    def _find_monitor(self) -> _LightningMonitor | None:
        callbacks = getattr(self._trainer, "callbacks", ())
        return next((callback for callback in callbacks if isinstance(callback, _LightningMonitor)), None)

    def _fused_monitor(self) -> _LightningMonitor | None:
        """None while the Tuner has set the callbacks aside. Its trial steps are left to Lightning, and not counted."""
        if (monitor := self._find_monitor()) is None and not self._fused_has_monitor:
            raise RuntimeError(
                f"FusedStepMixin's callback is missing: {type(self).__name__}.configure_callbacks must also return "
                "those of super().configure_callbacks()"
            )
        return monitor
