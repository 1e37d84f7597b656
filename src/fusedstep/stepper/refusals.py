"""The combinations of a Stepper's keywords that cannot be right, and the one that merely wastes memory."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from fusedstep.parallel import ranks
from fusedstep.parallel.replicas import Replicas
from fusedstep.state import layout
from fusedstep.stepper.accumulator import SumOptions
from fusedstep.stepper.optimizer_set import OptimizerSet
from fusedstep.util import devices

_LARGE_SHARE = 0.15  # of a device's memory
_NO_MODEL = "several ranks and no model=", "the model may be under DDP or FSDP2, which the Stepper must then steer"


def check(
    optimizers: OptimizerSet,
    replicas: Replicas | None,
    options: SumOptions,
    *,
    accumulate: int,
    in_backward: bool,
    clips: bool,
    has_model: bool,
) -> None:
    conflicts = {
        "in_backward=True": _of_in_backward(optimizers, replicas, options, accumulate, clips) if in_backward else (),
        "drop_nonfinite=True": _of_dropping(optimizers, replicas, options) if options.drop_nonfinite else (),
    }
    if options.shard_sums and not (replicas and replicas.name == "FSDP2"):
        raise ValueError("shard_sums=True needs model=, with a model that fully_shard (FSDP2) was called on")
    for option, found in conflicts.items():
        for what, why in found:
            raise ValueError(f"{option} does not work with {what}: {why}")
    if not has_model and ranks.are_several():
        used = in_backward, options.drop_nonfinite, options.folds_in_backward
        for option, is_used in zip([*conflicts, "sum_format or offload_sums"], used, strict=True):
            if is_used:
                raise ValueError("{} does not work with {}: {}".format(option, *_NO_MODEL))
    if in_backward:
        optimizers.check_disjoint()


def _of_in_backward(
    optimizers: OptimizerSet, replicas: Replicas | None, options: SumOptions, accumulate: int, clips: bool
) -> Iterator[tuple[str, str]]:
    """A tensor is updated before the other gradients exist."""
    if options.folds_in_backward:
        yield "sum_format or offload_sums", "it keeps no sums"
    if options.drop_nonfinite:
        yield "drop_nonfinite=True", "a part of a bad micro-batch would be in use already"
    if accumulate > 1:
        yield f"accumulate={accumulate}", "accumulation keeps the gradients that this mode frees; use sum_format"
    for managed in optimizers.all:
        settings = managed.engine.settings
        if not managed.is_fused:
            yield f"torch's {type(managed.optimizer).__name__}", "it cannot update one tensor at a time"
        if clips or settings.clipping.needs_all_gradients:
            yield "global clipping", "the norm is known only after backward; use fusedstep.clip.LaggedNorm"
        if settings.spike_guard is not None or settings.norm_group is not None:
            yield "spike_guard or norm_group", "they need the global norm, which is known only after backward"
    if replicas is not None and replicas.name == "DDP":
        yield "DDP", "a gradient would be taken before it is reduced across ranks"


def _of_dropping(optimizers: OptimizerSet, replicas: Replicas | None, options: SumOptions) -> Iterator[tuple[str, str]]:
    if options.folds_in_backward:
        yield "sum_format or offload_sums", "a part of a bad micro-batch would be in use already"
    if replicas is None and any(managed.engine.settings.norm_group is not None for managed in optimizers.all):
        yield "norm_group", "a rank that has other parameters would keep its part of a bad micro-batch"
    if replicas is not None and replicas.splits_local_gradients and not options.shard_sums:
        yield "FSDP2's whole sums under tensor parallelism", "the ranks would not agree; add shard_sums=True"


def warn_of_whole_sums(optimizers: OptimizerSet, replicas: Replicas, options: SumOptions) -> None:
    whole = [param for param in optimizers.params() if param.requires_grad and replicas.sums_whole(param)]
    if not whole or replicas.rank_and_size[1] == 1:
        return
    mode, device = options.sum_format or "fp32", torch.device(whole[0].device_mesh.device_type)  # type: ignore[attr-defined]
    size = sum(param.numel() * layout.sum_dtype(param, param.dtype, mode).itemsize for param in whole)
    if size > _LARGE_SHARE * devices.memory(devices.CPU if options.offload_sums else device):
        optimizers.all[0].engine.warn_once(
            "whole sums",
            f"under FSDP2 every rank keeps whole sums of the gradients, which take up to {size / 1e9:.3g} GB. With "
            "Stepper(shard_sums=True) it keeps only its shard, and each backward sends, as in torch's own loop.",
        )
