"""The adapter for Hugging Face's Trainer."""

from __future__ import annotations

import contextlib
import copy
import functools
import json
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fusedstep import clip, spec
from fusedstep.integrations import trainer_sums
from fusedstep.integrations.link import NAMES_FILE, Link, offloads, set_mode, unwrap
from fusedstep.optimizer import Optimizer, engine_of
from fusedstep.state.names import unwrapped

try:
    import accelerate  # type: ignore[import-untyped]  # noqa: F401 (Trainer cannot run without it)
    from transformers import PreTrainedModel, Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
    from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME
except ImportError as error:
    raise ImportError("FusedTrainer needs transformers and accelerate: pip install transformers accelerate") from error

from fusedstep.integrations import arguments

_DEFAULT_LIMIT = TrainingArguments.max_grad_norm
_AVERAGE_FOLDER = "ema"


class _TrainerMonitor(TrainerCallback):
    """Lives for one call of `train`."""

    def __init__(self, trainer: FusedTrainer | None = None) -> None:
        self._trainer = trainer
        self.link: Link | None = None
        self.saved = {"skipped_steps": 0}

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.release()  # auto_find_batch_size begins more than once
        optimizer = unwrap(kwargs["optimizer"])
        obstacles = {
            trainer_sums.SEVERAL_RANKS: args.world_size > 1 or getattr(self._trainer, "is_fsdp_enabled", False),
            trainer_sums.GRAD_SCALER: getattr(kwargs["optimizer"], "scaler", None) is not None,
        }
        sums = trainer_sums.asked_for(self._trainer, optimizer, obstacles)
        if optimizer is None:
            return
        self.link = Link(optimizer, kwargs["model"])
        self.link.keep_sums(sums)
        limit = args.max_grad_norm
        # The default limit is nobody's choice, so it gives way to the optimizer's own.
        if limit > 0 and not (limit == _DEFAULT_LIMIT and self.link.own_clipping()):
            self.link.hand_over(clip.GlobalNorm(limit), f"TrainingArguments(max_grad_norm={limit})")
        # This is the one part of a checkpoint's trainer_state.json that takes new keys.
        states: Any = state.stateful_callbacks
        self.saved = states.setdefault("FusedTrainer", {"skipped_steps": 0})

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        set_mode(kwargs["optimizer"], training=True)

    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self.link is not None:
            self.link.expect_step()
            self.link.read_step()
            self.saved["skipped_steps"] += not self.link.applied
            # Accelerate's record of a GradScaler's skip, by which Trainer holds its scheduler.
            kwargs["optimizer"]._is_overflow = not self.link.applied

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        # The end of training would be too late: by then Trainer may have loaded the best checkpoint's weights.
        set_mode(kwargs["optimizer"], training=False)

    def release(self) -> None:
        if self.link is not None:
            self.link.release()
        self.link = None


class _Choose:
    """`get_optimizer_cls_and_kwargs` is static in Trainer, but a method in some subclasses, so this one is both."""

    def __get__(self, trainer: FusedTrainer | None, owner: type[FusedTrainer]) -> Callable[..., arguments.Choice]:
        return functools.partial(self._choose, owner if trainer is None else trainer)

    @staticmethod
    def _choose(trainer: Any, args: TrainingArguments, model: Any = None) -> arguments.Choice:
        choose = super(FusedTrainer, trainer).get_optimizer_cls_and_kwargs  # type: ignore[misc]
        given = getattr(trainer, "_fused_choice", None)
        if given is None and not arguments.have_a_spec(args):
            cls, keywords = choose(args, model)
            return arguments.COUNTERPARTS.get(cls, cls), keywords
        # The other bases are asked as if for torch's AdamW, to learn what they add to it.
        plain = copy.copy(args)
        plain.optim, plain.optim_args = "adamw_torch", None
        usual, theirs = Trainer.get_optimizer_cls_and_kwargs(plain, model)[1], choose(plain, model)[1]
        groups = {key: theirs.pop(key) for key in arguments.GROUP_KEYS if key in theirs}
        added = {key: value for key, value in theirs.items() if key not in usual or usual[key] != value}
        cls, keywords = arguments.choose(args, given, {} if given else added)
        if isinstance(trainer, FusedTrainer):
            trainer._fused_has_chosen = True
            if not groups and not isinstance(cls, type):  # Trainer hands its own groups to a class, not to a factory
                groups = _groups_by_decay(trainer, trainer.model if model is None else model)
        return cls, keywords if keywords.keys() & arguments.GROUP_KEYS else groups | keywords


def _groups_by_decay(trainer: Trainer, model: Any) -> dict[str, Any]:
    """Trainer's two groups, as a keyword, if a subclass has its own idea of which parameters decay."""
    if type(trainer).get_decay_parameter_names is Trainer.get_decay_parameter_names:
        return {}
    names = set(trainer.get_decay_parameter_names(model))
    decayed = [param for name, param in model.named_parameters() if name in names and param.requires_grad]
    others = [param for name, param in model.named_parameters() if name not in names and param.requires_grad]
    decay = trainer.args.weight_decay
    return {"params": [{"params": decayed, "weight_decay": decay}, {"params": others, "weight_decay": 0.0}]}


def _save_all_but_weights(model: Any, processor: Any, folder: str) -> None:
    """Trainer saves no config and no tokenizer beside sharded weights."""
    parts = [processor]
    if hasattr(model, "active_peft_config"):
        parts.append(model.active_peft_config)
    elif isinstance(model, PreTrainedModel):
        config = copy.deepcopy(model.config)
        config.architectures = [type(model).__name__.removeprefix("FSDP")]
        parts += [config, getattr(model, "generation_config", None)]
    for part in parts:
        if part is not None:
            part.save_pretrained(folder)


