"""The adapter for Hugging Face's Trainer."""

from __future__ import annotations

from typing import Any

import torch

from fusedstep import clip
from fusedstep.integrations.link import Link, unwrap
from fusedstep.optimizer import Optimizer
from fusedstep.rules.adagrad import Adagrad
from fusedstep.rules.adam import Adam, AdamW
from fusedstep.rules.rmsprop import RMSprop
from fusedstep.rules.sgd import SGD

try:
    import accelerate  # type: ignore[import-untyped]  # noqa: F401 (Trainer cannot run without it)
    from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
except ImportError as error:
    raise ImportError("FusedTrainer needs transformers and accelerate: pip install transformers accelerate") from error

_COUNTERPARTS = {
    torch.optim.AdamW: AdamW,
    torch.optim.SGD: SGD,
    torch.optim.Adagrad: Adagrad,
    torch.optim.RMSprop: RMSprop,
}
_DEFAULT_LIMIT = TrainingArguments.max_grad_norm


class _Monitor(TrainerCallback):
    """Lives for one call of `train`."""

    def __init__(self) -> None:
        self.link: Link | None = None
        self.saved = {"skipped_steps": 0}

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.release()  # auto_find_batch_size begins more than once
        if (optimizer := unwrap(kwargs["optimizer"])) is None:
            return
        self.link = Link(optimizer, kwargs["model"])
        limit = args.max_grad_norm
        # The default limit is nobody's choice, so it gives way to the optimizer's own.
        if limit > 0 and not (limit == _DEFAULT_LIMIT and self.link.own_clipping()):
            self.link.hand_over(clip.GlobalNorm(limit), f"TrainingArguments(max_grad_norm={limit})")
        # This is the one part of a checkpoint's trainer_state.json that takes new keys.
        states: Any = state.stateful_callbacks
        self.saved = states.setdefault("FusedTrainer", {"skipped_steps": 0})

    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self.link is not None:
            self.link.expect_step()
            self.link.read_step()
            self.saved["skipped_steps"] += not self.link.applied
            # Accelerate's record of a GradScaler's skip, by which Trainer holds its scheduler.
            kwargs["optimizer"]._is_overflow = not self.link.applied

    def release(self) -> None:
        if self.link is not None:
            self.link.hand_over(None)
        self.link = None


class FusedTrainer(Trainer):
    """A `transformers.Trainer` that leaves clipping to the fused step, and holds its scheduler when a step is skipped.

    Given no optimizer, it builds fusedstep's from the `TrainingArguments`. Its logs have the true `grad_norm` and the
    count of `skipped_steps`. With another library's optimizer it does exactly what `Trainer` does.
    """

    _fused_monitor = _Monitor()  # idle: it is never called

    @staticmethod
    def get_optimizer_cls_and_kwargs(args: TrainingArguments, model: Any = None) -> tuple[Any, Any]:
        cls, kwargs = Trainer.get_optimizer_cls_and_kwargs(args, model)
        return _COUNTERPARTS.get(cls, cls), kwargs

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        given = self.optimizer_cls_and_kwargs
        if given is not None and isinstance(given[0], type) and issubclass(given[0], Optimizer):
            # Trainer would ignore the arguments, and silently train at the class's default rate.
            defaults: dict[str, Any] = {"lr": self.args.learning_rate}
            if issubclass(given[0], Adam):
                defaults |= {"betas": (self.args.adam_beta1, self.args.adam_beta2), "eps": self.args.adam_epsilon}
            self.optimizer_cls_and_kwargs = given[0], defaults | given[1]
        try:
            return super().create_optimizer(model)
        finally:
            self.optimizer_cls_and_kwargs = given

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_deepspeed_enabled or (self.is_fsdp_enabled and not self.accelerator.is_fsdp2):
            raise ValueError(
                "FusedTrainer cannot run under DeepSpeed or FSDP1: their flat shards would give each rank a gradient "
                "norm of its own. Use FSDP2, or transformers.Trainer."
            )
        self._fused_monitor = _Monitor()
        self.callback_handler.callbacks.insert(0, self._fused_monitor)
        try:
            return super().train(*args, **kwargs)
        finally:
            self.remove_callback(self._fused_monitor)
            self._fused_monitor.release()

    def _clip_grad_norm(self, model: torch.nn.Module) -> Any:
        return None if self._fused_monitor.link else super()._clip_grad_norm(model)

    def _get_grad_norm(self, model: torch.nn.Module, grad_norm: Any = None) -> Any:
        return None if self._fused_monitor.link else super()._get_grad_norm(model, grad_norm)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if (link := self._fused_monitor.link) and {"loss", "learning_rate"} <= logs.keys():
            logs.update(grad_norm=link.grad_norm, **self._fused_monitor.saved)
            if link.lr is not None:
                logs["learning_rate"] = link.lr  # with the optimizer's own schedule in it
        super().log(logs, start_time)