class FusedTrainer(Trainer):
    """A `transformers.Trainer` that leaves clipping to the fused step, and holds its scheduler when a step is skipped.

    Given no optimizer, it builds fusedstep's from the `TrainingArguments`, and reads their `optim_args` as a spec. Its
    logs have the true `grad_norm` and the count of `skipped_steps`. With another library's optimizer it does exactly
    what `Trainer` does. It combines with a subclass in either order: `class Mine(FusedTrainer, SFTTrainer)`.

    Attributes:
        sum_format: "fp32", "bf16" or "int8" adds each gradient to a sum in that format as it arrives, and frees it.
            `optim_args` can set it too.
        offload_sums: Whether those sums live in host memory. `optim_args` can set it too.
    """

    sum_format: str | None = None
    offload_sums: bool = False

    _fused_monitor = _TrainerMonitor()  # idle: it is never called
    _fused_choice: arguments.Choice | None = None  # the user's class, while the optimizer is being made
    _fused_has_chosen = False

    get_optimizer_cls_and_kwargs: Any = _Choose()

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        with self._choosing(*args, **kwargs) if self.optimizer is None else contextlib.nullcontext() as sums:
            optimizer = super().create_optimizer(*args, **kwargs)
        if sums and self._fused_has_chosen and (ours := unwrap(optimizer)) is not None:
            engine_of(ours).sums_asked_for = sums
        if (
            self.args.optim_args
            and not self._fused_has_chosen
            and (unwrap(optimizer) or arguments.have_a_spec(self.args))
        ):
            warnings.warn("optim_args has no effect, as FusedTrainer did not build the optimizer", stacklevel=2)
        return optimizer

    @contextlib.contextmanager
    def _choosing(self, model: Any = None) -> Iterator[dict[str, Any]]:
        """Trainer gives its groups the arguments' decay, and asks no subclass for groups if it is given a class.

        It yields the options of the sums, which the optimizer's constructor does not take.
        """
        given, decay = self.optimizer_cls_and_kwargs, self.args.weight_decay
        is_ours = given is not None and isinstance(given[0], type) and issubclass(given[0], Optimizer)
        sums = {}
        try:
            if is_ours or (given is None and arguments.have_a_spec(self.args)):
                cls, options = arguments.resolve(self.args, given, {"weight_decay": decay})
                sums = spec.take_sums(options, cls)
                if self.args.optim_args:
                    self.args.weight_decay = options["weight_decay"]
            if is_ours:
                self._fused_choice, self._fused_has_chosen = given, False
                chosen = self.get_optimizer_cls_and_kwargs(self.args, self.model if model is None else model)
                if not self._fused_has_chosen:  # a subclass has not asked its bases
                    chosen, self._fused_has_chosen = arguments.choose(self.args, given), True
                self.optimizer_cls_and_kwargs = chosen
            yield sums
        finally:
            self.optimizer_cls_and_kwargs, self.args.weight_decay, self._fused_choice = given, decay, None

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False, **kwargs: Any) -> None:
        """With `ema`, it also saves the average in the subfolder "ema", unless the optimizer's state is saved there."""
        set_mode(self.optimizer, training=False)
        super().save_model(output_dir, _internal_call=_internal_call, **kwargs)
        optimizer = unwrap(self.optimizer)
        has_average = optimizer is not None and engine_of(optimizer).settings.ema is not None
        if optimizer is not None and has_average and (self.args.save_only_model or not _internal_call):
            folder = os.path.join(output_dir or str(self.args.output_dir), _AVERAGE_FOLDER)
            with optimizer.averaged(self.model):
                super().save_model(folder, _internal_call=True, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        """Adds what `fusedstep export` needs. The names have a file of their own, so that resuming stays as it is."""
        super()._save_optimizer_and_scheduler(output_dir)
        if (optimizer := unwrap(self.optimizer)) is None or not self.args.should_save:
            return
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        names = {id(param): unwrapped(name) for name, param in model.named_parameters()}
        groups = [[names.get(id(param)) for param in group["params"]] for group in optimizer.param_groups]
        with open(os.path.join(output_dir, NAMES_FILE), "w", encoding="utf-8") as file:
            json.dump({"param_names": groups}, file)
        if self.is_fsdp_enabled and "SHARDED" in str(self.accelerator.state.fsdp_plugin.state_dict_type):
            _save_all_but_weights(model, self.processing_class, output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """On several ranks Trainer would read the state straight into the GPU, where offloaded state may not fit."""
        files = [os.path.join(checkpoint, name) for name in (OPTIMIZER_NAME, SCHEDULER_NAME)] if checkpoint else []
        is_whole = files and all(map(os.path.isfile, files)) and not self.is_fsdp_enabled
        if not (is_whole and self.args.world_size > 1 and offloads(self.optimizer)):
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        targets: tuple[Any, Any] = self.optimizer, self.lr_scheduler
        for target, file in zip(targets, files, strict=True):
            target.load_state_dict(torch.load(file, map_location="cpu", weights_only=True))

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        link = self._fused_monitor.link
        with link.sums.folding() if link and link.sums else contextlib.nullcontext():
            return super().training_step(*args, **kwargs)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_deepspeed_enabled or (self.is_fsdp_enabled and not self.accelerator.is_fsdp2):
            raise ValueError(
                "FusedTrainer cannot run under DeepSpeed or FSDP1: their flat shards would give each rank a gradient "
                "norm of its own. Use FSDP2, or transformers.Trainer."
            )
        self._fused_monitor = _TrainerMonitor(self)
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
            logs.update(grad_norm=link.grad_norm, **self._fused_monitor.saved, **link.estimates())
            if link.lr is not None:
                logs["learning_rate"] = link.lr  # with the optimizer's own schedule in it
        super().log(logs, start_time)
